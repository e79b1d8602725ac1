//! Calls plugins as a runtime does.

mod attachment;
mod call;
mod chain;
mod network;
mod result;

pub use attachment::Attachment;
pub use call::{Call, Launcher, Verb};
pub use network::Network;
pub use result::{CniError, CniResult};
