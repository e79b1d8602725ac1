//! Makes the host agree with each attachment's record. It names no plugin.
//!
//! [`add`] runs a plugin's plan as a transaction, [`check`] compares the record with the kernel, and
//! [`delete`] takes it apart. [`chain`] does the same for a list of plugins, ours or not. The rest
//! works from the records alone. `docs/architecture.md` has the map.

mod add;
mod adoption;
mod attachment;
mod backend;
pub mod chain;
mod check;
mod clock;
mod counters;
mod error;
mod events;
mod external_ipam;
mod facts;
mod finder;
mod hand_back;
mod host;
mod inside;
mod inspect;
mod journals;
mod leases;
mod leftovers;
mod liveness;
mod locks;
mod loopback;
mod notes;
mod obstacles;
mod placement;
mod readiness;
mod readings;
mod rebuild;
mod reclaim;
mod reconcile;
mod repair;
mod replay;
mod request;
mod resources;
mod rules;
mod run_directory;
mod settings;
mod state_directory;
mod stranded;
mod sweep;
mod tags;
mod teardown;
mod transaction;
mod unleased;

pub use self::settings::{DIAGNOSE, Settings};
pub use add::{add, log_failed_add};
pub use check::check;
pub use counters::{Counter, last_look, note_look};
pub use error::{Error, Result};
pub use events::{Action, Event, events};
pub use hand_back::{Fate, ReferenceBackends, hand_back, hand_back_order, leave_host};
pub use host::Host;
pub use inspect::{Depth, Entry, entries, entry, examine, is_busy, waits};
pub use leases::{Links, RangeUse, range_use};
pub use leftovers::{Leftover, leftovers};
pub use liveness::{is_abandoned, is_forsaken, namespace_of, unmanaged_addresses};
pub use locks::stuck_on_the_rules;
pub use obstacles::{Obstacle, obstacles};
pub use readiness::{bridge_has_room, can_record, full_range, status};
pub use reclaim::{collect_garbage, release};
pub use repair::{Order, Repair, repair};
pub use replay::{Adopted, Run, adopt};
pub use rules::{guard_idle_links, remove_stale_rules};
pub use run_directory::{Unshared, unshared_locks};
pub use sweep::{clear_stray_flags, sweep, tidy_run_directory};
pub use teardown::delete;
