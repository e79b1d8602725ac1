//! `route_localnet`, which lets a connection to 127.0.0.1 be routed to a container, and its guard.
//!
//! The setting goes only on the container's own bridge or veth. On a bridge it outlasts the
//! container, so the bridge gets an alternative name as a marker. By that, any later container there
//! knows that the setting is ours, and that the guard has to be kept.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};

use cni::Key;
use kernel::sysctl::Setting;
use kernel::{Family, Link};
use netfilter::{Backend, Flavour, Guard, PortMappings, Snat, WideGuard};

use crate::attachment::Attachment;
use crate::pass::{Aim, Pass};
use crate::{Host, Result, witness};

const BACKENDS: [Backend; 3] = [
    Backend::Nftables,
    Backend::Iptables(Flavour::Nft),
    Backend::Iptables(Flavour::Legacy),
];

/// An address that only a default route leads to.
const ELSEWHERE: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));

/// No two links may have one name, so it ends in the link's index.
fn marker(link: &Link, backend: Backend) -> String {
    match backend {
        Backend::Nftables => format!("holdfast_guard_nftables_{}", link.index),
        Backend::Iptables(flavour) => format!("holdfast_guard_{flavour}_{}", link.index),
    }
}

pub(crate) fn setting(link: &str, on: bool) -> Setting {
    Setting::of_link(Family::V4, link, "route_localnet", on)
}

/// The guards that a bridge needs for the setting that we have left on it.
pub(crate) fn guards_of(bridge: &Link) -> impl Iterator<Item = Guard> {
    let is_marked =
        |&backend: &Backend| bridge.alternative_names.contains(&marker(bridge, backend));
    let backends = BACKENDS.into_iter().filter(|_| bridge.route_localnet);
    backends.filter(is_marked).map(|backend| Guard {
        backend,
        link: bridge.name.clone(),
        owner: None,
    })
}

fn is_a_containers(link: &Link) -> bool {
    link.is_veth() && link.peer_namespace.is_some()
}

/// The link that needs the setting for an attachment's ports, and its guard.
pub(crate) struct Localnet {
    link: Link,
    pub guard: Guard,
}

impl Localnet {
    fn new(link: Link, backend: Backend, key: &Key) -> Self {
        let guard = Guard {
            backend,
            link: link.name.clone(),
            owner: is_a_containers(&link).then(|| key.clone()),
        };
        Self { link, guard }
    }

    /// Call once the guard has been seen to.
    pub fn reconcile(&self, host: &Host, pass: &mut Pass) -> Result<()> {
        if pass.mends() {
            host.mark(&self.link, &self.guard)?;
        }
        // kube-proxy turns it on for all links. That serves as well, but ADD does not count on it.
        let is_on =
            self.link.route_localnet || (pass.aim != Aim::Add && setting("all", true).holds()?);
        pass.require(setting(&self.link.name, true), is_on)
    }
}

impl Host {
    fn mark(&self, link: &Link, guard: &Guard) -> Result<()> {
        let name = marker(link, guard.backend);
        if guard.owner.is_none() && !link.alternative_names.contains(&name) {
            match self.stack.add_names(link, &[name]) {
                // Another container's ADD was quicker.
                Err(error) if error.is(&[libc::EEXIST]) => {}
                added => drop(added?),
            }
        }
        Ok(())
    }

    /// Marks the links on which the first release set `route_localnet`, and returns their guards.
    pub(crate) fn guards_in_place_of(&self, wide: &WideGuard) -> Result<Vec<Guard>> {
        let links = self.stack.links()?;
        let tagged = links.iter().filter(|link| witness::key_on(link).is_some());
        let bridges: HashSet<_> = tagged.filter_map(|link| link.master).collect();
        let mut ways = Vec::new();
        for (address, owner) in &wide.addresses {
            ways.extend(self.stack.way_to(*address)?.map(|index| (index, owner)));
        }
        // That release could set it on the uplink by mistake, which must not now come to light.
        let uplink = self.stack.way_to(ELSEWHERE)?;
        let mut guards = Vec::new();
        for link in links.iter().filter(|link| link.route_localnet) {
            let mut owners = ways.iter().filter(|(index, _)| *index == link.index);
            let is_uplink = Some(link.index) == uplink && !bridges.contains(&link.index);
            let owner = if is_uplink {
                None
            } else if is_a_containers(link) {
                let Some(owner) = witness::key_on(link).or(owners.find_map(|way| way.1.clone()))
                else {
                    continue;
                };
                Some(owner)
            } else if bridges.contains(&link.index)
                || ((link.is_bridge() || link.is_veth()) && owners.next().is_some())
            {
                None
            } else {
                continue;
            };
            let guard = Guard {
                backend: wide.backend,
                link: link.name.clone(),
                owner,
            };
            if !is_uplink {
                self.mark(link, &guard)?;
            }
            guards.push(guard);
        }
        Ok(guards)
    }

    /// Whether `link` is how the host takes part in one of the bridge's VLANs.
    fn is_vlan_gateway(&self, link: &Link, bridge: &Link) -> Result<bool> {
        if link.peer_namespace.is_some() {
            return Ok(false);
        }
        let other_end = self.stack.link_at(link.peer)?;
        Ok(other_end
            .is_some_and(|end| end.index == bridge.index || end.master == Some(bridge.index)))
    }
}

impl Attachment<'_> {
    /// `None` if no port needs the setting, or the container has no link on the host.
    pub fn localnet(&self, publication: &PortMappings, pass: &Pass) -> Result<Option<Localnet>> {
        let mut targets = publication.routes().map(|(_, to)| to.ip());
        let Some(target) = targets.find(IpAddr::is_ipv4) else {
            return Ok(None);
        };
        if publication.snat == Snat::Never {
            return Ok(None);
        }
        let link = self.own_link_towards(target, pass)?;
        Ok(link.map(|link| Localnet::new(link, publication.backend, &self.key)))
    }

    /// The routing table is not asked first: a VPN's route may lead to the uplink.
    fn own_link_towards(&self, target: IpAddr, pass: &Pass) -> Result<Option<Link>> {
        let (host, ifname) = (self.host, &self.record.id.ifname);
        let port = match (self.link()?, pass.namespace) {
            (Some(port), _) => Some(port),
            (None, Some(namespace)) => host.peer_of(namespace, ifname)?,
            (None, None) => match host.namespace_of(&self.record)? {
                Some(namespace) => host.peer_of(&namespace, ifname)?,
                None => return self.link_that_shows(target),
            },
        };
        let Some(port) = port else { return Ok(None) };
        let master = port
            .master
            .map(|index| host.stack.link_at(index))
            .transpose()?;
        let Some(bridge) = master.flatten().filter(Link::is_bridge) else {
            // One of ours that has been taken off its bridge is about to be put back.
            return Ok(self.record.interface.is_none().then_some(port));
        };
        if bridge.filters_vlans
            && let Some(gateway) = host.stack.link_towards(target)?
            && host.is_vlan_gateway(&gateway, &bridge)?
        {
            return Ok(Some(gateway));
        }
        Ok(Some(bridge))
    }

    /// For another plugin's container whose namespace is out of reach: the link that its route
    /// leads to, if that is marked or has the address behind it.
    fn link_that_shows(&self, target: IpAddr) -> Result<Option<Link>> {
        let Some(link) = self.host.stack.link_towards(target)? else {
            return Ok(None);
        };
        let behind = self.host.stack.addresses_behind(&link)?.unwrap_or_default();
        let is_own =
            guards_of(&link).next().is_some() || (link.is_veth() && behind.contains(&target));
        Ok(is_own.then_some(link))
    }
}
