//! Routing rules, which choose the table for a packet.

use std::fmt;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use crate::netlink::{Attributes, Request};
use crate::{During, Family, Result, RouteSocket, address_from};

// From linux/fib_rules.h.
const HEADER_LENGTH: usize = 12;
const SOURCE_LENGTH_AT: usize = 2;
const FRA_SRC: u16 = 2;
const FRA_TABLE: u16 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutingRule {
    /// Set if the rule is for what one address sends.
    pub source: Option<IpAddr>,
    pub table: u32,
}

impl RoutingRule {
    pub fn from(source: IpAddr, table: u32) -> Self {
        let source = Some(source);
        Self { source, table }
    }

    fn read(payload: &[u8]) -> Option<Self> {
        let attributes = Attributes::after(HEADER_LENGTH, payload);
        let source = attributes.bytes(FRA_SRC).and_then(address_from);
        let is_whole = |&one: &IpAddr| payload.get(SOURCE_LENGTH_AT) == Some(&bits_of(one));
        Some(Self {
            source: source.filter(is_whole),
            table: attributes.number(FRA_TABLE)?,
        })
    }

    fn message(&self) -> RuleMessage {
        let mut message = RuleMessage::default();
        message.header.action = RuleAction::ToTable;
        message.attributes.push(RuleAttribute::Table(self.table));
        if let Some(source) = self.source {
            message.header.family = Family::of(source).on_wire();
            message.header.src_len = bits_of(source);
            message.attributes.push(RuleAttribute::Source(source));
        }
        message
    }
}

fn bits_of(address: IpAddr) -> u8 {
    Family::of(address).pick(32, 128)
}

impl fmt::Display for RoutingRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self.source.map_or("all".into(), |one| one.to_string());
        write!(f, "from {source} lookup {}", self.table)
    }
}

impl RouteSocket {
    /// Those of every family. A kernel without policy routing has none.
    pub fn routing_rules(&self) -> Result<Vec<RoutingRule>> {
        let request = Request::new(libc::RTM_GETRULE, 0, &RuleMessage::default());
        let listed = self.socket.dump(&request, RoutingRule::read);
        let listed = listed.unless(&[libc::EOPNOTSUPP]);
        Ok(listed
            .during(|| "list the routing rules".into())?
            .unwrap_or_default())
    }

    /// The kernel puts it before all others but that for the local table.
    pub fn add_routing_rule(&self, rule: &RoutingRule) -> Result<()> {
        let flags = NLM_F_CREATE | NLM_F_EXCL;
        self.socket
            .execute(&Request::new(libc::RTM_NEWRULE, flags, &rule.message()))
            .or_done(&[libc::EEXIST])
            .during(|| format!("add the routing rule `{rule}`"))
    }

    pub fn remove_routing_rule(&self, rule: &RoutingRule) -> Result<()> {
        self.socket
            .execute(&Request::new(libc::RTM_DELRULE, 0, &rule.message()))
            .or_done(&[libc::ENOENT])
            .during(|| format!("remove the routing rule `{rule}`"))
    }
}
