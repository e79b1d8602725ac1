//! What an attachment should have, and the decisions about it.
//!
//! A [`Plugin`] plans [`Edit`]s. An attachment's [`Record`] keeps them, and its [`Spec`] is their
//! sum. [`diff`] compares that with what was [`Observed`].
//!
//! Nothing here touches the kernel, the disk or the clock. The crates below lend only their types.

mod chain;
mod claims;
mod diff;
mod difference;
mod edit;
mod link;
mod liveness;
mod observed;
mod overrides;
mod plugin;
mod rate_limits;
mod record;
mod resource;
mod source_routing;
mod spec;
mod time;
mod words;
mod workload;

pub use chain::{Call, Chain, moved_to};
pub use claims::{Claim, ClaimTimes, Claims, Displacement, Standing, Waits};
pub use diff::{Mode, diff};
pub use difference::{Difference, Problem};
pub use edit::{Edit, FinalResult, Leases, Part};
pub use link::{
    Address, Attribute, BridgePort, Exclusive, Hold, LinkId, LinkKind, LinkSpec, LinkSysctl, Side,
    Stacked, Vlans,
};
pub use liveness::{Evidence, Liveness, Origin, Reach, Sweep, Tag};
pub use observed::{LeaseState, LinkState, Observed};
pub use overrides::{LinkSetting, Overrides, Sysctl};
pub use plugin::{
    BackendKind, Definition, Facts, Hints, HostFacts, Ipam, Need, Plugin, Reader, Tables, Wiring,
};
pub use rate_limits::{Direction, EgressLimit, Queues, RateLimits};
pub use record::{NOMAD_ALLOCATION, OwnMac, Placement, Rebuild, Record, Step};
pub use resource::{Resource, Scope};
pub use source_routing::SourceRouting;
pub use spec::Spec;
pub use time::Stamp;
pub use words::summarise;
pub use workload::{DEFAULT_NAMESPACE, Scheduler};
