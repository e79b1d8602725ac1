//! A throwaway host, which shares nothing with the real machine's network.
//!
//! ```text
//! outside eth0 ──── eth0 host ── whatever the plugins make ── containers
//!    192.0.2.2      192.0.2.1
//!  2001:db8::2      2001:db8::1
//! ```
//!
//! Only file descriptors keep its namespaces, so it vanishes however the test ends.

mod boot;
mod container;
mod firewall;
mod neighbour;
mod nftables;
mod operator;
mod options;
mod programs;
mod tables;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Deref;
use std::sync::Once;

use tempfile::TempDir;

use crate::skip::notice;
use crate::{Missing, Node};

pub use container::Container;
pub use neighbour::Neighbour;
pub use nftables::{NftChain, NftRule};
pub use options::{Backend, Debian, Flavour, HostOptions, Plugins, VarLib};

pub const HOST_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub const HOST_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));
pub const OUTSIDE_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
pub const OUTSIDE_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2));
pub const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Room for a test's own files. It survives a reboot, and is no part of `/var/lib`.
pub const SCRATCH: &str = "/run/host";
/// The host's plugins.
pub const CNI_PATH: &str = "/run/host/cni";
/// An IPAM plugin that ours cannot run in process. It takes the keys of `static`.
pub const FOREIGN_IPAM: &str = "fixed";
/// The head of the host's `PATH`.
pub const BIN_DIR: &str = "/run/host/bin";
/// Where `HOLDFAST_CONFIG` leads. There is no such file until a test writes it.
pub const SETTINGS_FILE: &str = "/run/host/config.toml";
/// Where the journal is, unless `HOLDFAST_STATE_DIR` moves it.
pub const STATE_DIR: &str = "/var/lib/cni/holdfast";

/// A host with its own network, `/run`, `/var/lib` and boot ID. It is also a [`Node`].
pub struct Host {
    node: Node,
    /// Its mounts are what survives a reboot: each boot starts from a copy.
    outside: Node,
    options: HostOptions,
    pub(crate) outside_serves: Once,
    _disk: Option<TempDir>,
}

impl Host {
    /// A host with our plugins, iptables-nft and `/var/lib` in memory.
    pub fn new() -> Result<Self, Missing> {
        Self::options().start()
    }

    /// One whose plugins are set to keep their rules in their own nftables tables.
    pub fn on_nftables() -> Result<Self, Missing> {
        Self::options().backend(Backend::Nftables).start()
    }

    pub fn options() -> HostOptions {
        HostOptions::default()
    }

    /// The host's first neighbour. Each is the other's default route.
    pub fn outside(&self) -> &Node {
        &self.outside
    }

    /// Whether this kernel has links of this kind. If not, tells a person that less was tested.
    pub fn has_links(&self, kind: &str) -> bool {
        let options = match kind {
            "vlan" => "id 1",
            "vrf" => "table 1",
            _ => "",
        };
        let probe =
            format!("ip link add probe link eth0 type {kind} {options}; ip link delete probe");
        let has_them = self.try_sh(&probe).status.success();
        if !has_them {
            notice(&format!("this kernel has no {kind} links"));
        }
        has_them
    }

    pub fn flavour(&self) -> Flavour {
        self.options.flavour
    }
}

impl Deref for Host {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}
