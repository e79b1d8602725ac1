//! DHCP for containers. The plugin asks a daemon for a lease, as the reference's does, and in the same protocol,
//! so that either works with either daemon. Ours keeps its leases in the journal.

mod allocate;
mod client;
pub mod daemon;
mod flags;
mod keeper;
mod keys;
mod leases;
pub mod packet;
pub mod plugin;
pub mod rpc;
mod site;
mod survey;

pub use flags::Flags;
pub use keys::Keys;
pub use leases::Leases;
pub use survey::{Condition, Renewer, hand_back, renewer_at, survey};

/// The name of its file.
pub const PLUGIN: &str = "dhcp";
