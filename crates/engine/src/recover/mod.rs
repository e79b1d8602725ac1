//! Attachments that have more than their records say: the reference plugins made them, or a journal was
//! lost. What the kernel and the call show of them is put in the usual terms, and each verb then goes its usual way.

mod adoptee;
pub mod leftovers;
mod links;
mod presume;
mod readings;
mod removal;

pub use adoptee::{Adoptee, finish_adopting};
pub(crate) use links::tag_reference_link;
pub use presume::presume;
pub(crate) use presume::{may_repair, record_and_repair};
pub use readings::likelier;
pub(crate) use removal::remains;
