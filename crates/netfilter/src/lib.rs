//! NAT and forwarding rules on nftables, iptables and firewalld.
//!
//! What an attachment needs is plain data, which becomes a [`Ruleset`]. A
//! [`Plan`] compares that with the host, lists the faults, and can apply
//! the changes that remove them.

mod bypass;
mod conflicts;
mod error;
mod fault;
mod firewalld;
pub mod gate;
mod guard;
mod handover;
mod host;
mod iptables;
mod nft;
mod owner;
mod plan;
mod program;
mod reference;
mod reference_rules;
mod ruleset;
pub mod trace;
mod wanted;

pub use conflicts::PortConflict;
pub use error::{Error, Result};
pub use fault::{ElementProblem, Fault, Role};
pub use firewalld::{Source, answers as firewalld_answers};
pub use guard::Guard;
pub use host::Netfilter;
pub use iptables::{ChainName, Containers, Expected, FilterRules, Flavour, SavedFilter, SavedRule};
pub use owner::{Owner, OwnerMarker, Purpose};
pub use plan::Plan;
pub use reference_rules::ReferenceRules;
pub use ruleset::Ruleset;
pub use wanted::{
    Backend, Forwarding, HostPort, IngressPolicy, Mapping, MasqueradeMark, Passage, PortMappings,
    Protocol, Snat,
};
