//! The verbs of our own plugins, on a locked attachment: each chooses the next record.

pub(crate) mod add;
pub(crate) mod check;
pub(crate) mod delete;
mod external_ipam;
pub(crate) mod loopback;
mod stage;
