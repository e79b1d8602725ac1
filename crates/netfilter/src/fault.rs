//! What a plan finds missing or wrong, and the words for it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use kernel::Mac;

use crate::{HostPort, Purpose};

/// A way in which the host's rules differ from what is wanted. Tables, tools and rules are named
/// as an operator would type them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// An nftables table of ours is missing or dormant.
    Table { table: String },
    /// A chain in such a table is missing, or does something else.
    Chain { table: String, chain: String },
    /// An attachment's own element in such a table.
    Element { role: Role, problem: ElementProblem },
    /// A rule is missing from iptables.
    IptablesRule {
        purpose: Purpose,
        tool: String,
        table: &'static str,
        rule: String,
    },
    /// An attachment's chain in iptables has every rule, but also others or in another order.
    IptablesChain { tool: String, chain: String },
    /// A port that it does not ask for leads to it, as after an old saved ruleset has been loaded.
    SurplusPort { port: HostPort },
    /// A link's localhost guard is missing or changed.
    Guard { link: String },
    /// An address is missing from its firewalld zone.
    FirewalldSource { zone: String, address: IpAddr },
}

/// What an nftables element does for its attachment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Port {
        port: HostPort,
        to: SocketAddr,
    },
    Hairpin(IpAddr),
    Masquerade(IpAddr),
    /// Puts a bridge port under `macspoofchk`.
    FilteredLink(String),
    AllowedMac(Mac),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ElementProblem {
    Missing,
    /// With the comment that names its owner.
    BelongsTo(String),
    Changed,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Table { table } => write!(f, "the nftables table {table} is missing or dormant"),
            Self::Chain { table, chain } => write!(
                f,
                "the chain {chain} in the nftables table {table} is missing, or its hook, policy \
                 or rules have been changed"
            ),
            Self::Element { role, problem } => write!(f, "{role} {problem}"),
            Self::IptablesRule {
                purpose,
                tool,
                table,
                rule,
            } => {
                let kind = match purpose {
                    Purpose::Ports => "port",
                    Purpose::Masquerade => "masquerade",
                    Purpose::Forward | Purpose::SourceFilter => "forwarding",
                };
                write!(f, "a {kind} rule is missing from {tool}: -t {table} {rule}")
            }
            Self::IptablesChain { tool, chain } => write!(
                f,
                "the chain {chain} in {tool} has other rules, or its own in another order"
            ),
            Self::SurplusPort { port } => {
                write!(
                    f,
                    "there is a rule for port {port}, which it does not publish"
                )
            }
            Self::Guard { link } => write!(
                f,
                "the rules that keep {link} from the host's 127.0.0.0/8 are missing or changed"
            ),
            Self::FirewalldSource { zone, address } => write!(
                f,
                "the source {address} is missing from the firewalld zone {zone:?}"
            ),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port { port, to } => write!(f, "the rule for port {port} to {to}"),
            Self::Hairpin(address) => {
                write!(f, "the hairpin masquerade rule for the ports of {address}")
            }
            Self::Masquerade(address) => write!(f, "the masquerade rule for {address}"),
            Self::FilteredLink(link) => write!(f, "the macspoofchk rule for {link}"),
            Self::AllowedMac(mac) => write!(f, "the macspoofchk rule that admits {mac}"),
        }
    }
}

impl fmt::Display for ElementProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("is missing"),
            Self::BelongsTo(owner) => write!(f, "belongs to {owner:?}"),
            Self::Changed => f.write_str("has been changed"),
        }
    }
}
