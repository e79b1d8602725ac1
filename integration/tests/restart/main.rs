//! Containers keep their network through lost DELs, firewall reloads and reboots.

mod bridge;
mod check;
mod checkpoint;
mod converge;
mod damage;
mod gc;
mod host_ports;
mod reclaim;
mod repair;

use std::net::IpAddr;

use holdfast_integration::{Attachment, Network, Workload};

fn ipv4() -> Network {
    Network::bridged("net", &["10.1.0.0/24"])
}

fn dual_stack() -> Network {
    Network::bridged("net", &["10.1.0.0/24", "fd00:1::/64"])
}

/// Has 10.1.0.2 and no other address to give.
fn one_address() -> Network {
    Network::bridged("net", &["10.1.0.0/30"])
}

/// Has 10.1.0.2 to 10.1.0.6 to give.
fn five_addresses() -> Network {
    Network::bridged("net", &["10.1.0.0/29"])
}

/// What must stay the same when a container comes back.
#[derive(Debug, PartialEq)]
struct Identity {
    addresses: Vec<IpAddr>,
    mac: String,
    host_veth: String,
}

impl Identity {
    /// As ADD reported it.
    fn promised(attachment: &Attachment) -> Self {
        let result = attachment.added();
        Self {
            addresses: result.addresses(),
            mac: result.mac().to_owned(),
            host_veth: result.host_veth().to_owned(),
        }
    }

    /// As the kernel has it.
    fn actual(host: &holdfast_integration::Host, workload: &Workload) -> Self {
        let eth0 = workload.container.link("eth0").expect("an eth0");
        let links = host.ip("link show");
        let peer = links
            .iter()
            .find(|link| link["ifindex"] == eth0["link_index"]);
        Self {
            addresses: workload.container.addresses("eth0"),
            mac: eth0["address"].as_str().unwrap().to_owned(),
            host_veth: peer.expect("a peer")["ifname"].as_str().unwrap().to_owned(),
        }
    }
}
