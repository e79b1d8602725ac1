//! Throwaway hosts for testing Holdfast with real packets.
//!
//! ```no_run
//! use holdfast_integration::{Attachment, HOST_V4, Host, need};
//!
//! # fn test() {
//! let host = need!(Host::new());
//! let web = host.container("web");
//! web.serve(80);
//!
//! let mut attachment = Attachment::nomad("web").port(8080, 80);
//! host.add(&mut attachment).unwrap();
//! assert_eq!(host.outside().tcp((HOST_V4, 8080)).unwrap().server, "web");
//!
//! host.del(&attachment).unwrap();
//! host.assert_clean();
//! # }
//! ```
//!
//! What the machine lacks is a [`Missing`]. What a plugin refuses is a [`CniError`].
//! Anything else that goes wrong is a panic.

mod breakage;
mod cni;
mod command;
pub mod daemons;
pub mod dhcp;
mod handover;
mod host;
mod leftovers;
mod links;
mod mesh;
mod namespace;
mod node;
mod outfit;
mod probe;
pub mod product;
mod root;
mod skip;
pub mod subjects;
pub mod tools;
mod trace;
mod wait;
mod workload;

pub use breakage::Breakage;
pub use cni::{Attachment, Call, CniError, CniResult, Launcher, Network, Verb};
pub use command::{assert_mentions, refusal, try_holdfast};
pub use handover::CACHE_DIR;
pub use host::*;
pub use leftovers::Leftovers;
pub use links::{DEVICE, DEVICE_MAC, SECOND_DEVICE_MAC};
pub use mesh::{MESH_PLUGIN, SIDECAR_PORT};
pub use namespace::is_real_root;
pub use node::Node;
pub use outfit::Outfit;
pub use probe::{Answer, Connection, Protocol};
pub use root::{DIST_DIR, PLUGIN_DIR};
pub use skip::Missing;
pub use trace::Trace;
pub use wait::{wait_for, wait_until};
pub use workload::{SERVED_PORT, Workload};
