//! Writes nftables. A batch takes effect whole or not at all.
//!
//! A batch that fails or declares what exists costs a grace period of several
//! milliseconds, so callers read first and ask only for what is missing.

use std::collections::HashSet;

use kernel::During;
use kernel::netlink::{Request, Socket};
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, DataAttribute, Hook, HookNumber, NfTablesMessage, RuleAttribute, SetAttribute,
    SetElementAttribute, SetFlags, TableAttribute, TableFlags, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};

use super::client::{chain_named, element_of, request, rules_of, set_named};
use super::expression::jump_to;
use super::model::{Chain, Datatype, Maps, Place, Rules, Set, Table, Value};
use super::outline::comment_as_user_data;
use crate::{Error, Result, program};

#[derive(Default)]
pub(crate) struct Batch {
    requests: Vec<Request>,
    /// For the `nft` program, which runs first.
    script: String,
    deleted_elements: HashSet<Place>,
    deleted_rules: HashSet<(Table, u64)>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.script.is_empty()
    }

    fn push(&mut self, table: Table, flags: u16, message: NfTablesMessage) {
        self.requests.push(request(table, flags, message));
    }

    /// Makes a table, or wakes a dormant one.
    pub fn activate(&mut self, table: Table) {
        let attributes = vec![
            TableAttribute::Name(table.name().into()),
            TableAttribute::Flags(TableFlags::empty()),
        ];
        self.push(
            table,
            NLM_F_CREATE,
            NfTablesMessage::NewTable(TableMessage { attributes }),
        );
    }

    pub fn add_set(&mut self, table: Table, set: Set) {
        let (kind, length) = Datatype::describe(set.key, table);
        let mut message = set_named(table, set);
        let id = SetAttribute::Id(self.requests.len() as u32 + 1);
        message.attributes.extend([
            id,
            SetAttribute::KeyType(kind),
            SetAttribute::KeyLen(length),
        ]);
        let map = SetAttribute::Flags(SetFlags::Map);
        match set.maps {
            Maps::Nothing => {}
            Maps::ToVerdict => message
                .attributes
                .extend([map, SetAttribute::DataType(libc::NFT_DATA_VERDICT)]),
            Maps::To(parts) => {
                let (kind, length) = Datatype::describe(parts, table);
                message.attributes.extend([
                    map,
                    SetAttribute::DataType(kind),
                    SetAttribute::DataLen(length),
                ]);
            }
        }
        if set.key == [Datatype::LinkName] {
            // Tells `nft` that the key is in host byte order; it would print names backwards.
            message.attributes.push(SetAttribute::UserData(
                [&[0, 4], &1_u32.to_ne_bytes()[..]].concat(),
            ));
        }
        self.push(table, NLM_F_CREATE, NfTablesMessage::NewSet(message));
    }

    /// Gives a chain exactly its rules.
    pub fn write_chain(&mut self, table: Table, chain: &Chain, exists: bool) {
        let name = &chain.name;
        let rules = match &chain.rules {
            Rules::Built(rules) => rules,
            Rules::Text(rules) => {
                self.script += &format!(
                    "add table {table}\nadd chain {table} {name}\nflush chain {table} {name}\n"
                );
                for (comment, text) in rules {
                    self.script +=
                        &format!("add rule {table} {name} {text} comment \"{comment}\"\n");
                }
                return;
            }
        };
        if exists {
            self.push(table, 0, NfTablesMessage::DeleteRule(rules_of(table, name)));
        } else {
            let mut message = chain_named(table, name);
            if let Some(hook) = chain.hook {
                let number = Hook::Number(HookNumber::Other(hook.number.cast_unsigned()));
                let place = ChainAttribute::Hook(vec![
                    number,
                    Hook::Priority(hook.priority.cast_unsigned()),
                ]);
                message
                    .attributes
                    .extend([place, ChainAttribute::Type(hook.kind.into())]);
            }
            self.push(
                table,
                NLM_F_CREATE | NLM_F_EXCL,
                NfTablesMessage::NewChain(message),
            );
        }
        for rule in rules {
            let mut message = rules_of(table, name);
            let expressions = RuleAttribute::Expressions(
                rule.expressions.iter().cloned().map(Into::into).collect(),
            );
            message.attributes.extend([
                expressions,
                RuleAttribute::UserData(comment_as_user_data(&rule.comment)),
            ]);
            self.push(
                table,
                NLM_F_CREATE | NLM_F_APPEND,
                NfTablesMessage::NewRule(message),
            );
        }
    }

    /// Deletes a chain with its rules.
    pub fn delete_chain(&mut self, table: Table, chain: &str) {
        self.push(
            table,
            0,
            NfTablesMessage::DeleteRule(rules_of(table, chain)),
        );
        self.push(
            table,
            0,
            NfTablesMessage::DeleteChain(chain_named(table, chain)),
        );
    }

    pub fn delete_rule(&mut self, table: Table, chain: &str, handle: u64) {
        if self.deleted_rules.insert((table, handle)) {
            let mut message = rules_of(table, chain);
            message.attributes.push(RuleAttribute::Handle(handle));
            self.push(table, 0, NfTablesMessage::DeleteRule(message));
        }
    }

    pub fn add_element(
        &mut self,
        table: Table,
        set: Set,
        key: &[u8],
        value: &Value,
        comment: &str,
    ) {
        let mut rest = vec![SetElementAttribute::UserData(comment_as_user_data(comment))];
        match value {
            Value::None => {}
            Value::Bytes(bytes) => rest.push(SetElementAttribute::Data(DataAttribute::Value(
                bytes.clone(),
            ))),
            Value::Jump(chain) => rest.push(SetElementAttribute::Data(jump_to(chain))),
        }
        // Without EXCL, an element that appeared meanwhile would silently keep its owner.
        self.push(
            table,
            NLM_F_CREATE | NLM_F_EXCL,
            NfTablesMessage::NewSetElement(element_of(table, set, Some(key), rest)),
        );
    }

    pub fn delete_element(&mut self, table: Table, set: Set, key: &[u8]) {
        if self.deleted_elements.insert((table, set.name, key.into())) {
            self.push(
                table,
                0,
                NfTablesMessage::DeleteSetElement(element_of(table, set, Some(key), Vec::new())),
            );
        }
    }

    pub fn commit(self, socket: &Socket) -> Result<()> {
        if !self.script.is_empty() {
            let nft = program::find("nft").ok_or(Error::NoProgram(
                "nft, which reads conditionsV4 and conditionsV6".into(),
            ))?;
            program::run(&nft, &["-f", "-"], &self.script)?;
        }
        match self
            .send(socket)
            .during(|| "change the nftables rules".into())
        {
            // Also the answer for an expression whose module is missing.
            Err(error) if error.is(&[libc::ENOENT, libc::EOPNOTSUPP]) => {
                Err(Error::Unsupported(error))
            }
            other => Ok(other?),
        }
    }

    /// In a user namespace the socket may hold only some thousand elements. More
    /// then go in several batches, and the caller's undo covers a failure between them.
    fn send(&self, socket: &Socket) -> kernel::Result<()> {
        let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd].map(|control| {
            let header = NetfilterHeader::new(
                NetfilterProtoFamily::Unspec,
                0,
                libc::NFNL_SUBSYS_NFTABLES as u16,
            );
            Request::netfilter(0, &NetfilterMessage::new(header, control))
        });
        let room = socket.reserve(self.requests.iter().map(Request::size).sum())?;
        let mut rest = self.requests.as_slice();
        while !rest.is_empty() {
            let sizes = rest.iter().scan(0, |total, request| {
                *total += request.size();
                Some(*total)
            });
            let (batch, later) =
                rest.split_at(sizes.take_while(|&total| total <= room).count().max(1));
            socket.execute_all([&begin].into_iter().chain(batch).chain([&end]))?;
            rest = later;
        }
        Ok(())
    }
}
