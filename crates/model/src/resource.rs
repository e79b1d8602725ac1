//! The things that are observed, compared and changed one at a time.

use std::collections::BTreeSet;

use kernel::Family;
use netfilter::Purpose;

use crate::{Edit, LinkId, Part, Spec};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Leases,
    Link(LinkId),
    Addresses(LinkId),
    Routes(LinkId),
    IpForwarding(Family),
    Overrides,
    RateLimits,
    SourceRouting,
    Rules(Purpose),
    /// The alternative names by which the kernel shows that the attachment lives.
    Tag,
    /// That the container is where the chain left it, and has the result's addresses.
    FinalResult,
    /// What another plugin has made.
    Delegate,
}

impl Resource {
    pub fn link(&self) -> Option<&LinkId> {
        match self {
            Self::Link(link) | Self::Addresses(link) | Self::Routes(link) => Some(link),
            _ => None,
        }
    }

    pub fn part(&self) -> Part {
        match self {
            Self::Leases => Part::Leases,
            Self::Overrides => Part::Overrides,
            Self::RateLimits => Part::RateLimits,
            Self::SourceRouting => Part::SourceRouting,
            Self::Rules(Purpose::Forward) => Part::Forwarding,
            Self::Rules(Purpose::Ports) => Part::Ports,
            Self::FinalResult | Self::Delegate => Part::FinalResult,
            _ => Part::Interface,
        }
    }
}

/// The resources that one call is about.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope(BTreeSet<Resource>);

impl Scope {
    pub fn of<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> Self {
        let mut scope = Self::default();
        scope.extend(edits);
        scope
    }

    pub fn extend<'a>(&mut self, edits: impl IntoIterator<Item = &'a Edit>) {
        self.0.extend(edits.into_iter().flat_map(Edit::resources));
    }

    /// With the resources whose wanted state follows from these.
    pub fn with_dependents(&self, spec: &Spec) -> Self {
        let mut scope = self.clone();
        let admits_published = (spec.forwarding.as_ref()).is_some_and(|one| one.admits_published);
        if admits_published && self.contains(&Resource::Rules(Purpose::Ports)) {
            scope.0.insert(Resource::Rules(Purpose::Forward));
        }
        scope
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

    pub fn purposes(&self) -> Vec<Purpose> {
        let is_included = |&purpose: &Purpose| self.contains(&Resource::Rules(purpose));
        Purpose::ALL.into_iter().rev().filter(is_included).collect()
    }
}
