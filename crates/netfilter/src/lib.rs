//! NAT and forwarding rules on nftables, iptables and firewalld.
//!
//! What an attachment needs is plain data, which becomes a [`Ruleset`]. A
//! [`Plan`] compares that with the host, lists the faults, and can apply
//! the changes that remove them.

mod chain_name;
mod error;
mod fault;
mod firewalld;
pub mod gate;
mod host;
mod iptables;
pub mod nft;
mod owner;
mod plan;
pub mod program;
mod ruleset;
mod wanted;

pub use chain_name::ChainName;
pub use error::{Error, Result};
pub use fault::{ElementProblem, Fault, Role};
pub use firewalld::{Source, answers as firewalld_answers};
pub use host::Netfilter;
pub use iptables::{Containers, FilterRules, SavedFilter, SavedRule, Tool};
pub use owner::{Owner, OwnerMarker, Purpose};
pub use plan::{Guard, Plan, PortConflict, ReferenceRules};
pub use ruleset::Ruleset;
pub use wanted::{
    Backend, Flavour, Forwarding, HostPort, IngressPolicy, Mapping, MasqueradeMark, Passage,
    PortMappings, Protocol, Snat,
};
