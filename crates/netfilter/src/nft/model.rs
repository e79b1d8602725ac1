//! nftables objects as plain data.

use std::fmt;

use kernel::Family;
use netlink_packet_netfilter::NetfilterProtoFamily;

use super::expression::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Table {
    Ip(Family, &'static str),
    Inet(&'static str),
    Bridge(&'static str),
}

const OURS: &str = "holdfast";

impl Table {
    pub const OUR_BRIDGE: Self = Self::Bridge(OURS);

    pub const fn ours(family: Family) -> Self {
        Self::Ip(family, OURS)
    }

    pub fn name(self) -> &'static str {
        let (Self::Ip(_, name) | Self::Inet(name) | Self::Bridge(name)) = self;
        name
    }

    pub fn family(self) -> NetfilterProtoFamily {
        match self {
            Self::Ip(family, _) => {
                family.pick(NetfilterProtoFamily::IPv4, NetfilterProtoFamily::IPv6)
            }
            Self::Inet(_) => NetfilterProtoFamily::Inet,
            Self::Bridge(_) => NetfilterProtoFamily::Bridge,
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self {
            Self::Ip(family, _) => family.pick("ip", "ip6"),
            Self::Inet(_) => "inet",
            Self::Bridge(_) => "bridge",
        };
        write!(f, "{family} {}", self.name())
    }
}

/// A part of a set's key or value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Datatype {
    /// Of the table's family.
    Address,
    Protocol,
    Port,
    Mark,
    LinkName,
    Mac,
}

impl Datatype {
    /// The number and the length that the `nft` program knows a concatenation of these by.
    pub fn describe(parts: &[Self], table: Table) -> (u32, u32) {
        let numbers = parts.iter().map(|part| match part {
            Self::Address if matches!(table, Table::Ip(Family::V6, _)) => (8, 16),
            Self::Address => (7, 4),
            Self::Mac => (9, 8),
            Self::Protocol => (12, 4),
            Self::Port => (13, 4),
            Self::Mark => (19, 4),
            Self::LinkName => (41, 16),
        });
        numbers.fold((0, 0), |(kind, length), (next, size)| {
            (kind << 6 | next, length + size)
        })
    }
}

/// Joins the parts of a key or value, each padded to a whole register.
pub(crate) fn concatenate(parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend(*part);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Maps {
    Nothing,
    ToVerdict,
    To(&'static [Datatype]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Set {
    pub name: &'static str,
    pub key: &'static [Datatype],
    pub maps: Maps,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    None,
    Bytes(Vec<u8>),
    Jump(String),
}

/// An element that an attachment wants.
pub(crate) struct Element {
    pub set: Set,
    pub key: Vec<u8>,
    pub value: Value,
    /// What it does, for an error message.
    pub meaning: String,
}

/// Where an element is: its table, the name of its set, and its key.
pub(crate) type Place = (Table, &'static str, Vec<u8>);

/// An element in the kernel.
#[derive(Clone)]
pub(crate) struct Listed {
    pub key: Vec<u8>,
    pub value: Value,
    pub comment: String,
}

#[derive(Clone, Copy)]
pub(crate) struct Hook {
    pub kind: &'static str,
    pub number: i32,
    pub priority: i32,
}

pub(crate) struct Chain {
    pub name: String,
    pub hook: Option<Hook>,
    pub rules: Rules,
}

pub(crate) enum Rules {
    Built(Vec<Rule>),
    /// Comments and rules in the `nft` program's language, which only that program can read.
    Text(Vec<(String, String)>),
}

impl Rules {
    /// Rules are told by their comments, which survive `nft list ruleset` and
    /// a reload where their encoding does not. A changed rule needs a new comment.
    pub fn comments(&self) -> Vec<&str> {
        match self {
            Self::Built(rules) => rules.iter().map(|rule| rule.comment.as_str()).collect(),
            Self::Text(rules) => rules.iter().map(|(comment, _)| comment.as_str()).collect(),
        }
    }
}

/// An attachment's elements in one table, and the chains that give them effect.
pub(crate) struct Share {
    pub table: Table,
    /// A chain comes before those that jump to it.
    pub chains: Vec<Chain>,
    pub elements: Vec<Element>,
}
