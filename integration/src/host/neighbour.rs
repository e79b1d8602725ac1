//! More machines beside a host, each on a link of its own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Deref;

use serde_json::json;

use super::boot::ip_batch;
use super::{Container, Host};
use crate::{Network, Node};

/// A machine whose default route is the host, such as a VPN's peer. It is also a [`Node`].
pub struct Neighbour {
    namespace: Container,
    pub ipv4: IpAddr,
    pub ipv6: IpAddr,
    /// The host's IPv4 address on their link.
    pub gateway: IpAddr,
}

impl Host {
    /// Connects a machine by a link that is also called `name`. Each needs its own `number`,
    /// which puts it in 198.18.`number`.0/24.
    pub fn neighbour(&self, name: &str, number: u8) -> Neighbour {
        let namespace = self.container(name);
        let [near, far] = [1, 2].map(|end| End::new(number, end));
        self.sh(&format!(
            "exec ip link add {name} address {} type veth peer name eth0 address {} netns {name}",
            near.mac, far.mac
        ));
        ip_batch(self, &near.configuration(name, &far));
        ip_batch(&namespace, &far.configuration("eth0", &near));
        let (ipv4, ipv6) = (near.ipv4, near.ipv6);
        ip_batch(
            &namespace,
            &format!("route add default via {ipv4}\nroute add default via {ipv6}"),
        );
        // Asking makes the kernel act on the new carrier at once.
        self.sh(&format!("exec ip link show {name}"));
        Neighbour {
            namespace,
            ipv4: far.ipv4,
            ipv6: far.ipv6,
            gateway: near.ipv4,
        }
    }

    /// Shuts the network's ports to `client`, in the syntax of this host's back end.
    pub fn excluding(&self, client: &Neighbour, network: Network) -> Network {
        let (ipv4, ipv6) = (client.ipv4, client.ipv6);
        let [v4, v6] = if self.uses_iptables() {
            [json!(["!", "-s", ipv4]), json!(["!", "-s", ipv6])]
        } else {
            [
                json!(["ip", "saddr", "!=", ipv4]),
                json!(["ip6", "saddr", "!=", ipv6]),
            ]
        };
        network
            .set("portmap", "conditionsV4", v4)
            .set("portmap", "conditionsV6", v6)
    }
}

impl Node {
    /// Sends what is meant for 127.0.0.1 to `gateway` instead.
    pub fn route_localhost_via(&self, gateway: IpAddr) {
        self.set_sysctl("ipv4/conf/all/route_localnet", "1");
        // The answers come from an address that is still on `lo`.
        self.set_sysctl("ipv4/conf/all/accept_local", "1");
        self.sh(&format!(
            "exec ip route replace unicast 127.0.0.1 via {gateway} table local"
        ));
    }
}

impl Deref for Neighbour {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.namespace
    }
}

struct End {
    mac: String,
    ipv4: IpAddr,
    ipv6: IpAddr,
}

impl End {
    fn new(link: u8, end: u8) -> Self {
        Self {
            mac: format!("02:00:00:01:{link:02x}:{end:02x}"),
            ipv4: Ipv4Addr::new(198, 18, link, end).into(),
            ipv6: Ipv6Addr::new(0x2001, 0xdb8, 0x18, link.into(), 0, 0, 0, end.into()).into(),
        }
    }

    /// Nothing is left to be discovered, so that the first packet of a test is never late.
    fn configuration(&self, link: &str, peer: &Self) -> String {
        format!(
            "link set {link} up
             link show {link}
             address add {}/24 dev {link}
             address add {}/64 dev {link} nodad
             neighbour add {} lladdr {mac} dev {link}
             neighbour add {} lladdr {mac} dev {link}",
            self.ipv4,
            self.ipv6,
            peer.ipv4,
            peer.ipv6,
            mac = peer.mac,
        )
    }
}
