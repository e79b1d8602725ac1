//! An attachment's wanted state, and the one engine that compares it with the kernel.
//!
//! A [`Record`] says what an attachment should have. A pass over one [`Part`] of
//! it notes each difference from the kernel and, unless it only observes, mends
//! it on the spot. ADD, CHECK, repair and the operator's command are all such passes.

mod attachment;
mod backend;
mod census;
mod chain;
mod checkpoint;
mod error;
mod events;
mod flows;
mod host;
mod inspect;
mod interface;
mod lease;
mod localnet;
mod obstacles;
mod pass;
mod record;
mod remove;
mod repair;
mod rules;
pub mod settings;
mod time;
mod verbs;
mod witness;

pub use census::{Reach, Remains};
pub use error::{Error, Result};
pub use events::{Action, Event};
pub use host::Host;
pub use inspect::{Depth, Entry, RangeUse};
pub use interface::{BridgeSettings, Interface, Vlans};
pub use obstacles::Obstacle;
pub use record::{Chain, Checkpoint, Displacement, Leases, Origin, Part, Placement, Record, Step};
pub use remove::Clues;
pub use repair::Repair;
pub use settings::BackendKind;
pub use time::Stamp;
pub use verbs::{BridgeRequest, FirewallRequest, Ipam};
pub use witness::State;
