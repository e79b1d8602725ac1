//! Our own nftables tables, over netlink. Chains are shared and fixed; an
//! attachment is a few set elements, so its cost does not depend on the others.

mod batch;
mod client;
mod compare;
mod expression;
pub(crate) mod layout;
mod model;
mod outline;

pub(crate) use batch::Batch;
pub(crate) use client::Client;
pub(crate) use model::{Listed, Place, Share, Table};
pub(crate) use outline::Outline;
