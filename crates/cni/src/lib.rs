//! The CNI protocol: environment, lenient JSON, versions, results, errors and delegation.

mod args;
pub mod cache;
mod call;
pub mod capabilities;
pub mod conflist;
mod delegate;
mod entry;
mod error;
mod identity;
pub mod json;
mod last_wins;
mod result;
mod serve;
mod version;

pub use args::Args;
pub use call::{Config, Target, Verb, missing_previous};
pub use delegate::{Environment, HURRIED, Invocation, USUAL_SEARCH_PATH};
pub use error::{Code, Error, Result};
pub use identity::{AttachmentId, Key, LinkName, digest};
pub use result::{CniResult, Dns, Interface, IpConfig, read_routes};
pub use serve::{Answer, Verbs, serve, warn};
pub use version::Version;
