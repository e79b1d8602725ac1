//! Containers, as far as a network plugin can tell: named network namespaces.

use std::fs::{self, File};
use std::ops::Deref;

use nix::mount::{MntFlags, umount2};
use nix::net::if_::if_nameindex;

use super::Host;
use super::boot::reset_inherited_sysctls;
use crate::namespace::bind;
use crate::{Node, wait_until};

const WITNESS: &str = "witness";

/// A namespace mounted at `/run/netns/<name>`. It is also a [`Node`].
///
/// Dropping it stops its servers and leaves the namespace mounted.
pub struct Container {
    node: Node,
    host: Node,
}

impl Host {
    /// Makes an empty namespace, with `lo` down.
    pub fn container(&self, name: &str) -> Container {
        Container::create(self, name)
    }
}

impl Container {
    fn create(host: &Node, name: &str) -> Self {
        let namespaces = host.namespaces.with_new_network();
        let namespaces = namespaces.expect("a new network namespace");
        let container = Self {
            node: Node::new(name, namespaces, host.environment.clone()),
            host: Node::new("host", host.namespaces.clone(), host.environment.clone()),
        };
        let path = container.path();
        let mounted = container.enter(|| {
            fs::create_dir_all("/run/netns")?;
            File::create_new(&path)?;
            bind("/proc/thread-self/ns/net", &path)
        });
        mounted.unwrap_or_else(|error| panic!("mounting {path}: {error}"));
        reset_inherited_sysctls(&container);
        container
    }

    /// What a runtime would give as `CNI_NETNS`.
    pub fn path(&self) -> String {
        format!("/var/run/netns/{}", self.name())
    }

    /// Ends the namespace with no DEL, and waits until the kernel has removed its links.
    pub fn destroy(self) {
        let links = self.ip("link show");
        let of_kind =
            |kind| (links.iter()).filter(move |link| link["linkinfo"]["info_kind"] == kind);
        let peers = of_kind("veth").filter_map(|veth| veth["link_index"].as_u64());
        let peers: Vec<u64> = peers.collect();
        let is_stacked = ["macvlan", "ipvlan", "vlan", "tun", "dummy"]
            .into_iter()
            .flat_map(of_kind)
            .next()
            .is_some();
        let is_tagged = links
            .iter()
            .any(|link| link["ifname"] == "lo" && link["altnames"].is_array());
        let witness = (is_stacked || is_tagged).then(|| self.witness());
        let host = self.unmount();
        if let Some(witness) = witness {
            wait_until("the namespace to end", || witness.link(WITNESS).is_none());
        }
        wait_until("a dead namespace's veths to go", || {
            host.enter(|| {
                let links = if_nameindex().expect("listing links");
                !links
                    .iter()
                    .any(|link| peers.contains(&link.index().into()))
            })
        });
    }

    /// Ends the namespace as a runtime does: its links linger for a moment.
    pub fn destroy_without_waiting(self) {
        self.unmount();
    }

    /// Destroys the namespace, and makes an empty one at the same path.
    pub fn replace(self) -> Self {
        let name = self.name().to_owned();
        let host = &self.host;
        let host = Node::new("host", host.namespaces.clone(), host.environment.clone());
        self.destroy();
        Self::create(&host, &name)
    }

    /// Nothing on the host shows when a stacked link has gone. This node's veth goes with it.
    fn witness(&self) -> Node {
        let namespaces = self.host.namespaces.with_new_network();
        let namespaces = namespaces.expect("a new network namespace");
        let witness = Node::new(WITNESS, namespaces, self.host.environment.clone());
        witness.sh(&format!(
            "exec ip link add {WITNESS} type veth peer name {WITNESS} netns {}",
            self.path()
        ));
        witness
    }

    fn unmount(self) -> Node {
        let path = self.path();
        let unmounted = self.host.enter(|| {
            umount2(path.as_str(), MntFlags::MNT_DETACH)?;
            fs::remove_file(&path)
        });
        unmounted.unwrap_or_else(|error| panic!("unmounting {path}: {error}"));
        self.host
    }
}

impl Deref for Container {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}
