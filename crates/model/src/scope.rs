//! Which resources a call is about, and in which order they are built.

use std::collections::BTreeSet;

use netfilter::Purpose;

use crate::{Edit, LinkId, Resource, Spec};

/// The resources that one call is about.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope(BTreeSet<Resource>);

impl Scope {
    pub const EMPTY: Self = Self(BTreeSet::new());

    pub fn of<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> Self {
        let mut scope = Self::default();
        scope.extend(edits);
        scope
    }

    pub fn extend<'a>(&mut self, edits: impl IntoIterator<Item = &'a Edit>) {
        self.0.extend(edits.into_iter().flat_map(Edit::resources));
    }

    /// With the resources whose wanted state follows from these, on the way from `before` to `after`.
    pub fn with_dependents(&self, before: &Spec, after: &Spec) -> Self {
        let mut scope = self.clone();
        let admits_published = (after.forwarding.as_ref()).is_some_and(|one| one.admits_published);
        if admits_published && self.contains(&Resource::Rules(Purpose::Ports)) {
            scope.0.insert(Resource::Rules(Purpose::Forward));
        }
        let has_new_mac = before.container_mac() != after.container_mac();
        if after.filters_source_mac && has_new_mac && self.contains(&Resource::Overrides) {
            scope.0.insert(Resource::Rules(Purpose::SourceFilter));
        }
        let mtus = |spec: &Spec| {
            spec.link(&LinkId::HostEnd)
                .map(|link| (link.mtu, link.least_mtu))
        };
        if mtus(before) != mtus(after) && self.contains(&Resource::Overrides) {
            scope.0.insert(Resource::Link(LinkId::HostEnd));
        }
        scope
    }

    /// Its resources, in the order in which they are built.
    ///
    /// The container's side comes after the rules and the tag, so that it sends nothing before what
    /// restricts it is in place, and has no address that the host cannot see.
    pub fn build_order(&self, spec: &Spec) -> Vec<Resource> {
        let links = |fits: fn(&LinkId) -> bool| {
            let ids = spec.link_ids();
            let resources = [Resource::Link, Resource::Addresses, Resource::Routes];
            ids.filter(move |id| fits(id))
                .flat_map(move |id| resources.map(|resource| resource(id.clone())))
        };
        let mut order = vec![Resource::Leases];
        order.extend(links(|id| {
            matches!(id, LinkId::Shared(_) | LinkId::PeerOf(_))
        }));
        order.extend((spec.ip_forwarding.iter()).map(|&family| Resource::IpForwarding(family)));
        order.extend(links(|id| *id == LinkId::HostEnd));
        // With no end on the host, it is this link that gets the tag.
        let early = spec.standalone().map(|_| Resource::Link(LinkId::Container));
        order.extend(early.clone());
        order.extend(spec.rate_limits.as_ref().map(|_| Resource::RateLimits));
        order.extend(self.purposes().into_iter().map(Resource::Rules));
        order.push(Resource::Tag);
        order.extend(links(LinkId::is_in_container).filter(|one| Some(one) != early.as_ref()));
        order.extend(spec.overrides.as_ref().map(|_| Resource::Overrides));
        order.extend((spec.policy_routing.as_ref()).map(|_| Resource::PolicyRouting));
        order.push(Resource::FinalResult);
        order.retain(|resource| self.contains(resource));
        order
    }

    pub fn contains(&self, resource: &Resource) -> bool {
        self.0.contains(resource)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn retain(&mut self, keep: impl FnMut(&Resource) -> bool) {
        self.0.retain(keep);
    }

    pub fn without_rules(&self) -> Self {
        let mut rest = self.clone();
        rest.retain(|resource| !matches!(resource, Resource::Rules(_)));
        rest
    }

    pub fn purposes(&self) -> Vec<Purpose> {
        let is_included = |&purpose: &Purpose| self.contains(&Resource::Rules(purpose));
        Purpose::ALL.into_iter().rev().filter(is_included).collect()
    }
}
