//! The kernel's reports about a traced packet, as plain data.

use std::fmt;
use std::net::SocketAddr;

use crate::probe::{TCP_ACK, TCP_FLAGS_AT, TCP_RST, TCP_SYN};
use kernel::netlink::Attributes;
use kernel::{Transport, address_from};

// From linux/netfilter/nf_tables.h.
const NFTA_TRACE_TABLE: u16 = 1;
const NFTA_TRACE_CHAIN: u16 = 2;
const NFTA_TRACE_RULE_HANDLE: u16 = 3;
const NFTA_TRACE_TYPE: u16 = 4;
const NFTA_TRACE_VERDICT: u16 = 5;
const NFTA_TRACE_ID: u16 = 6;
const NFTA_TRACE_NETWORK_HEADER: u16 = 8;
const NFTA_TRACE_TRANSPORT_HEADER: u16 = 9;
const NFTA_TRACE_IIF: u16 = 10;
const NFTA_TRACE_OIF: u16 = 12;
const NFTA_TRACE_POLICY: u16 = 16;
const NFTA_VERDICT_CODE: u16 = 1;

/// Numbered as the kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Prerouting => "prerouting",
            Self::Input => "input",
            Self::Forward => "forward",
            Self::Output => "output",
            Self::Postrouting => "postrouting",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    Start,
    End,
}

impl Edge {
    /// The kernel keeps the outermost two: one for bridges, and one to enter a flow in conntrack.
    pub(super) fn priority(self) -> i32 {
        match self {
            Self::Start => i32::MIN + 1,
            Self::End => i32::MAX - 1,
        }
    }
}

/// A chain of the tracer's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub hook: Hook,
    pub edge: Edge,
}

impl Checkpoint {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        use Hook::*;
        [Prerouting, Input, Forward, Output, Postrouting]
            .into_iter()
            .flat_map(|hook| [Edge::Start, Edge::End].map(|edge| Self { hook, edge }))
    }

    pub(super) fn chain(self) -> String {
        match self.edge {
            Edge::Start => format!("{}_start", self.hook),
            Edge::End => format!("{}_end", self.hook),
        }
    }

    /// Whether packets begin their way through a namespace here.
    pub fn is_an_entrance(self) -> bool {
        self.edge == Edge::Start && matches!(self.hook, Hook::Prerouting | Hook::Output)
    }
}

/// A rule in nftables, or a chain's policy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The table's, as one of the kernel's `NFPROTO_` numbers.
    pub family: u8,
    pub table: String,
    pub chain: String,
    /// `None` for the policy.
    pub handle: Option<u64>,
}

impl Place {
    /// As the `nft` program calls it.
    pub fn family_name(&self) -> &'static str {
        match i32::from(self.family) {
            libc::NFPROTO_IPV4 => "ip",
            libc::NFPROTO_IPV6 => "ip6",
            libc::NFPROTO_BRIDGE => "bridge",
            libc::NFPROTO_NETDEV => "netdev",
            libc::NFPROTO_ARP => "arp",
            _ => "inet",
        }
    }

    /// Whether its names mean the same to a shell and to `nft` without quotes.
    pub fn has_plain_names(&self) -> bool {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        [&self.table, &self.chain]
            .iter()
            .all(|name| !name.starts_with('-') && name.chars().all(is_plain))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Site {
    Checkpoint(Checkpoint),
    Ruleset(Place),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Accept,
    Drop,
    /// It was handed to a program, or to another link.
    Taken,
    /// It goes on to the next rule, or to another chain.
    Continue,
}

/// A packet as it entered a base chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub transport: Transport,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// Zero for UDP.
    pub tcp_flags: u8,
    pub input: Option<u32>,
    pub output: Option<u32>,
}

impl Packet {
    fn read(report: Attributes) -> Option<Self> {
        let network = report.bytes(NFTA_TRACE_NETWORK_HEADER)?;
        let segment = report.bytes(NFTA_TRACE_TRANSPORT_HEADER)?;
        let (protocol, addresses) = match network.first()? >> 4 {
            4 => (network.get(9)?, network.get(12..20)?),
            6 => (network.get(6)?, network.get(8..40)?),
            _ => return None,
        };
        let (transport, tcp_flags) = match i32::from(*protocol) {
            libc::IPPROTO_TCP => (Transport::Tcp, *segment.get(usize::from(TCP_FLAGS_AT))?),
            libc::IPPROTO_UDP => (Transport::Udp, 0),
            _ => return None,
        };
        let (from, to) = addresses.split_at(addresses.len() / 2);
        let &[a, b, c, d] = segment.first_chunk()?;
        Some(Self {
            transport,
            source: SocketAddr::new(address_from(from)?, u16::from_be_bytes([a, b])),
            destination: SocketAddr::new(address_from(to)?, u16::from_be_bytes([c, d])),
            tcp_flags,
            input: report.big_endian(NFTA_TRACE_IIF),
            output: report.big_endian(NFTA_TRACE_OIF),
        })
    }

    /// Whether it may be the first of a connection.
    pub fn may_open(&self) -> bool {
        self.transport == Transport::Udp || self.tcp_flags & (TCP_SYN | TCP_ACK) == TCP_SYN
    }

    pub fn is_a_reset(&self) -> bool {
        self.tcp_flags & TCP_RST != 0
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The same for one packet, until a bridge passes it up. A later packet may get it again.
    pub id: u32,
    pub site: Site,
    pub outcome: Outcome,
    /// Only the first report from each base chain has it.
    pub packet: Option<Packet>,
}

impl Event {
    pub(super) fn read(payload: &[u8], own_table: &str) -> Option<Self> {
        let report = Attributes::after(4, payload);
        let verdict = report.nested(NFTA_TRACE_VERDICT);
        let (code, handle) = match report.big_endian(NFTA_TRACE_TYPE)?.cast_signed() {
            libc::NFT_TRACETYPE_POLICY => (report.big_endian(NFTA_TRACE_POLICY), None),
            libc::NFT_TRACETYPE_RULE => (
                verdict.big_endian(NFTA_VERDICT_CODE),
                report.array(NFTA_TRACE_RULE_HANDLE).map(u64::from_be_bytes),
            ),
            _ => (None, None),
        };
        // The upper bits hold a queue's number or an error's. Those of a jump are all set.
        let outcome = match code.map(|code| code.cast_signed() & libc::NF_VERDICT_MASK) {
            Some(libc::NF_ACCEPT) => Outcome::Accept,
            Some(libc::NF_DROP) => Outcome::Drop,
            Some(libc::NF_STOLEN | libc::NF_QUEUE) => Outcome::Taken,
            _ => Outcome::Continue,
        };
        let place = Place {
            family: *payload.first()?,
            table: report.text(NFTA_TRACE_TABLE)?,
            chain: report.text(NFTA_TRACE_CHAIN)?,
            handle,
        };
        let site = if place.table == own_table {
            Site::Checkpoint(Checkpoint::all().find(|one| one.chain() == place.chain)?)
        } else {
            Site::Ruleset(place)
        };
        Some(Self {
            id: report.big_endian(NFTA_TRACE_ID)?,
            site,
            outcome,
            packet: Packet::read(report),
        })
    }
}
