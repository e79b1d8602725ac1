//! A neighbour of this host that lasts no longer than this process.
//!
//! Only a descriptor holds its namespace. When that ends, the kernel removes the veth pair, and
//! with it the host's route, the sysctls and the neighbour entries of its end.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use kernel::sysctl::Setting;

use crate::probe::random;
use kernel::{
    During, Family, Link, LinkChange, Mac, Namespace, Precedence, Result, Route, RouteSocket,
    VethEnd, conntrack,
};

const FAR_END: &str = "eth0";
/// A route that is this wide is a default route, or one of the halves by which a VPN overrides it.
const WIDEST_PREFIX: u8 = 7;

pub struct Throwaway<'a> {
    host: &'a RouteSocket,
    pub namespace: Namespace,
    /// The host's end, which has no address.
    pub link: Link,
    pub address: IpAddr,
}

/// An address that is reserved for documentation, so that no machine on the Internet has it.
pub fn documentation_address(family: Family) -> IpAddr {
    let [network, host, rest @ ..] = random().to_be_bytes();
    let host = host.clamp(1, 254);
    match (family, network % 2) {
        (Family::V4, 0) => Ipv4Addr::new(203, 0, 113, host).into(),
        (Family::V4, _) => Ipv4Addr::new(198, 51, 100, host).into(),
        (Family::V6, _) => {
            let [a, b, c, d, e, f] = rest;
            Ipv6Addr::from([0x20, 1, 0x0d, 0xb8, a, b, c, d, e, f, 0, 0, 0, 0, 0, host]).into()
        }
    }
}

/// Labs do use such addresses. This one is on no network that the host knows, and in no flow.
fn unused_address(host: &RouteSocket, family: Family) -> Result<IpAddr> {
    let candidates = Vec::from_iter((0..32).map(|_| documentation_address(family)));
    let in_flows = conntrack::addresses_among(family, &HashSet::from_iter(candidates.clone()))?;
    for address in candidates {
        let hop = host.next_hop(address, None)?;
        let is_known = hop.is_some_and(|hop| hop.is_local || hop.route.prefix() > WIDEST_PREFIX);
        if !is_known && !in_flows.contains(&address) {
            return Ok(address);
        }
    }
    Err(io::Error::other(
        "the host uses the ranges for documentation",
    ))
    .during(|| "find an address for a throwaway neighbour".into())
}

/// Without ARP, a link sends every frame to its own MAC. Both ends have the same one.
fn without_arp(socket: &RouteSocket, name: &str) -> Result<Link> {
    let change = || {
        let link = socket.link_named(name)?.ok_or(nix::Error::ENODEV)?;
        socket.change(&link, LinkChange::NoArp)?;
        Ok::<_, kernel::Error>(link)
    };
    change().during(|| format!("turn off ARP on the link {name:?}"))
}

impl<'a> Throwaway<'a> {
    /// `host` is in the namespace that this thread is in.
    pub fn create(host: &'a RouteSocket, family: Family) -> Result<Self> {
        let address = unused_address(host, family)?;
        let namespace = Namespace::create()?;
        let (name, mac) = (format!("hfwhy{:08x}", random() as u32), Mac::random());
        let end = |name| VethEnd { name, mac };
        host.create_veth(None, end(&name), end(FAR_END), Some(&namespace), None)?;
        let neighbour = Self {
            link: without_arp(host, &name)?,
            host,
            namespace,
            address,
        };
        neighbour.connect(family)?;
        Ok(neighbour)
    }

    fn connect(&self, family: Family) -> Result<()> {
        let (host, inside) = (self.host, self.namespace.route_socket());
        let setting = |link| match family {
            Family::V4 => Setting::of_link(family, link, "forwarding", true),
            Family::V6 => Setting::of_link(family, link, "disable_ipv6", false),
        };
        // New links take the host's defaults, which say nothing about its uplink.
        setting(&self.link.name).apply_if_possible()?;
        self.namespace.configure(&[setting(FAR_END)])?;
        let far_end = without_arp(inside, FAR_END)?;
        inside.change(&far_end, LinkChange::Up)?;
        inside.add_address(&far_end, self.address.into(), false)?;
        inside.add_route(
            &far_end,
            &Route::to(family.everything(), None),
            Precedence::Last,
        )?;
        host.add_route(
            &self.link,
            &Route::to(self.address.into(), None),
            Precedence::Last,
        )?;
        let is_ready = deadline::poll(deadline::for_locks(), || {
            let is_running = host.refresh(&self.link)?.running && inside.refresh(&far_end)?.running;
            Ok::<_, kernel::Error>(is_running && inside.receives(self.address)?)
        })?;
        let failure = if !is_ready {
            io::ErrorKind::TimedOut.into()
        } else if host.way_to(self.address)? != Some(self.link.index) {
            io::Error::other("a routing rule takes its packets elsewhere")
        } else {
            return Ok(());
        };
        Err(failure).during(|| "connect a throwaway neighbour".into())
    }
}

impl Drop for Throwaway<'_> {
    fn drop(&mut self) {
        // Should this fail, the link goes with the namespace, a moment later.
        let _ = self.host.delete_link(&self.link);
    }
}
