//! The one comparison behind every verb and the operator's command.
//!
//! On the way from one spec to the next, [`removals`] says what has to go, and [`diff`] what is still
//! missing or wrong. `netfilter::Plan` compares the rules, as it has to read them piece by piece.

mod adjustments;
mod link;
mod removal;
mod routes;

use crate::{Difference, LeaseState, LinkId, LinkKind, Observed, Problem, Resource, Spec};

pub use self::removal::{Removal, removals};

/// What the differences are wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// To be reported. Harmless changes by others are none.
    Check,
    /// To be corrected, with nothing taken from anyone who lives.
    Repair,
    /// To be corrected, so that all is as after a first ADD.
    Add,
    /// The container is leaving the network, so nothing is put back for its sake.
    Delete,
}

/// How `resources` differ from `spec`, in the order in which to correct them. What others may change is
/// enforced too where it was otherwise `before`.
pub fn diff(
    before: &Spec,
    spec: &Spec,
    observed: &Observed,
    resources: &[Resource],
    ifname: &str,
    mode: Mode,
) -> Vec<Difference> {
    let comparison = Comparison {
        before,
        spec,
        observed,
        ifname,
        mode,
    };
    let mut differences = Vec::new();
    for resource in resources {
        let name = comparison.name_of(resource);
        let problems = comparison.problems_of(resource).into_iter();
        differences
            .extend(problems.map(|problem| Difference::new(resource.clone(), &name, problem)));
    }
    differences
}

struct Comparison<'a> {
    before: &'a Spec,
    spec: &'a Spec,
    observed: &'a Observed,
    ifname: &'a str,
    mode: Mode,
}

impl Comparison<'_> {
    fn name_of(&self, resource: &Resource) -> String {
        match (resource, resource.link()) {
            (Resource::FinalResult, _) => self.ifname.into(),
            _ if resource.part().is_an_adjustment() => self.ifname.into(),
            (_, Some(id)) => self.link_name(id),
            (_, None) => String::new(),
        }
    }

    fn link_name(&self, id: &LinkId) -> String {
        let kind = self.spec.link(id).and_then(|link| link.kind.as_ref());
        match (id, self.observed.link(id), kind) {
            (LinkId::Container, ..) => self.ifname.into(),
            (LinkId::Shared(name), ..) => name.to_string(),
            (_, Some(link), _) => link.name.clone(),
            (_, None, Some(LinkKind::Veth { name, .. })) => name.clone(),
            _ => String::new(),
        }
    }

    fn problems_of(&self, resource: &Resource) -> Vec<Problem> {
        let wanted = resource.link().and_then(|id| self.spec.link(id));
        match (resource, wanted) {
            (Resource::Leases, _) => self.leases(),
            (Resource::Link(id), Some(wanted)) => self.link(id, wanted),
            (Resource::Addresses(id), Some(wanted)) => self.addresses(id, wanted),
            (Resource::Routes(id), Some(wanted)) => self.routes(id, wanted),
            (Resource::IpForwarding(family), _) => match self.observed.ip_forwarding.get(family) {
                Some(false) => vec![Problem::ForwardingOff],
                _ => Vec::new(),
            },
            (Resource::Overrides, _) => self.overrides(),
            (Resource::RateLimits, _) => self.rate_limits(),
            (Resource::PolicyRouting, _) => self.policy_routing(),
            (Resource::FinalResult, _) => self.final_result(),
            _ => Vec::new(),
        }
    }

    fn leases(&self) -> Vec<Problem> {
        let wanted = self.spec.leases.iter().flat_map(|leases| &leases.addresses);
        let problem = |address| match self.observed.leases.get(address)? {
            LeaseState::Ours => None,
            state => Some(Problem::Lease(*address, state.clone())),
        };
        wanted.filter_map(problem).collect()
    }

    fn final_result(&self) -> Vec<Problem> {
        let (Some(wanted), Some(actual)) =
            (&self.spec.final_result, &self.observed.interface_addresses)
        else {
            return Vec::new();
        };
        let elsewhere = self.observed.attached_elsewhere.clone();
        let missing = (wanted.addresses.iter()).filter(|address| !actual.contains(address));
        (elsewhere.map(Problem::OtherNamespace).into_iter())
            .chain((self.observed.lacks_foreign_interface).then_some(Problem::InterfaceMissing))
            .chain(missing.map(|&address| Problem::ResultAddressMissing(address)))
            .collect()
    }
}
