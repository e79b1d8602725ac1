//! Writes nftables. A batch takes effect whole or not at all.
//!
//! A batch that fails or declares what exists costs a grace period of several
//! milliseconds, so callers read first and ask only for what is missing.

use std::collections::HashSet;

use kernel::During;
use kernel::netlink::{Request, Socket};
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_ECHO};
use netlink_packet_netfilter::nftables::{
    self, ChainAttribute, HookNumber, NfTablesMessage, RuleAttribute, SetAttribute, SetFlags,
    TableAttribute, TableFlags, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};

use super::client::{chain_named, echo_in, request, rules_of, set_named};
use super::encode::{self, comment_as_user_data};
use super::model::Datatype;
use super::{Echo, Field, Hook, Listed, Rule, Set, Step, Table, element};
use crate::{Error, Result};

/// Where in its chain a new rule goes.
#[derive(Clone, Copy)]
pub enum Position {
    First,
    /// Ahead of the rule with this handle.
    Before(u64),
    After(u64),
    Last,
}

#[derive(Default)]
pub struct Batch {
    requests: Vec<Request>,
    deleted_rules: HashSet<(Table, u64)>,
    echoing: HashSet<Table>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    fn push(&mut self, table: Table, flags: u16, message: NfTablesMessage) {
        self.requests.push(request(table, flags, message));
    }

    /// Makes a table, and leaves one that exists as it is.
    pub fn add_table(&mut self, table: Table) {
        self.declare_table(table, None);
    }

    /// Makes a table, or wakes a dormant one.
    pub fn activate(&mut self, table: Table) {
        self.declare_table(table, Some(TableFlags::empty()));
    }

    /// Deletes a table with all that is in it.
    pub fn delete_table(&mut self, table: Table) {
        let attributes = vec![TableAttribute::Name(table.name().into())];
        let message = NfTablesMessage::DeleteTable(TableMessage { attributes });
        self.push(table, 0, message);
    }

    /// Makes a table that only the committing socket can change, and that goes when it is closed.
    pub fn add_owned_table(&mut self, table: Table) {
        const NFT_TABLE_F_OWNER: u32 = 2;
        self.declare_table(table, Some(TableFlags::from_bits_retain(NFT_TABLE_F_OWNER)));
    }

    fn declare_table(&mut self, table: Table, flags: Option<TableFlags>) {
        let mut attributes = vec![TableAttribute::Name(table.name().into())];
        attributes.extend(flags.map(TableAttribute::Flags));
        let message = NfTablesMessage::NewTable(TableMessage { attributes });
        self.push(table, NLM_F_CREATE, message);
    }

    pub fn add_set(&mut self, table: Table, set: Set) {
        let (shape, mut message) = (set.shape(table), set_named(table, set.name));
        message.attributes.extend([
            SetAttribute::Id(self.requests.len() as u32 + 1),
            SetAttribute::KeyType(shape.key.0),
            SetAttribute::KeyLen(shape.key.1),
        ]);
        if let Some((kind, length)) = shape.data {
            message.attributes.extend([
                SetAttribute::Flags(SetFlags::Map),
                SetAttribute::DataType(kind),
                SetAttribute::DataLen(length),
            ]);
        }
        if set.key == [Datatype::LinkName] {
            // Tells `nft` that the key is in host byte order; it would print names backwards.
            message.attributes.push(SetAttribute::UserData(
                [&[0, 4], &1_u32.to_ne_bytes()[..]].concat(),
            ));
        }
        self.push(table, NLM_F_CREATE, NfTablesMessage::NewSet(message));
    }

    pub fn delete_set(&mut self, table: Table, set: &str) {
        self.push(table, 0, NfTablesMessage::DeleteSet(set_named(table, set)));
    }

    /// Makes a chain. One that another program has made meanwhile keeps its rules and its policy.
    pub fn add_chain(&mut self, table: Table, chain: &str, hook: Option<Hook>) {
        let mut message = chain_named(table, chain);
        if let Some(hook) = hook {
            let place = vec![
                nftables::Hook::Number(HookNumber::Other(hook.number.cast_unsigned())),
                nftables::Hook::Priority(hook.priority.cast_unsigned()),
            ];
            let kind = if hook.is_nat { "nat" } else { "filter" };
            let declaration = [
                ChainAttribute::Hook(place),
                ChainAttribute::Type(kind.into()),
            ];
            message.attributes.extend(declaration);
        }
        self.push(table, NLM_F_CREATE, NfTablesMessage::NewChain(message));
    }

    pub fn flush_chain(&mut self, table: Table, chain: &str) {
        self.push(
            table,
            0,
            NfTablesMessage::DeleteRule(rules_of(table, chain)),
        );
    }

    /// Deletes a chain with its rules.
    pub fn delete_chain(&mut self, table: Table, chain: &str) {
        self.flush_chain(table, chain);
        self.push(
            table,
            0,
            NfTablesMessage::DeleteChain(chain_named(table, chain)),
        );
    }

    pub fn add_rule(&mut self, table: Table, chain: &str, rule: &Rule, position: Position) {
        self.push_rule(table, chain, rule, position, NLM_F_CREATE);
    }

    /// The same, and [`Batch::commit`] returns the rule with its handle.
    pub fn add_rule_with_echo(
        &mut self,
        table: Table,
        chain: &str,
        rule: &Rule,
        position: Position,
    ) {
        self.echoing.insert(table);
        self.push_rule(table, chain, rule, position, NLM_F_CREATE | NLM_F_ECHO);
    }

    fn push_rule(
        &mut self,
        table: Table,
        chain: &str,
        rule: &Rule,
        position: Position,
        flags: u16,
    ) {
        let mut message = rules_of(table, chain);
        let expressions = encode::expressions(&rule.steps).into_iter().map(Into::into);
        (message.attributes).push(RuleAttribute::Expressions(expressions.collect()));
        if !rule.comment.is_empty() {
            let comment = comment_as_user_data(&rule.comment);
            message.attributes.push(RuleAttribute::UserData(comment));
        }
        message.attributes.extend(protocol_for_extensions(rule));
        let end = match position {
            Position::First => 0,
            Position::Before(handle) => {
                message.attributes.push(RuleAttribute::Position(handle));
                0
            }
            Position::After(handle) => {
                message.attributes.push(RuleAttribute::Position(handle));
                NLM_F_APPEND
            }
            Position::Last => NLM_F_APPEND,
        };
        self.push(table, flags | end, NfTablesMessage::NewRule(message));
    }

    pub fn delete_rule(&mut self, table: Table, chain: &str, handle: u64) {
        if self.deleted_rules.insert((table, handle)) {
            let mut message = rules_of(table, chain);
            message.attributes.push(RuleAttribute::Handle(handle));
            self.push(table, 0, NfTablesMessage::DeleteRule(message));
        }
    }

    pub fn add_element(&mut self, table: Table, set: &str, element: &Listed) {
        self.requests.push(element::add(table, set, element));
    }

    pub fn delete_element(&mut self, table: Table, set: &str, key: &[u8]) {
        self.requests.push(element::delete(table, set, key));
    }

    pub fn commit(self, socket: &Socket) -> Result<Vec<Echo>> {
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
    fn send(&self, socket: &Socket) -> kernel::Result<Vec<Echo>> {
        let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd].map(|control| {
            let header = NetfilterHeader::new(
                NetfilterProtoFamily::Unspec,
                0,
                libc::NFNL_SUBSYS_NFTABLES as u16,
            );
            Request::netfilter(0, &NetfilterMessage::new(header, control))
        });
        let room = socket.reserve(self.requests.iter().map(Request::size).sum())?;
        let (mut rest, mut echoes) = (self.requests.as_slice(), Vec::new());
        while !rest.is_empty() {
            let sizes = rest.iter().scan(0, |total, request| {
                *total += request.size();
                Some(*total)
            });
            let (batch, later) =
                rest.split_at(sizes.take_while(|&total| total <= room).count().max(1));
            socket.execute_all([&begin].into_iter().chain(batch).chain([&end]), |payload| {
                echoes.extend(
                    self.echoing
                        .iter()
                        .find_map(|&table| echo_in(table, payload)),
                );
            })?;
            rest = later;
        }
        Ok(echoes)
    }
}

/// The matches of iptables that look at ports must be told which protocol the rule is for.
fn protocol_for_extensions(rule: &Rule) -> Option<RuleAttribute> {
    const NFTA_RULE_COMPAT_PROTO: u16 = 1;
    const NFTA_RULE_COMPAT_FLAGS: u16 = 2;
    let protocol = *rule.requires(Field::Protocol)?.first()?;
    let is_extension = |step: &Step| matches!(step, Step::ExtensionMatch(_));
    rule.steps.iter().any(is_extension).then(|| {
        RuleAttribute::Compat(vec![
            encode::number(NFTA_RULE_COMPAT_PROTO, protocol.into()),
            encode::number(NFTA_RULE_COMPAT_FLAGS, 0),
        ])
    })
}
