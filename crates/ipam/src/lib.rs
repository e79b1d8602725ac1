//! Address ranges and lease files, as the reference `host-local` keeps them.

mod allocator;
mod leases;
mod range;
mod request;
mod resolv_conf;

pub use allocator::{Availability, Choice, Wish};
pub use leases::{Error, Lease, LeaseDirectory, LockedDirectory, Revision};
pub use range::{Range, RangeSet};
pub use request::{Request, lease_directory};
