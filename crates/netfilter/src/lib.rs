//! NAT and forwarding rules on nftables, iptables and firewalld.
//!
//! What an attachment needs is plain data, which becomes a [`Ruleset`]. A
//! [`Plan`] compares that with the host, lists the differences, and can apply
//! the changes that remove them.

mod error;
mod firewalld;
mod guard;
mod host;
mod iptables;
mod nft;
mod owner;
mod plan;
mod program;
mod reference;
mod rivals;
mod ruleset;
mod upgrade;
mod wanted;

pub use error::{Error, Result};
pub use firewalld::answers as firewalld_answers;
pub use guard::Guard;
pub use host::{Nat, Netfilter};
pub use iptables::{ChainName, Exemption, Expected, Flavour};
pub use owner::{Owner, Purpose, Stake};
pub use plan::Plan;
pub use rivals::Rival;
pub use ruleset::Ruleset;
pub use upgrade::WideGuard;
pub use wanted::{
    Admission, Backend, HostPort, IngressPolicy, Mapping, MasqueradeMark, Passage, Protocol,
    Publication, Snat,
};
