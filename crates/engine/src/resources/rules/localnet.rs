//! `route_localnet`, which lets a connection to 127.0.0.1 be routed to a container, and its guard.
//!
//! The setting goes only on a link on which the container is reached directly. On a shared link, such
//! as a bridge, it outlasts the container, so the link gets an alternative name as a marker. By that,
//! any later container there knows that the setting is ours, and that the guard has to be kept.

use std::net::{IpAddr, Ipv4Addr};

use kernel::sysctl::Setting;
use kernel::{Family, Link};
use model::{Difference, Problem, Resource};
use netfilter::{Backend, Flavour, Guard, Plan, Purpose, Snat};

use super::{Batch, StaleFlows, Subject, change, is_idle};
use crate::attachment::{ends, liveness, tags};
use crate::{Host, Result};

const BACKENDS: [Backend; 3] = [
    Backend::Nftables,
    Backend::Iptables(Flavour::Nft),
    Backend::Iptables(Flavour::Legacy),
];

/// An address that only a default route leads to.
const ELSEWHERE: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));

const MARKER: &str = "holdfast_guard_";

/// No two links may have one name, so it ends in the link's index.
fn marker(link: &Link, backend: Backend) -> String {
    match backend {
        Backend::Nftables => format!("{MARKER}nftables_{}", link.index),
        Backend::Iptables(flavour) => format!("{MARKER}{flavour}_{}", link.index),
    }
}

fn is_marked(link: &Link, backend: Backend) -> bool {
    let marker = marker(link, backend);
    link.alternative_names
        .iter()
        .any(|name| name.ends_with(&marker))
}

fn setting(link: &str, on: bool) -> Setting {
    Setting::of_link(Family::V4, link, "route_localnet", on)
}

/// The guards that a shared link needs for the setting that we have left on it.
pub(super) fn guards_of(link: &Link) -> impl Iterator<Item = Guard> {
    let is_needed = |&backend: &Backend| link.route_localnet && is_marked(link, backend);
    BACKENDS.into_iter().filter(is_needed).map(|backend| Guard {
        backend,
        link: link.name.clone(),
        owner: None,
    })
}

/// A shared link keeps `route_localnet` after its last container has gone, and needs its guard as long.
pub fn guard_idle_links(host: &Host) -> Result<()> {
    // A bridge's own containers keep its guard, and nobody else comes in by it.
    let mut links = host.socket.links()?;
    links.retain(|link| !link.is_bridge());
    let want = |batch: &mut Batch| {
        let mut guards = links.iter().flat_map(guards_of);
        Ok(guards.try_for_each(|guard| batch.plan.want_guard(&guard, true))?)
    };
    if is_idle(host, want)? {
        return Ok(());
    }
    change(host, &mut StaleFlows::default(), want)
}

fn is_a_containers(link: &Link) -> bool {
    link.is_veth() && link.peer_namespace.is_some()
}

/// The link that needs the setting for an attachment's ports, and its guard.
pub(super) struct Localnet {
    link: Link,
    pub guard: Guard,
}

impl Localnet {
    /// `None` if no port needs the setting, or the container has no link on the host.
    pub fn needed_by(host: &Host, subject: &Subject) -> Result<Option<Self>> {
        let masqueraded = (subject.spec.ports.iter()).filter(|one| one.snat != Snat::Never);
        let mut targets =
            masqueraded.flat_map(|one| one.routes().map(move |(_, to)| (one, to.ip())));
        let Some((mappings, target)) = targets.find(|(_, target)| target.is_ipv4()) else {
            return Ok(None);
        };
        Ok(own_link_towards(host, subject, target)?.map(|link| {
            let guard = Guard {
                backend: mappings.backend,
                link: link.name.clone(),
                owner: is_a_containers(&link).then(|| subject.record.id.key()),
            };
            Self { link, guard }
        }))
    }

    pub fn difference(&self) -> Result<Option<Difference>> {
        // kube-proxy turns it on for all links, which serves as well.
        let is_on = self.link.route_localnet || setting("all", true).holds()?;
        let resource = Resource::Rules(Purpose::Ports);
        Ok((!is_on).then(|| Difference::new(resource, &self.link.name, Problem::LocalnetOff)))
    }

    /// Call once the guard is in place.
    pub fn turn_on(&self, host: &Host) -> Result<()> {
        mark(host, &self.link, &self.guard)?;
        if !self.link.route_localnet {
            setting(&self.link.name, true).apply()?;
        }
        Ok(())
    }
}

/// Applies a plan, so that no link of ours is left with `route_localnet` and no guard.
pub(super) fn apply_guarded(plan: Plan) -> Result<()> {
    for link in &plan.unguarded {
        setting(link, false).apply_if_possible()?;
    }
    Ok(plan.apply()?)
}

fn mark(host: &Host, link: &Link, guard: &Guard) -> Result<()> {
    if guard.owner.is_none() && !is_marked(link, guard.backend) {
        // systemd-networkd matches any of a link's names, so this one starts as the link's own does.
        let name = format!("{}_{}", link.name, marker(link, guard.backend));
        match host.socket.add_names(link, &[name]) {
            // It has been marked for another container since we looked.
            Err(error) if error.is(&[libc::EEXIST]) => {}
            added => drop(added?),
        }
    }
    Ok(())
}

/// Whether the reference plugins' containers may need the setting on a link that we have guarded.
/// Their next ADD turns it on again for an empty bridge.
pub fn serves_containers(host: &Host, link: &Link, all: &[Link]) -> Result<bool> {
    if link.is_bridge() {
        let mut ports = all.iter().filter(|port| port.master == Some(link.index));
        return Ok(ports.any(is_a_containers));
    }
    let is_marked = guards_of(link).next().is_some();
    Ok(is_marked || (link.is_veth() && host.socket.way_to(ELSEWHERE)? != Some(link.index)))
}

pub fn remove_markers(host: &Host, link: &Link) -> Result<()> {
    tags::remove_names(&host.socket, link, |name| name.contains(MARKER))
}

/// The routing table is not asked first: a VPN's route may lead to the uplink.
fn own_link_towards(host: &Host, subject: &Subject, target: IpAddr) -> Result<Option<Link>> {
    let (record, ifname) = (subject.record, &subject.record.id.ifname);
    let port = match (
        tags::link_of(host, &record.id.key(), Some(record))?,
        subject.options.namespace,
    ) {
        (Some(port), _) => Some(port),
        (None, Some(namespace)) => ends::outer_end(host, namespace, ifname)?,
        (None, None) => match liveness::namespace_of(host, record)? {
            Some(namespace) => ends::outer_end(host, &namespace, ifname)?,
            None => return link_that_shows(host, target),
        },
    };
    let Some(port) = port else {
        return direct_link_towards(host, target);
    };
    let master = port
        .master
        .map(|index| host.socket.link_at(index))
        .transpose()?;
    let Some(bridge) = master.flatten().filter(Link::is_bridge) else {
        if !subject.spec.makes_interface() {
            // Cilium, for one, routes to all of its pods through one link.
            return Ok(direct_link_towards(host, target)?.or(Some(port)));
        }
        // One of ours that has been taken off its bridge is about to be put back.
        return Ok(subject.spec.bridge().is_none().then_some(port));
    };
    if bridge.filters_vlans
        && let Some(gateway) = host.socket.link_towards(target)?
        && is_vlan_gateway(host, &gateway, &bridge)?
    {
        return Ok(Some(gateway));
    }
    Ok(Some(bridge))
}

/// The link that has `target` as a neighbour, such as the host's own macvlan beside the container's.
/// Never a tunnel, or a link with a default route in any table.
fn direct_link_towards(host: &Host, target: IpAddr) -> Result<Option<Link>> {
    let hop = host.socket.next_hop(target, None)?;
    let Some(hop) = hop.filter(|hop| hop.gateway.is_none() && !hop.is_local) else {
        return Ok(None);
    };
    let Some(link) = host
        .socket
        .link_at(hop.link)?
        .filter(|link| link.mac.is_assignable())
    else {
        return Ok(None);
    };
    let routes = host.socket.routes(&link, Family::V4)?;
    let is_an_uplink = routes.iter().any(|route| route.destination.prefix() == 0);
    Ok((!is_an_uplink).then_some(link))
}

/// Whether `link` is how the host takes part in one of the bridge's VLANs.
fn is_vlan_gateway(host: &Host, link: &Link, bridge: &Link) -> Result<bool> {
    if link.peer_namespace.is_some() {
        return Ok(false);
    }
    let other_end = host.socket.link_at(link.peer)?;
    Ok(other_end.is_some_and(|end| end.index == bridge.index || end.master == Some(bridge.index)))
}

/// For another plugin's container whose namespace is out of reach: the link that its route leads to,
/// if that is marked or has the address behind it.
fn link_that_shows(host: &Host, target: IpAddr) -> Result<Option<Link>> {
    let Some(link) = host.socket.link_towards(target)? else {
        return Ok(None);
    };
    let behind = host.socket.addresses_behind(&link)?.unwrap_or_default();
    let is_own = guards_of(&link).next().is_some() || (link.is_veth() && behind.contains(&target));
    Ok(is_own.then_some(link))
}
