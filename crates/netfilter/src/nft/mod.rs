//! nftables, over netlink. In our own tables the chains are shared, and an attachment is a few
//! set elements, so its cost does not depend on the others.

mod batch;
mod client;
mod compare;
mod decode;
mod draft;
mod element;
mod encode;
pub(crate) mod layout;
mod model;
mod rule;
mod wire;

pub(crate) use batch::{Batch, Position};
pub(crate) use client::Client;
pub(crate) use draft::Draft;
pub(crate) use model::{Chain, Echo, Hook, Listed, ListedRule, Rules, Set, Share, Table, Value};
pub(crate) use rule::{Extension, Field, Match, Rule, Step, Verdict};
