//! Makes the host agree with each attachment's record. It names no plugin.
//!
//! Every change is a [`transition`] from one record to the next, and a verb only chooses that next record.
//! Each layer uses only those below it. `docs/architecture.md` has the map.

// From the top down.
pub mod verbs;

pub mod chain;

pub mod steps;

pub mod recover;

pub mod planning;
pub mod transition;

pub mod resources;

pub mod attachment;

pub mod error;
pub mod host;

pub use attachment::liveness::{is_abandoned_among, is_forsaken, namespace_of};
pub use attachment::unmanaged::unmanaged_addresses;
pub use chain::{Builtins, List};
pub use error::{Error, Result};
pub use host::Host;
pub use host::counters::Counter;
pub use host::events::{Action, Event, events};
pub use host::locks::stuck_on_the_rules;
pub use host::run_directory::{Unshared, unshared_locks};
pub use host::settings::{DIAGNOSE, Settings};
pub use planning::needs::bridge_has_room;
pub use recover::leftovers::{Leftover, leftovers};
pub use resources::leases::Links;
pub use resources::rules::{
    guard_idle_links, remove_stale_rules, remove_stale_rules_of, with_sound_rules,
};
pub use verbs::add::{add, add_list, log_failed_add, refuse_bad_settings};
pub use verbs::check::{check, check_list};
pub use verbs::del::{delete, delete_list};
pub use verbs::gc::{collect_garbage, collect_garbage_of_list, release};
pub use verbs::repair::{Depth, Order, Repair, repair};
pub use verbs::status::{can_record, full_range, status, status_of_list};
