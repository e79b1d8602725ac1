//! Reads nftables. Every question is about one object or one chain, never the whole ruleset.

use std::collections::BTreeMap;

use kernel::During;
use kernel::netlink::{Attributes, Request, Socket};
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, GenMessage, NfTablesMessage, RuleAttribute, RuleMessage,
    SetAttribute, SetMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage};

use super::model::{ChainHead, Shape};
use super::{Echo, Hook, Listed, ListedRule, Table, decode, element, wire};
use crate::Result;

// From linux/netfilter/nf_tables.h.
const NFTA_TABLE_FLAGS: u16 = 2;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_GEN_ID: u16 = 1;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_USE: u16 = 6;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_KEY_TYPE: u16 = 4;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_DATA_TYPE: u16 = 6;
const NFTA_SET_DATA_LEN: u16 = 7;

pub(super) fn request(table: Table, flags: u16, message: NfTablesMessage) -> Request {
    Request::netfilter(
        flags,
        &NetfilterMessage::new(NetfilterHeader::new(table.family(), 0, 0), message),
    )
}

pub(super) fn chain_named(table: Table, chain: &str) -> ChainMessage {
    ChainMessage {
        attributes: vec![
            ChainAttribute::Table(table.name().into()),
            ChainAttribute::Name(chain.into()),
        ],
    }
}

pub(super) fn rules_of(table: Table, chain: &str) -> RuleMessage {
    RuleMessage {
        attributes: vec![
            RuleAttribute::Table(table.name().into()),
            RuleAttribute::Chain(chain.into()),
        ],
    }
}

pub(super) fn set_named(table: Table, set: &str) -> SetMessage {
    SetMessage {
        attributes: vec![
            SetAttribute::Table(table.name().into()),
            SetAttribute::Name(set.into()),
        ],
    }
}

fn body(payload: &[u8]) -> Attributes<'_> {
    Attributes::after(4, payload)
}

/// The rule that the kernel has echoed, if it is one of `table`.
pub(super) fn echo_in(table: Table, payload: &[u8]) -> Option<Echo> {
    let (family, rule) = (*payload.first()?, body(payload));
    if family != u8::from(table.family()) || rule.text(NFTA_RULE_TABLE)? != table.name() {
        return None;
    }
    Some(Echo {
        table,
        chain: rule.text(NFTA_RULE_CHAIN)?,
        handle: rule.array(NFTA_RULE_HANDLE).map(u64::from_be_bytes)?,
    })
}

fn shape_in(set: Attributes) -> Option<Shape> {
    let data = set.big_endian(NFTA_SET_DATA_TYPE).map(|kind| match kind {
        libc::NFT_DATA_VERDICT => (kind, 0),
        _ => (kind, set.big_endian(NFTA_SET_DATA_LEN).unwrap_or_default()),
    });
    Some(Shape {
        flags: set.big_endian(NFTA_SET_FLAGS).unwrap_or_default(),
        key: set
            .big_endian(NFTA_SET_KEY_TYPE)
            .zip(set.big_endian(NFTA_SET_KEY_LEN))?,
        data,
    })
}

fn head_in(chain: Attributes) -> ChainHead {
    let hook = chain.nested(NFTA_CHAIN_HOOK);
    let place = (hook.big_endian(NFTA_HOOK_HOOKNUM)).zip(hook.big_endian(NFTA_HOOK_PRIORITY));
    ChainHead {
        hook: place.map(|(number, priority)| Hook {
            is_nat: chain.text(NFTA_CHAIN_TYPE).as_deref() == Some("nat"),
            number: number.cast_signed(),
            priority: priority.cast_signed(),
        }),
        drops_by_default: chain.big_endian(NFTA_CHAIN_POLICY)
            == Some(libc::NF_DROP.cast_unsigned()),
        uses: chain.big_endian(NFTA_CHAIN_USE).unwrap_or_default(),
    }
}

/// On a kernel without nf_tables there is no socket, and everything is absent.
#[derive(Clone, Copy)]
pub struct Client<'a>(pub Option<&'a Socket>);

impl Client<'_> {
    pub fn is_served_by(socket: &Socket) -> Result<bool> {
        let probe = Client(Some(socket)).table(Table::OUR_BRIDGE);
        Ok(probe
            .unless(&[libc::EINVAL, libc::EOPNOTSUPP])
            .during(|| "reach nf_tables".into())?
            .is_some())
    }

    fn get(self, table: Table, message: NfTablesMessage) -> kernel::Result<Option<Vec<u8>>> {
        self.get_by(table, &request(table, 0, message))
    }

    fn get_by(self, table: Table, request: &Request) -> kernel::Result<Option<Vec<u8>>> {
        let Some(socket) = self.0 else {
            return Ok(None);
        };
        let reply = socket.get(request).unless(&[libc::ENOENT]);
        reply.during(|| format!("read the nftables table {table}"))
    }

    fn dump<T>(
        self,
        table: Table,
        message: NfTablesMessage,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        self.dump_by(table, &request(table, 0, message), read)
    }

    fn dump_by<T>(
        self,
        table: Table,
        request: &Request,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        let Some(socket) = self.0 else {
            return Ok(Vec::new());
        };
        let listed = socket.dump(request, read).unless(&[libc::ENOENT]);
        Ok(listed
            .during(|| format!("list the nftables table {table}"))?
            .unwrap_or_default())
    }

    fn table(self, table: Table) -> kernel::Result<Option<Vec<u8>>> {
        let attributes = vec![TableAttribute::Name(table.name().into())];
        self.get(
            table,
            NfTablesMessage::GetTable(TableMessage { attributes }),
        )
    }

    /// Whether the kernel's echoes of so many new rules fit the socket.
    pub fn has_room_for_echoes(self, rules: usize) -> Result<bool> {
        const ECHO: usize = 4096;
        const MOST: usize = 1024;
        let Some(socket) = self.0.filter(|_| (1..=MOST).contains(&rules)) else {
            return Ok(false);
        };
        let room = socket.reserve_for_replies(rules * ECHO);
        Ok(room.during(|| "size a netlink socket".into())? >= rules * ECHO)
    }

    /// A number that every commit raises.
    pub fn generation(self) -> Result<u32> {
        let attributes = Vec::new();
        let reply = self.get(
            Table::OUR_BRIDGE,
            NfTablesMessage::GetGen(GenMessage { attributes }),
        )?;
        Ok((reply.and_then(|reply| body(&reply).big_endian(NFTA_GEN_ID))).unwrap_or_default())
    }

    /// Whether the table exists and is not dormant.
    pub fn is_active(self, table: Table) -> Result<bool> {
        let flags = self
            .table(table)?
            .and_then(|reply| body(&reply).big_endian(NFTA_TABLE_FLAGS));
        Ok(flags.is_some_and(|flags| flags & NFT_TABLE_F_DORMANT == 0))
    }

    pub fn has_table(self, table: Table) -> Result<bool> {
        Ok(self.table(table)?.is_some())
    }

    /// The table's sets and maps, by name.
    pub fn sets(self, table: Table) -> Result<BTreeMap<String, Shape>> {
        let attributes = vec![SetAttribute::Table(table.name().into())];
        let read = |payload: &[u8]| {
            body(payload)
                .text(NFTA_SET_NAME)
                .zip(shape_in(body(payload)))
        };
        let sets = self.dump(
            table,
            NfTablesMessage::GetSet(SetMessage { attributes }),
            read,
        )?;
        Ok(sets.into_iter().collect())
    }

    pub fn chain(self, table: Table, chain: &str) -> Result<Option<ChainHead>> {
        let reply = self.get(table, NfTablesMessage::GetChain(chain_named(table, chain)))?;
        Ok(reply.map(|reply| head_in(body(&reply))))
    }

    pub fn rules(self, table: Table, chain: &str) -> Result<Vec<ListedRule>> {
        self.dump(
            table,
            NfTablesMessage::GetRule(rules_of(table, chain)),
            |payload| decode::rule(body(payload), table.address_family()),
        )
    }

    /// The rules that `is_wanted`, from one listing. Unlike [`Client::rules`], it does not start
    /// again if any table changes meanwhile, and may then miss a rule or give one twice.
    pub fn rules_in_one_pass(
        self,
        table: Table,
        chain: &str,
        is_wanted: impl Fn(&ListedRule) -> bool,
    ) -> Result<Vec<ListedRule>> {
        let mut found = Vec::new();
        let Some(socket) = self.0 else {
            return Ok(found);
        };
        let dump = request(
            table,
            NLM_F_DUMP,
            NfTablesMessage::GetRule(rules_of(table, chain)),
        );
        // The kernel queues the next part of a listing as each is read, so none is left unread.
        let listed = socket.execute_all([&dump], |payload| {
            found.extend(decode::rule(body(payload), table.address_family()).filter(&is_wanted));
        });
        (listed.unless(&[libc::ENOENT])).during(|| format!("list the nftables table {table}"))?;
        Ok(found)
    }

    /// The same as [`Client::rules`], for a table that is known only by the kernel's report of it.
    pub fn rules_anywhere(self, family: u8, table: &str, chain: &str) -> Result<Vec<ListedRule>> {
        let Some(socket) = self.0 else {
            return Ok(Vec::new());
        };
        let attributes = vec![
            RuleAttribute::Table(table.into()),
            RuleAttribute::Chain(chain.into()),
        ];
        let message = NetfilterMessage::new(
            NetfilterHeader::new(family.into(), 0, 0),
            NfTablesMessage::GetRule(RuleMessage { attributes }),
        );
        let read = |payload: &[u8]| decode::rule(body(payload), None);
        let listed = socket.dump(&Request::netfilter(0, &message), read);
        let listed = (listed.unless(&[libc::ENOENT]))
            .during(|| format!("list the nftables table {table:?}"))?;
        Ok(listed.unwrap_or_default())
    }

    pub fn rule(self, table: Table, chain: &str, handle: u64) -> Result<Option<ListedRule>> {
        let mut message = rules_of(table, chain);
        message.attributes.push(RuleAttribute::Handle(handle));
        let reply = self.get(table, NfTablesMessage::GetRule(message))?;
        Ok(reply.and_then(|reply| decode::rule(body(&reply), table.address_family())))
    }

    /// A digest of what the first rule of a chain does, for one that only `nft` could have encoded.
    pub fn digest_of_first_rule(self, table: Table, chain: &str) -> Result<String> {
        let read = |payload: &[u8]| {
            let expressions = decode::expressions(body(payload));
            Some(Vec::from_iter(
                expressions.map(|(name, data)| (name, data.0.to_vec())),
            ))
        };
        let rules = self.dump(
            table,
            NfTablesMessage::GetRule(rules_of(table, chain)),
            read,
        )?;
        let mut parts = Vec::new();
        for (name, data) in rules.into_iter().take(1).flatten() {
            let lookup = Attributes(&data);
            match (name.as_str(), lookup.text(wire::LOOKUP_SET)) {
                // What they have counted is no part of the rule.
                ("counter" | "quota" | "last", _) => {}
                // A set in braces gets another name each time that it is loaded.
                ("lookup", Some(set)) if set.starts_with("__") => {
                    let elements = self.elements(table, &set)?.into_iter();
                    let mut keys: Vec<_> = elements.map(|element| element.key).collect();
                    keys.sort_unstable();
                    parts.extend(keys);
                    parts.extend(lookup.bytes(wire::LOOKUP_FLAGS).map(Vec::from));
                }
                _ => parts.extend([name.into_bytes(), data]),
            }
        }
        Ok(cni::digest(parts.concat(), 16))
    }

    pub fn element(self, table: Table, set: &str, key: &[u8]) -> Result<Option<Listed>> {
        let reply = self.get_by(table, &element::get(table, set, key))?;
        Ok(reply.and_then(|reply| element::listed_in(body(&reply)).pop()))
    }

    /// The same for many pairs of a set and a key, in their order.
    pub fn elements_at(
        self,
        table: Table,
        places: &[(&str, &[u8])],
    ) -> Result<Vec<Option<Listed>>> {
        let Some(socket) = self.0 else {
            return Ok(vec![None; places.len()]);
        };
        let requests = (places.iter()).map(|(set, key)| element::get(table, set, key));
        let found = socket.get_each(requests, |reply| element::listed_in(body(reply)).pop());
        Ok(found.during(|| format!("read the nftables table {table}"))?)
    }

    pub fn elements(self, table: Table, set: &str) -> Result<Vec<Listed>> {
        let read = |payload: &[u8]| Some(element::listed_in(body(payload)));
        let parts = self.dump_by(table, &element::get_all(table, set), read)?;
        Ok(parts.into_iter().flatten().collect())
    }
}
