//! Reads the facts from the kernel. It changes nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use engine::{Depth, Host};
use kernel::{Family, Link, Listener, Namespace, Transport, conntrack};
use ops::documentation_address;

use super::facts::{ContainerFacts, HostFacts, WayFacts};
use super::target::transport_of;
use super::ways::Way;
use crate::inventory::{Attachment, Inventory};

pub fn host(host: &Host) -> Result<HostFacts> {
    let socket = &host.socket;
    let mut facts = HostFacts {
        links: (socket.links()?.into_iter())
            .map(|link| (link.index, link))
            .collect(),
        conntrack: conntrack::occupancy()?,
        ..HostFacts::default()
    };
    for family in Family::BOTH {
        let addresses = socket.addresses(family)?;
        // The kernel may have no IPv6 to ask about.
        if addresses.is_empty() {
            continue;
        }
        facts.addresses.extend(addresses);
        facts.local.extend(socket.local_networks(family)?);
        let default = socket.next_hop(documentation_address(family), None)?;
        facts.defaults.extend(default.map(|hop| (family, hop)));
        if family == Family::V6 {
            facts.forwards_ipv6 = socket.forwards(family)?;
        }
        for table in ["filter", "nat", "mangle", "raw"] {
            if !facts.legacy.contains(&family) && kernel::legacy_table(family, table)?.is_some() {
                facts.legacy.push(family);
            }
        }
    }
    Ok(facts)
}

/// An attachment, with its namespace if that can be entered.
pub struct Container {
    pub facts: ContainerFacts,
    pub namespace: Option<Namespace>,
    pub interface: Option<Link>,
    pub addresses: Vec<IpAddr>,
}

impl Container {
    pub fn survey(host: &Host, inventory: &Inventory, attachment: &Attachment) -> Result<Self> {
        let (record, id) = (&attachment.record, attachment.id());
        let (mut namespace, mut differences) = (None, None);
        if attachment.standing.should_work() {
            differences = attachment.examine(host, Depth::Delegates)?;
            namespace = engine::namespace_of(host, record)?;
        }
        let (mut interface, mut mtu) = (None, None);
        if let Some(inside) = namespace.as_ref().map(Namespace::route_socket)
            && let Some(link) = inside.link_named(&id.ifname)?
        {
            let mut routes = Vec::new();
            for address in record.addresses() {
                routes.extend(inside.routes(&link, Family::of(address))?);
            }
            let defaults = routes
                .iter()
                .filter(|route| route.destination.prefix() == 0);
            mtu = defaults
                .filter_map(|route| route.mtu)
                .chain([link.mtu])
                .min();
            interface = Some(link);
        }
        let mut rejections = BTreeMap::new();
        for address in record.addresses() {
            if host.socket.next_hop(address, None)?.is_none() {
                rejections.extend(host.socket.rejection_of(address)?.map(|one| (address, one)));
            }
        }
        let spec = record.spec();
        let port =
            (spec.bridge().and(spec.host_end())).map(|(name, _)| host.socket.link_named(name));
        let facts = ContainerFacts {
            how_to_replace: record.how_to_replace(),
            is_nomads: record.allocation().is_some(),
            lacks_hairpin: port
                .transpose()?
                .flatten()
                .is_some_and(|link| !link.port.hairpin),
            rejections,
            title: inventory.names.full_title(id),
            argument: inventory.names.argument(id),
            standing: attachment.standing,
            differences,
            host_link: host_link(host, attachment, interface.as_ref())?.map(|link| link.index),
            mtu,
            has_firewall_plugin: record.forwarding().is_some_and(|one| one.zone.is_none()),
        };
        let addresses = record.addresses();
        Ok(Self {
            facts,
            namespace,
            interface,
            addresses,
        })
    }

    pub fn listeners(&self, transport: Transport) -> Result<Option<Vec<Listener>>> {
        let Some(namespace) = &self.namespace else {
            return Ok(None);
        };
        Ok(namespace.enter(|| Listener::all(transport))?)
    }
}

/// A foreign plugin's veth is not in the record, so it is found from the container's end.
fn host_link(host: &Host, attachment: &Attachment, inside: Option<&Link>) -> Result<Option<Link>> {
    let (socket, spec) = (&host.socket, attachment.record.spec());
    if let Some(name) = spec.way_to_host() {
        return Ok(socket.link_named(name)?);
    }
    let end = match (spec.host_end(), inside) {
        (Some((name, _)), _) => socket.link_named(name)?,
        (None, Some(inside)) if inside.is_veth() => {
            let end = socket.link_at(inside.peer)?;
            end.filter(|end| end.is_veth() && end.peer == inside.index)
        }
        _ => None,
    };
    match end.as_ref().and_then(|end| end.master) {
        Some(master) => Ok(socket.link_at(master)?.filter(Link::is_bridge)),
        None => Ok(end),
    }
}

pub fn way(host: &Host, container: &Container, way: &Way) -> Result<WayFacts> {
    let mut facts = WayFacts {
        route: host.socket.next_hop(way.claim.server.ip(), None)?,
        ..WayFacts::default()
    };
    if let Some(transport) = transport_of(way.protocol()) {
        facts.listeners = container.listeners(transport)?;
        facts.host_listeners = host_listeners(transport, way.claim.port.port)?;
    }
    Ok(facts)
}

pub fn host_listeners(
    transport: Transport,
    port: u16,
) -> Result<Vec<(Listener, Option<kernel::Process>)>> {
    let mut listeners = Listener::all(transport)?.unwrap_or_default();
    listeners.retain(|listener| listener.address.port() == port);
    // A server may have a socket for each core.
    listeners.sort_by_key(|listener| listener.address);
    listeners.dedup_by_key(|listener| listener.address);
    let with_holder = |listener: Listener| {
        let holder = listener.holder();
        (listener, holder)
    };
    Ok(listeners.into_iter().map(with_holder).collect())
}
