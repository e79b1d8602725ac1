//! iptables, with the reference plugins' chains and comments, which other tools read.
//!
//! A table is read with `iptables-save` and changed with one `iptables-restore`.
//! Neither runs unless a look at the kernel shows that it has to.

mod compare;
mod holdings;
pub(crate) mod layout;
mod rule;
mod table;
mod tool;

pub(crate) use holdings::stakes_in;
pub(crate) use layout::Share;
pub use rule::ChainName;
pub(crate) use rule::Rule;
pub(crate) use table::Table;
pub use tool::Flavour;
pub(crate) use tool::Tool;
