//! nftables objects as plain data.

use std::collections::HashSet;
use std::fmt;

use kernel::Family;
use netlink_packet_netfilter::NetfilterProtoFamily;

use super::Rule;
use crate::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Table {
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

    /// The one family of addresses that its rules see, if there is one.
    pub fn address_family(self) -> Option<Family> {
        match self {
            Self::Ip(family, _) => Some(family),
            Self::Inet(_) | Self::Bridge(_) => None,
        }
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
pub enum Datatype {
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
    fn describe(parts: &[Self], table: Table) -> (u32, u32) {
        let numbers = parts.iter().map(|part| match part {
            Self::Address if matches!(table, Table::Ip(Family::V6, _)) => (8, 16),
            Self::Address => (7, 4),
            Self::Mac => (9, 8),
            Self::Protocol => (12, 4),
            // Only the parts of a concatenation are padded.
            Self::Port if parts.len() == 1 => (13, 2),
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
pub enum Maps {
    Nothing,
    ToVerdict,
    To(&'static [Datatype]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Set {
    pub name: &'static str,
    pub key: &'static [Datatype],
    pub maps: Maps,
}

/// How a set is declared: all that decides what it can hold, and for how long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub flags: u32,
    /// A type and a length.
    pub key: (u32, u32),
    /// Likewise. A verdict has no length.
    pub data: Option<(u32, u32)>,
}

impl Set {
    pub fn shape(self, table: Table) -> Shape {
        let data = match self.maps {
            Maps::Nothing => None,
            Maps::ToVerdict => Some((libc::NFT_DATA_VERDICT, 0)),
            Maps::To(parts) => Some(Datatype::describe(parts, table)),
        };
        Shape {
            flags: data.map_or(0, |_| libc::NFT_SET_MAP.cast_unsigned()),
            key: Datatype::describe(self.key, table),
            data,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    None,
    Bytes(Vec<u8>),
    Jump(String),
}

/// An element that an attachment wants.
pub struct Element {
    pub set: Set,
    pub key: Vec<u8>,
    pub value: Value,
    pub role: Role,
}

/// An element in the kernel.
#[derive(Clone)]
pub struct Listed {
    pub key: Vec<u8>,
    pub value: Value,
    pub comment: String,
}

/// A rule in the kernel.
#[derive(Clone, Debug)]
pub struct ListedRule {
    pub handle: u64,
    pub rule: Rule,
}

/// A rule that a batch has just added.
pub struct Echo {
    pub table: Table,
    pub chain: String,
    pub handle: u64,
}

/// Where packets enter a base chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hook {
    pub is_nat: bool,
    pub number: i32,
    pub priority: i32,
}

impl Hook {
    pub const fn nat(number: i32, priority: i32) -> Self {
        Self {
            is_nat: true,
            number,
            priority,
        }
    }

    pub const fn filter(number: i32, priority: i32) -> Self {
        Self {
            is_nat: false,
            number,
            priority,
        }
    }
}

/// A chain in the kernel, without its rules.
#[derive(Clone, Copy, Debug)]
pub struct ChainHead {
    pub hook: Option<Hook>,
    pub drops_by_default: bool,
    /// Its rules, and the rules and elements that lead to it, all counted together.
    pub uses: u32,
}

/// A chain of ours. One with a hook accepts by default.
pub struct Chain {
    pub name: String,
    pub hook: Option<Hook>,
    pub rules: Rules,
}

pub enum Rules {
    Built(Vec<Rule>),
    /// Goes on to the chain `then` if conditions in the `nft` program's language hold.
    Gate {
        conditions: String,
        then: String,
    },
}

impl Chain {
    pub fn new(name: impl Into<String>, rules: Vec<Rule>) -> Self {
        Self {
            name: name.into(),
            hook: None,
            rules: Rules::Built(rules),
        }
    }

    pub fn hooked(name: &str, hook: Hook, rules: Vec<Rule>) -> Self {
        Self {
            hook: Some(hook),
            ..Self::new(name, rules)
        }
    }
}

/// An attachment's elements in one table, and the chains that give them effect.
pub struct Share {
    pub table: Table,
    /// A chain comes before those that jump to it.
    pub chains: Vec<Chain>,
    pub elements: Vec<Element>,
}

impl Share {
    /// Takes in the ports of a further entry of the list. Where both have an element, this one's counts.
    pub fn absorb(&mut self, mut other: Self) {
        (other.chains).retain(|chain| !self.chains.iter().any(|known| known.name == chain.name));
        self.chains.extend(other.chains);
        let known = HashSet::<_>::from_iter(self.elements.iter().map(|one| (one.set, &one.key)));
        (other.elements).retain(|one| !known.contains(&(one.set, &one.key)));
        self.elements.extend(other.elements);
    }

    /// The set and the key of each element.
    pub fn places(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        (self.elements.iter()).map(|element| (element.set.name, element.key.as_slice()))
    }
}
