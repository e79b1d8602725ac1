//! nftables, over netlink. In our own tables the chains are shared, and an attachment is a few
//! set elements, so its cost does not depend on the others.

mod batch;
mod client;
mod decode;
mod draft;
mod element;
mod encode;
pub(crate) mod layout;
mod model;
mod rule;
mod wire;

pub use batch::{Batch, Position};
pub use client::Client;
pub(crate) use draft::Draft;
pub(crate) use model::{Chain, Echo, Listed, Rules, Set, Share, Value};
pub use model::{Hook, ListedRule, Table};
pub use rule::{Extension, Field, Match, Rule, Step, Verdict};
