//! What a host and its neighbour need for the networks whose interface has no end on the host.

use serde_json::json;

use crate::{Host, Network, Node};

/// A macvlan on the host's `eth0` stands in for a device. Real hardware would go to the real machine once
/// its namespace ended.
pub const DEVICE: &str = "lan";
pub const DEVICE_MAC: &str = "02:00:00:00:dd:01";
/// Of a further device, for a network that asks for it.
pub const SECOND_DEVICE_MAC: &str = "02:00:00:00:dd:02";

impl Network {
    /// As [`Network::stacked`], for `host-device`, `vlan`, `tap` and `dummy` too. It needs [`Host::equip`].
    pub fn standalone(kind: &str, room: u8) -> Self {
        let network = Self::stacked("net", kind, room);
        match kind {
            "host-device" => network.set(kind, "device", DEVICE),
            "vlan" => network.set(kind, "vlanId", 5),
            _ => network,
        }
    }

    /// Appends `vrf`, after a `tuning` that lets the container's server take connections in it.
    pub fn in_vrf(self) -> Self {
        let sysctls = json!({"net.ipv4.tcp_l3mdev_accept": "1", "net.ipv4.udp_l3mdev_accept": "1"});
        self.then(json!({"type": "tuning", "sysctl": sysctls}))
            .then(json!({"type": "vrf", "vrfname": "blue"}))
    }

    /// Whether it has this plugin, also inside `checkpoint`.
    pub fn has(&self, kind: &str) -> bool {
        self.0.to_string().contains(&format!(r#""type":"{kind}""#))
    }
}

impl Host {
    /// On older kernels, the packaged reference's `dummy` cannot use the name of a link on the host.
    pub fn with_room_for<T>(&self, network: &Network, attach: impl FnOnce() -> T) -> T {
        let rename = |from, to| {
            if network.has("dummy") {
                self.sh(&format!(
                    "ip link set {from} down; ip link set {from} name {to} up"
                ));
            }
        };
        rename("eth0", "uplink");
        let attached = attach();
        rename("uplink", "eth0");
        attached
    }

    /// Makes what the network builds on, unless that is there. A reboot takes it away.
    pub fn equip(&self, network: &Network) {
        let (name, mac) = match network.0.to_string().contains(SECOND_DEVICE_MAC) {
            true => ("wan", SECOND_DEVICE_MAC),
            false => (DEVICE, DEVICE_MAC),
        };
        if network.has("host-device") && self.link(name).is_none() {
            self.sh(&format!(
                "exec ip link add {name} link eth0 address {mac} type macvlan mode bridge"
            ));
        }
        if network.has("vlan") && self.outside().link("tagged").is_none() {
            self.outside().sh("ip link add tagged link eth0 up type vlan id 5; ip route add 192.0.2.96/27 dev tagged");
        }
    }

    /// Takes a container's `eth0` away. A device goes to the host under a name of the kernel's choice, as
    /// hardware does when its namespace ends.
    pub fn take_interface(&self, container: &Node) {
        match container
            .link("eth0")
            .is_some_and(|link| link["ifalias"].is_string())
        {
            true => container.sh(&format!(
                "exec ip link set eth0 name dev7 netns {}",
                self.network_path().display()
            )),
            false => container.sh("exec ip link delete eth0"),
        };
    }
}
