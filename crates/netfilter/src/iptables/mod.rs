//! iptables, with the reference plugins' chains and comments, which other tools read.
//!
//! iptables-nft is read and written over netlink, a chain at a time. Only conditions need its
//! program. iptables-legacy is read with `iptables-save` and changed with `iptables-restore`,
//! and neither runs unless a look at the kernel shows that it has to.

mod chain;
mod commit;
mod drops;
mod entry;
mod forward_jumps;
mod holdings;
mod index;
pub(crate) mod layout;
mod listing;
mod memory;
mod reader;
mod rule;
mod saved;
mod steps;
mod table;
mod text;
mod tool;

pub(crate) use commit::{commit_to_legacy, commit_with_nftables};
pub use drops::Containers;
pub(crate) use entry::Topic;
pub(crate) use holdings::{Holdings, markers_about, markers_in};
pub(crate) use index::Index;
pub(crate) use layout::Share;
pub(crate) use rule::{Rule, Target, Test};
pub use saved::{FilterRules, SavedFilter, SavedRule};
pub(crate) use table::{Table, Tables};
pub use tool::Tool;
