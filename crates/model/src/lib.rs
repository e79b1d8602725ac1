//! What an attachment should have, and the decisions about it.
//!
//! A [`Plugin`] plans [`Edit`]s. An attachment's [`Record`] keeps them, and its [`Spec`] is their
//! sum. [`diff`] compares that with what was [`Observed`].
//!
//! Nothing here touches the kernel, the disk or the clock. The crates below lend only their types.

mod chain;
mod claims;
mod dhcp;
mod diff;
mod difference;
mod edit;
mod link;
mod liveness;
mod observed;
mod overrides;
mod part;
mod placement;
mod plugin;
mod policy_routing;
mod rate_limits;
mod record;
mod resource;
mod scope;
mod slot;
mod spec;
mod standalone;
mod time;
mod words;
mod workload;

pub use chain::{Call, Chain, moved_to};
pub use claims::{Claim, ClaimTimes, Claims, Displacement, Standing, Waits};
pub use dhcp::{DhcpClient, DhcpLease, DhcpState, Term};
pub use diff::{Mode, Removal, diff, removals};
pub use difference::{Difference, Problem};
pub use edit::{Edit, FinalResult, Leases};
pub use link::{
    Address, Attribute, BridgePort, ETHERNET_MTU, Exclusive, Hold, LinkId, LinkKind, LinkSpec,
    LinkSysctl, Side, Vlans,
};
pub use liveness::{Evidence, GcScope, Liveness, Origin, Sweep, Tag};
pub use observed::{LeaseState, LinkState, Observed};
pub use overrides::{LinkSetting, Overrides, Sysctl};
pub use part::Part;
pub use placement::{NOMAD_ALLOCATION, Placement};
pub use plugin::{
    BackendKind, Definition, Facts, Hints, HostFacts, Ipam, Need, Plugin, Reader, Tables, Wiring,
};
pub use policy_routing::{PolicyRouting, Vrf};
pub use rate_limits::{Direction, EgressLimit, Queues, RateLimits};
pub use record::{Mandate, OwnMac, Rebuild, Record, Step};
pub use resource::Resource;
pub use scope::Scope;
pub use slot::{ListEntry, Slot};
pub use spec::Spec;
pub use standalone::{Device, Stacked, Standalone};
pub use time::Stamp;
pub use words::summarise;
pub use workload::{DEFAULT_NAMESPACE, Scheduler};
