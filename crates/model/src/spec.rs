//! The sum of an attachment's edits.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use cni::{CniResult, Invocation, LinkName};
use ipnetwork::IpNetwork;
use kernel::{Family, MAIN_TABLE, Mac};
use netfilter::{Backend, Forwarding, HostPort, PortMappings};

use crate::{
    Edit, FinalResult, Hold, Leases, LinkId, LinkKind, LinkSetting, LinkSpec, Overrides,
    PolicyRouting, RateLimits, Stacked, Standalone,
};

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
    /// The subnets that see the container's own address, besides its own.
    pub unmasqueraded: Vec<IpNetwork>,
    pub filters_source_mac: bool,
    pub overrides: Option<Overrides>,
    pub rate_limits: Option<RateLimits>,
    pub policy_routing: Option<PolicyRouting>,
    pub forwarding: Option<Forwarding>,
    /// Those of each entry of the list that publishes any. No two share a host port.
    pub ports: Vec<PortMappings>,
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
                    LinkKind::Bridge { .. } | LinkKind::Standalone(_) => None,
                };
                self.edit_link(id, |link| link.kind = Some(kind));
                if let Some(peer) = peer {
                    self.edit_link(peer, |_| ());
                }
            }
            Edit::Set(id, attribute) => self.edit_link(id, |link| link.set(attribute)),
            Edit::Address(id, address) => self.edit_link(id, |link| link.addresses.push(address)),
            Edit::Route(id, route) => self.edit_link(id, |link| link.routes.push(route)),
            Edit::Unroute(id, route) => self.edit_link(id, |link| link.unwanted_routes.push(route)),
            Edit::Override(overrides) => self.apply_overrides(overrides),
            Edit::Limit(limits) => self.rate_limits.get_or_insert_default().add(limits),
            Edit::RouteByPolicy(routing) => self.apply_policy_routing(routing),
            Edit::IpForwarding(family) => drop(self.ip_forwarding.insert(family)),
            Edit::Masquerade(backend) => self.masquerade = Some(backend),
            Edit::KeepSource(subnets) => self.unmasqueraded = subnets,
            Edit::FilterSourceMac => self.filters_source_mac = true,
            Edit::Forward(forwarding) => self.forwarding = Some(forwarding),
            Edit::Publish(ports) => {
                self.ports
                    .iter_mut()
                    .for_each(|earlier| earlier.yield_to(&ports));
                self.ports.retain(|earlier| !earlier.mappings.is_empty());
                self.ports.push(ports);
            }
            Edit::Finish(result) => self.final_result = Some(result),
        }
    }

    /// An interface of ours is made with these values. Comparing them is left to the overrides.
    fn apply_overrides(&mut self, overrides: Overrides) {
        if self.makes_interface() {
            self.edit_link(LinkId::Container, |link| {
                for &setting in &overrides.settings {
                    match setting {
                        LinkSetting::Mac(mac) => link.mac = Some((mac, Hold::AtFirst)),
                        LinkSetting::Mtu(mtu) => link.mtu = Some((mtu, Hold::AtFirst)),
                        _ => {}
                    }
                }
            });
        }
        // A veth drops what its receiving end has no room for. That end is never lowered, as its bridge would follow.
        for setting in &overrides.settings {
            if let (&LinkSetting::Mtu(mtu), Some(_)) = (setting, self.host_end()) {
                self.edit_link(LinkId::HostEnd, |link| link.admit(mtu));
            }
        }
        match &mut self.overrides {
            Some(earlier) => earlier.add(overrides),
            None => self.overrides = Some(overrides),
        }
    }

    fn apply_policy_routing(&mut self, routing: PolicyRouting) {
        if self.makes_interface() && !routing.routes.is_empty() {
            self.edit_link(LinkId::Container, |link| {
                let moved = link
                    .routes
                    .extract_if(.., |route| route.table() == MAIN_TABLE);
                link.moved_routes.extend(moved);
            });
        }
        self.policy_routing.get_or_insert_default().add(routing);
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

    pub(crate) fn link_ids(&self) -> impl Iterator<Item = &LinkId> {
        self.links.iter().map(|(id, _)| id)
    }

    /// Each host port that it asks for, with where that leads.
    pub fn port_routes(&self) -> impl Iterator<Item = (HostPort, SocketAddr)> {
        self.ports.iter().flat_map(PortMappings::routes)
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

    /// The container's interface, if it is ours to make and is no veth.
    pub fn standalone(&self) -> Option<&Standalone> {
        match &self.link(&LinkId::Container)?.kind {
            Some(LinkKind::Standalone(kind)) => Some(kind),
            _ => None,
        }
    }

    pub fn stacked(&self) -> Option<&Stacked> {
        self.standalone()?.stacked()
    }

    /// The link that is made to give the container its interface, unless a foreign plugin does that.
    pub fn interface(&self) -> Option<LinkId> {
        let veth = self.host_end().map(|_| LinkId::HostEnd);
        veth.or(self.standalone().map(|_| LinkId::Container))
    }

    pub fn makes_interface(&self) -> bool {
        self.interface().is_some()
    }

    /// Whether its interface would have to be deleted to give way to that of `next`.
    pub fn has_other_interface_than(&self, next: &Self) -> bool {
        let shape = |spec: &Self| {
            (
                spec.standalone().map(Standalone::shape),
                spec.bridge().is_some(),
            )
        };
        self.makes_interface() && next.makes_interface() && shape(self) != shape(next)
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

    /// Whether a later plugin turns IPv6 off on the container's interface, which so loses those addresses.
    pub fn turns_ipv6_off(&self, ifname: &str) -> bool {
        let paths = ["all", ifname].map(|link| format!("ipv6/conf/{link}/disable_ipv6"));
        let sysctls = self.overrides.iter().flat_map(|one| &one.sysctls);
        let last = sysctls.rev().find(|one| paths.contains(&one.path));
        last.is_some_and(|one| !one.is_met_by("0"))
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
}
