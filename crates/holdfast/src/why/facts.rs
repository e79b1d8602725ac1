//! What is known before any packet is sent, as plain data. `survey.rs` reads it from the kernel.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use kernel::conntrack::Occupancy;
use kernel::{Address, Family, LOOPBACK_INDEX, Link, Listener, NextHop, Process, Rejection};
use model::Difference;

use crate::inventory::Standing;

#[derive(Default)]
pub struct HostFacts {
    pub links: BTreeMap<u32, Link>,
    pub addresses: Vec<Address>,
    /// The networks all of whose addresses are the host's.
    pub local: Vec<IpNetwork>,
    /// The way to the Internet, in each family that has one.
    pub defaults: BTreeMap<Family, NextHop>,
    pub forwards_ipv6: bool,
    pub conntrack: Option<Occupancy>,
    /// The families for which iptables-legacy has a table.
    pub legacy: Vec<Family>,
}

impl HostFacts {
    pub fn name_of(&self, link: u32) -> String {
        (self.links.get(&link)).map_or_else(|| format!("link {link}"), |link| link.name.clone())
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.local.iter().any(|network| network.contains(address))
    }

    /// The addresses at which other machines may know the host, the likeliest first.
    pub fn public_addresses(&self, family: Family) -> impl Iterator<Item = IpAddr> {
        let usual = self.defaults.get(&family).and_then(|hop| hop.source);
        let others = self.addresses.iter().map(|one| one.network.ip());
        usual.into_iter().chain(others).filter(move |&address| {
            let is_link_local = matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
            family.has(address) && !address.is_loopback() && !is_link_local
        })
    }

    /// The link by which clients of this address most likely come. None do for localhost.
    pub fn uplink_for(&self, address: IpAddr) -> Option<u32> {
        if address.is_loopback() {
            return None;
        }
        // An address on such a link is reached through another.
        let is_a_stand_in = |link: u32| {
            link == LOOPBACK_INDEX || self.links.get(&link).is_some_and(|one| one.kind == "dummy")
        };
        let mut addresses = self.addresses.iter();
        let own = addresses.find(|one| one.network.ip() == address && !is_a_stand_in(one.link));
        (own.map(|one| one.link)).or(self.defaults.get(&Family::of(address)).map(|hop| hop.link))
    }
}

pub struct ContainerFacts {
    pub title: String,
    /// Its name in a command.
    pub argument: String,
    /// How to have it get a new ADD, as advice.
    pub how_to_replace: String,
    pub is_nomads: bool,
    /// Whether its port on a bridge sends no frame back to it.
    pub lacks_hairpin: bool,
    /// What rejects packets for its addresses on the host.
    pub rejections: BTreeMap<IpAddr, Rejection>,
    pub standing: Standing,
    /// `None` if a call was at work on it, or it is not running.
    pub differences: Option<Vec<Difference>>,
    /// The link on which the host reaches it. A macvlan, for one, has none.
    pub host_link: Option<u32>,
    /// That of its interface, or of its default route if that is lower.
    pub mtu: Option<u32>,
    /// Whether the `firewall` plugin has rules for it in iptables.
    pub has_firewall_plugin: bool,
}

/// What bears on one way to a container.
#[derive(Default)]
pub struct WayFacts {
    /// The host's route to the container's address.
    pub route: Option<NextHop>,
    /// The container's sockets of this protocol. `None` if they cannot be listed.
    pub listeners: Option<Vec<Listener>>,
    /// The host's own sockets on the published port.
    pub host_listeners: Vec<(Listener, Option<Process>)>,
}
