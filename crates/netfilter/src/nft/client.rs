//! Reads nftables. Every question is about one object or one chain, never the whole ruleset.

use kernel::During;
use kernel::netlink::{Attributes, Request, Socket};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, DataAttribute, ListAttribute, NfTablesMessage, RuleAttribute,
    RuleMessage, SetAttribute, SetElementAttribute, SetElementList, SetElementMessage, SetMessage,
    TableAttribute, TableMessage,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage};

use super::model::{Listed, Set, Table, Value};
use super::outline::{NFTA_DATA_VALUE, NFTA_LIST_ELEM, Outline, comment_in, target_in};
use crate::Result;

// From linux/netfilter/nf_tables.h.
const NFTA_TABLE_FLAGS: u16 = 2;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_USERDATA: u16 = 6;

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

pub(super) fn set_named(table: Table, set: Set) -> SetMessage {
    SetMessage {
        attributes: vec![
            SetAttribute::Table(table.name().into()),
            SetAttribute::Name(set.name.into()),
        ],
    }
}

/// A message about one element, or without `key` about the whole set.
pub(super) fn element_of(
    table: Table,
    set: Set,
    key: Option<&[u8]>,
    rest: Vec<SetElementAttribute>,
) -> SetElementMessage {
    let mut attributes = vec![
        SetElementList::Table(table.name().into()),
        SetElementList::Set(set.name.into()),
    ];
    if let Some(key) = key {
        let element = [
            vec![SetElementAttribute::Key(DataAttribute::Value(key.into()))],
            rest,
        ]
        .concat();
        attributes.push(SetElementList::Elements(vec![ListAttribute::Element(
            element,
        )]));
    }
    SetElementMessage { attributes }
}

fn body(payload: &[u8]) -> Attributes<'_> {
    Attributes::after(4, payload)
}

fn elements_in(payload: &[u8]) -> Vec<Listed> {
    let elements = body(payload)
        .nested(NFTA_SET_ELEM_LIST_ELEMENTS)
        .all(NFTA_LIST_ELEM)
        .map(Attributes);
    let read = |element: Attributes| {
        let data = element.nested(NFTA_SET_ELEM_DATA);
        let bytes = data
            .bytes(NFTA_DATA_VALUE)
            .map(|bytes| Value::Bytes(bytes.into()));
        Some(Listed {
            key: element
                .nested(NFTA_SET_ELEM_KEY)
                .bytes(NFTA_DATA_VALUE)?
                .into(),
            value: bytes
                .or_else(|| target_in(data).map(Value::Jump))
                .unwrap_or(Value::None),
            comment: comment_in(element.bytes(NFTA_SET_ELEM_USERDATA)),
        })
    };
    elements.filter_map(read).collect()
}

/// On a kernel without nf_tables there is no socket, and everything is absent.
#[derive(Clone, Copy)]
pub(crate) struct Client<'a>(pub Option<&'a Socket>);

impl Client<'_> {
    pub fn is_served_by(socket: &Socket) -> Result<bool> {
        let probe = Client(Some(socket)).table(Table::OUR_BRIDGE);
        Ok(probe
            .unless(&[libc::EINVAL, libc::EOPNOTSUPP])
            .during(|| "reach nf_tables".into())?
            .is_some())
    }

    fn get(self, table: Table, message: NfTablesMessage) -> kernel::Result<Option<Vec<u8>>> {
        let Some(socket) = self.0 else {
            return Ok(None);
        };
        let reply = socket
            .get(&request(table, 0, message))
            .unless(&[libc::ENOENT]);
        reply.during(|| format!("read the nftables table {table}"))
    }

    fn dump<T>(
        self,
        table: Table,
        message: NfTablesMessage,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        let Some(socket) = self.0 else {
            return Ok(Vec::new());
        };
        let listed = socket
            .dump(&request(table, 0, message), read)
            .unless(&[libc::ENOENT]);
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

    /// Whether the table exists and is not dormant.
    pub fn is_active(self, table: Table) -> Result<bool> {
        let flags = self
            .table(table)?
            .and_then(|reply| body(&reply).big_endian(NFTA_TABLE_FLAGS));
        Ok(flags.is_some_and(|flags| flags & NFT_TABLE_F_DORMANT == 0))
    }

    pub fn has_set(self, table: Table, set: Set) -> Result<bool> {
        Ok(self
            .get(table, NfTablesMessage::GetSet(set_named(table, set)))?
            .is_some())
    }

    pub fn has_chain(self, table: Table, chain: &str) -> Result<bool> {
        Ok(self
            .get(table, NfTablesMessage::GetChain(chain_named(table, chain)))?
            .is_some())
    }

    pub fn drops_by_default(self, table: Table, chain: &str) -> Result<bool> {
        let reply = self.get(table, NfTablesMessage::GetChain(chain_named(table, chain)))?;
        Ok(
            reply.and_then(|reply| body(&reply).big_endian(NFTA_CHAIN_POLICY))
                == Some(libc::NF_DROP.cast_unsigned()),
        )
    }

    pub fn rules(self, table: Table, chain: &str) -> Result<Vec<Outline>> {
        self.dump(
            table,
            NfTablesMessage::GetRule(rules_of(table, chain)),
            |payload| Outline::read(body(payload)),
        )
    }

    pub fn element(self, table: Table, set: Set, key: &[u8]) -> Result<Option<Listed>> {
        let reply = self.get(
            table,
            NfTablesMessage::GetSetElement(element_of(table, set, Some(key), Vec::new())),
        )?;
        Ok(reply.and_then(|reply| elements_in(&reply).pop()))
    }

    pub fn elements(self, table: Table, set: Set) -> Result<Vec<Listed>> {
        let message = NfTablesMessage::GetSetElement(element_of(table, set, None, Vec::new()));
        Ok(self
            .dump(table, message, |payload| Some(elements_in(payload)))?
            .into_iter()
            .flatten()
            .collect())
    }
}
