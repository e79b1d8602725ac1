//! A running container, and what it means for its network to work.

use std::net::{IpAddr, SocketAddr};

use crate::{
    Attachment, CniResult, Container, HOST_V4, HOST_V6, Host, LOCALHOST, Node, OUTSIDE_V4,
    OUTSIDE_V6, wait_until,
};

/// Where every workload serves.
pub const SERVED_PORT: u16 = 80;
/// Where the outside serves, clear of the ports that tests choose.
const OUTSIDE_PORT: u16 = 7;

/// A container that serves on [`SERVED_PORT`] under its ID, and its attachment.
pub struct Workload {
    pub container: Container,
    pub attachment: Attachment,
}

impl Workload {
    pub fn result(&self) -> &CniResult {
        self.attachment.added()
    }

    /// Ends the container with no DEL, and returns what the runtime would remember.
    pub fn kill(self) -> Attachment {
        self.container.destroy();
        self.attachment
    }

    /// The host ports that lead to the server from every address.
    fn published_ports(&self) -> Vec<u16> {
        let mappings = self.attachment.capabilities.get("portMappings");
        let mappings = mappings.and_then(|list| list.as_array());
        let host_port = |mapping: &serde_json::Value| {
            let field = |go: &str, json: &str| mapping.get(go).or(mapping.get(json));
            let is_wildcard = field("HostIP", "hostIP").is_none_or(|ip| ip == "");
            let is_served = *field("ContainerPort", "containerPort")? == SERVED_PORT;
            let port = field("HostPort", "hostPort")?.as_u64()?.try_into().ok();
            port.filter(|_| is_wildcard && is_served)
        };
        let mut ports: Vec<u16> = mappings
            .into_iter()
            .flatten()
            .filter_map(host_port)
            .collect();
        ports.dedup();
        ports
    }
}

impl Host {
    /// Makes the attachment's container, starts its server, and runs an ADD that must succeed.
    #[track_caller]
    pub fn launch(&self, attachment: Attachment) -> Workload {
        let container = self.container(&attachment.id);
        container.serve(SERVED_PORT);
        let attachment = self.attach(attachment.in_netns(&container.path()));
        Workload {
            container,
            attachment,
        }
    }

    /// Where the outside answers in the family of `like`.
    pub fn outside_server(&self, like: IpAddr) -> SocketAddr {
        self.outside_serves
            .call_once(|| self.outside().serve(OUTSIDE_PORT));
        let address = if like.is_ipv4() {
            OUTSIDE_V4
        } else {
            OUTSIDE_V6
        };
        (address, OUTSIDE_PORT).into()
    }

    /// Asserts, for each of the workload's addresses and over TCP and UDP, that the host
    /// reaches it, that it reaches the outside as the host, and that its ports answer from the
    /// outside (which keeps its address), the host and localhost.
    #[track_caller]
    pub fn assert_works(&self, workload: &Workload) {
        let (container, name) = (&workload.container, workload.container.name());
        let addresses = workload.result().addresses();
        assert!(!addresses.is_empty(), "{name} has no address");
        for address in addresses {
            let host = if address.is_ipv4() { HOST_V4 } else { HOST_V6 };
            let outside = self.outside_server(address);
            for port in workload.published_ports() {
                let seen = self.outside().assert_reaches((host, port), name);
                assert_eq!(seen, outside.ip(), "the client that {name} saw");
                self.assert_reaches((host, port), name);
                if address.is_ipv4() {
                    self.assert_reaches((LOCALHOST, port), name);
                }
            }
            self.assert_reaches((address, SERVED_PORT), name);
            let seen = container.assert_reaches(outside, "outside");
            assert_eq!(seen, host, "{name} is not masqueraded");
        }
    }
}

impl Host {
    /// Does as KubeVirt does: renames `eth0`, bridges it to a guest that gets its MAC and its addresses, and
    /// leaves a dummy in its place. The guest serves under its own name.
    pub fn guest_in(&self, workload: &Workload) -> Container {
        let guest = self.container(&format!("{}-guest", workload.container.name()));
        guest.serve(SERVED_PORT);
        workload.container.hand_link_to(&guest, workload.result());
        guest
    }
}

impl Node {
    /// See [`Host::guest_in`].
    pub fn hand_link_to(&self, guest: &Container, result: &CniResult) {
        self.sh(&format!(
            "ip address flush dev eth0; ip link set eth0 down
             ip link set eth0 name eth0-nic address 02:00:00:00:99:01 up
             ip link add k6t-eth0 up type bridge; ip link set eth0-nic master k6t-eth0
             # Or the guest's own broadcasts, coming back by hairpin, would move its MAC to this port.
             bridge link set dev eth0-nic learning off
             ip link add eth0 type veth peer name dummy
             ip link add tap0 up master k6t-eth0 type veth peer name eth0 address {} netns {}",
            result.mac(),
            guest.path(),
        ));
        let mut script = "ip link set lo up; ip link set eth0 up".to_owned();
        for ip in result.0["ips"].as_array().into_iter().flatten() {
            let (address, gateway) = (&ip["address"], &ip["gateway"]);
            let nodad = if address.to_string().contains(':') {
                "nodad"
            } else {
                ""
            };
            script += &format!("; ip address add {address} dev eth0 {nodad}");
            script += &format!("; ip route add default via {gateway} dev eth0 onlink");
        }
        guest.sh(&script);
        wait_until("the guest's bridge", || {
            self.sh("exec bridge link show")
                .matches("forwarding")
                .count()
                == 2
        });
    }
}
