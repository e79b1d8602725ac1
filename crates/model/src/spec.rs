//! The sum of an attachment's edits.

use std::collections::BTreeSet;
use std::net::IpAddr;

use cni::{CniResult, Invocation, LinkName};
use ipnetwork::IpNetwork;
use kernel::{Family, Mac};
use netfilter::{Backend, Forwarding, PortMappings};

use crate::{Edit, FinalResult, Leases, LinkId, LinkKind, LinkSpec, Part, Resource, Scope};

/// All that an attachment should have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    pub leases: Option<Leases>,
    pub external_ipam: Option<Invocation>,
    pub granted: Option<CniResult>,
    /// In the order in which they were first named.
    links: Vec<(LinkId, LinkSpec)>,
    pub ip_forwarding: BTreeSet<Family>,
    pub masquerade: Option<Backend>,
    pub filters_source_mac: bool,
    pub forwarding: Option<Forwarding>,
    pub ports: Option<PortMappings>,
    pub final_result: Option<FinalResult>,
}

impl Spec {
    pub fn of<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> Self {
        let mut spec = Self::default();
        for edit in edits {
            spec.apply(edit.clone());
        }
        spec
    }

    pub fn apply(&mut self, edit: Edit) {
        match edit {
            Edit::Lease(leases) => self.leases = Some(leases),
            Edit::ExternalIpam(plugin) => self.external_ipam = Some(plugin),
            Edit::Granted(granted) => self.granted = Some(granted),
            Edit::Make(id, kind) => {
                let peer = match &kind {
                    LinkKind::Veth { peer, .. } => Some(peer.clone()),
                    LinkKind::Bridge { .. } => None,
                };
                self.edit_link(id, |link| link.kind = Some(kind));
                if let Some(peer) = peer {
                    self.edit_link(peer, |_| ());
                }
            }
            Edit::Set(id, attribute) => self.edit_link(id, |link| link.set(attribute)),
            Edit::Address(id, address) => self.edit_link(id, |link| link.addresses.push(address)),
            Edit::Route(id, route) => self.edit_link(id, |link| link.routes.push(route)),
            Edit::IpForwarding(family) => drop(self.ip_forwarding.insert(family)),
            Edit::Masquerade(backend) => self.masquerade = Some(backend),
            Edit::FilterSourceMac => self.filters_source_mac = true,
            Edit::Forward(forwarding) => self.forwarding = Some(forwarding),
            Edit::Publish(ports) => self.ports = Some(ports),
            Edit::Finish(result) => self.final_result = Some(result),
        }
    }

    fn edit_link(&mut self, id: LinkId, edit: impl FnOnce(&mut LinkSpec)) {
        match self.links.iter_mut().find(|(known, _)| *known == id) {
            Some((_, link)) => edit(link),
            None => {
                let mut link = LinkSpec::default();
                edit(&mut link);
                self.links.push((id, link));
            }
        }
    }

    pub fn link(&self, id: &LinkId) -> Option<&LinkSpec> {
        let found = self.links.iter().find(|(known, _)| known == id);
        found.map(|(_, link)| link)
    }

    /// The link that making `id` makes too.
    pub fn peer_of(&self, id: &LinkId) -> Option<&LinkId> {
        match &self.link(id)?.kind {
            Some(LinkKind::Veth { peer, .. }) => Some(peer),
            _ => None,
        }
    }

    /// The name and the MAC of the host's end, if the veth is ours to make.
    pub fn host_end(&self) -> Option<(&str, Mac)> {
        match &self.link(&LinkId::HostEnd)?.kind {
            Some(LinkKind::Veth { name, mac, .. }) => Some((name, (*mac)?)),
            _ => None,
        }
    }

    /// Whether the container's interface is ours to make, and not a foreign plugin's.
    pub fn makes_interface(&self) -> bool {
        self.host_end().is_some()
    }

    pub fn container_mac(&self) -> Option<Mac> {
        self.link(&LinkId::Container)?.mac.map(|(mac, _)| mac)
    }

    pub fn container_networks(&self) -> Vec<IpNetwork> {
        let link = self.link(&LinkId::Container);
        link.into_iter().flat_map(LinkSpec::networks).collect()
    }

    pub fn container_addresses(&self) -> Vec<IpAddr> {
        self.container_networks()
            .iter()
            .map(IpNetwork::ip)
            .collect()
    }

    /// The bridge that the container is on.
    pub fn bridge(&self) -> Option<&LinkName> {
        Some(&self.link(&LinkId::HostEnd)?.port.as_ref()?.bridge)
    }

    /// The shared link on which the host is the container's gateway.
    pub fn gateway(&self) -> Option<(&LinkName, &LinkSpec)> {
        self.links.iter().find_map(|(id, link)| match id {
            LinkId::Shared(name) if !link.addresses.is_empty() => Some((name, link)),
            _ => None,
        })
    }

    /// The shared link by which the container reaches the host.
    pub fn way_to_host(&self) -> Option<&LinkName> {
        self.gateway().map(|(name, _)| name).or(self.bridge())
    }

    /// The resources of `scope`, in the order in which they are built.
    ///
    /// The container's side comes after the rules and the tag, so that it sends nothing before what
    /// restricts it is in place, and has no address that the host cannot see.
    pub fn build_order(&self, scope: &Scope) -> Vec<Resource> {
        let links = |fits: fn(&LinkId) -> bool| {
            let ids = self.links.iter().map(|(id, _)| id);
            let resources = [Resource::Link, Resource::Addresses, Resource::Routes];
            ids.filter(move |id| fits(id))
                .flat_map(move |id| resources.map(|resource| resource(id.clone())))
        };
        let mut order = vec![Resource::Leases];
        order.extend(links(|id| {
            matches!(id, LinkId::Shared(_) | LinkId::PeerOf(_))
        }));
        order.extend((self.ip_forwarding.iter()).map(|&family| Resource::IpForwarding(family)));
        order.extend(links(|id| *id == LinkId::HostEnd));
        order.extend(scope.purposes().into_iter().map(Resource::Rules));
        order.push(Resource::Tag);
        order.extend(links(LinkId::is_in_container));
        order.push(Resource::FinalResult);
        order.retain(|resource| scope.contains(resource));
        order
    }

    /// The parts whose rules cannot be changed into those of `next`, and have to go first.
    pub fn superseded_by(&self, next: &Self) -> Vec<Part> {
        let mut parts = Vec::new();
        // No look at the rules would find a source in a zone that is no longer named.
        if let (Some(old), Some(new)) = (&self.forwarding, &next.forwarding)
            && old.zone.is_some()
            && (&old.zone, &old.addresses) != (&new.zone, &new.addresses)
        {
            parts.push(Part::Forwarding);
        }
        // Conditions are reworded as they are loaded, so they cannot be compared word for word.
        if let (Some(old), Some(new)) = (&self.ports, &next.ports)
            && (&old.conditions_v4, &old.conditions_v6) != (&new.conditions_v4, &new.conditions_v6)
        {
            parts.push(Part::Ports);
        }
        parts
    }
}
