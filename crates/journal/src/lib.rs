//! Durable records, locks, counters and the event log. Nothing here knows what a record means.
//!
//! `docs/journal.md` gives the format and what it assumes of the disk.

mod counter;
mod disk;
mod error;
mod events;
mod format;
mod lock;
mod store;

pub use counter::Counter;
pub use disk::{Disk, RealDisk, if_present};
pub use error::{Error, Result};
pub use events::{Cursor, EventLog};
pub use format::{FORMAT, Members};
pub use lock::{Lock, Locks};
pub use store::{Journal, Store};
