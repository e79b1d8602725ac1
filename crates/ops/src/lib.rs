//! What only the operator's command does: adopting containers and handing them back, looking at the whole
//! host, and following packets through it. No plugin's program carries this.

mod adopt;
mod group;
mod hand_back;
mod inspect;
mod looks;
mod obstacles;
pub mod probe;
mod run;
mod throwaway;
mod tidy;
pub mod trace;
mod usage;

pub use adopt::{Adopted, adopt};
pub use hand_back::{Departure, Fate, ReferenceBackends, hand_back, hand_back_order, leave_host};
pub use inspect::{Entry, entries, entry, examine, is_busy, waits};
pub use looks::{last_look, note_look};
pub use obstacles::{Obstacle, obstacles};
pub use run::Run;
pub use throwaway::{Throwaway, documentation_address};
pub use tidy::{clear_stray_flags, sweep, tidy_run_directory};
pub use usage::{RangeUse, range_use};
