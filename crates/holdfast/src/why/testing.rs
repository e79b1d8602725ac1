//! A made-up host, with one container on the bridge `net`.

use cni::AttachmentId;
use kernel::{Address, Family, Link, MAIN_TABLE, NextHop};
use netfilter::{HostPort, Protocol};

use super::facts::{ContainerFacts, HostFacts};
use super::ways::Claim;
use crate::inventory::Standing;

pub const UPLINK: u32 = 2;
pub const BRIDGE: u32 = 3;
pub const SERVER: &str = "10.1.0.2:80";

pub fn hop(link: u32, route: &str) -> NextHop {
    NextHop {
        link,
        gateway: None,
        source: None,
        is_local: false,
        route: route.parse().unwrap(),
        table: MAIN_TABLE,
    }
}

pub fn host() -> HostFacts {
    let mut host = HostFacts::default();
    for (index, name, address) in [(UPLINK, "eth0", "192.0.2.1"), (BRIDGE, "net", "10.1.0.1")] {
        let name = name.into();
        let link = Link {
            index,
            name,
            mtu: 1500,
            forwards_ipv4: true,
            ..Link::default()
        };
        let network = address.parse().unwrap();
        host.links.insert(index, link);
        host.local.push(network);
        host.addresses.push(Address {
            lifetime: None,
            link: index,
            network,
            has_subnet_route: true,
        });
    }
    host.defaults.insert(Family::V4, hop(UPLINK, "0.0.0.0/0"));
    host
}

pub fn container() -> ContainerFacts {
    ContainerFacts {
        title: "net/web/eth0".into(),
        argument: "web".into(),
        how_to_replace: "have it attached anew".into(),
        is_nomads: false,
        lacks_hairpin: false,
        rejections: Default::default(),
        standing: Standing::Live,
        differences: Some(Vec::new()),
        host_link: Some(BRIDGE),
        mtu: Some(1500),
        has_firewall_plugin: true,
    }
}

pub fn claim(container: &str, address: &str) -> Claim {
    Claim {
        id: AttachmentId::new("net", container, "eth0").unwrap(),
        port: HostPort {
            protocol: Protocol::Tcp,
            port: 8080,
            address: address.parse().unwrap(),
        },
        server: SERVER.parse().unwrap(),
        is_running: true,
        has_conditions: false,
        waits_for: None,
    }
}
