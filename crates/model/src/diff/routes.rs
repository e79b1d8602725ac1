//! A link's addresses and routes.

use ipnetwork::IpNetwork;
use kernel::{MAIN_TABLE, Route, subnet_of};

use super::Comparison;
use crate::{LinkId, LinkSpec, Mode, Problem};

impl Comparison<'_> {
    pub(super) fn addresses(&self, id: &LinkId, wanted: &LinkSpec) -> Vec<Problem> {
        let Some(actual) = self.observed.addresses.get(id) else {
            return Vec::new();
        };
        let actual: Vec<_> = actual.iter().map(|address| address.network).collect();
        let mut problems = Vec::new();
        for &address in &wanted.addresses {
            if actual.contains(&address.network) || self.is_turned_off(id, address.network) {
                continue;
            }
            for &other in &actual {
                if self.is_in_the_way(wanted, other, address.network) {
                    let wanted = address.network;
                    problems.push(Problem::AddressInTheWay { other, wanted });
                }
            }
            problems.push(Problem::AddressMissing(address));
        }
        problems
    }

    fn is_turned_off(&self, id: &LinkId, network: IpNetwork) -> bool {
        *id == LinkId::Container && network.is_ipv6() && self.spec.turns_ipv6_off(self.ifname)
    }

    /// Repair adds an address beside any other, since those may serve newer containers.
    fn is_in_the_way(&self, link: &LinkSpec, other: IpNetwork, wanted: IpNetwork) -> bool {
        let Some(exclusive) = &link.exclusive else {
            return false;
        };
        let is_spared =
            exclusive.spared.contains(&other) || link.networks().any(|one| one == other);
        let overlaps = other.contains(wanted.ip()) || wanted.contains(other.ip());
        self.mode == Mode::Add && !is_spared && (overlaps || (wanted.is_ipv4() && other.is_ipv4()))
    }

    pub(super) fn routes(&self, id: &LinkId, wanted: &LinkSpec) -> Vec<Problem> {
        let Some(actual) = self.observed.routes.get(id) else {
            return Vec::new();
        };
        let is_up = self.observed.link(id).is_some_and(|link| link.up);
        let serves = |route: &Route, one: &Route| {
            let is_in_use = route.table() == one.table()
                || (route.table() == MAIN_TABLE
                    && self.stands_in_for_main(id, wanted, one.table()));
            is_in_use && route.in_table(one.table()).is_met_by(one)
        };
        let is_routed = |address| {
            let subnet = subnet_of(address);
            (actual.iter()).any(|one| serves(&Route::to(subnet, one.gateway), one))
        };
        let is_unwanted = |address| {
            (wanted.unwanted_routes.iter()).any(|one| one.destination == subnet_of(address))
        };
        let mut problems = Vec::new();
        for address in self.observed.addresses.get(id).into_iter().flatten() {
            let network = address.network;
            let has_subnet = address.has_subnet_route && network != network.ip().into();
            if is_up
                && has_subnet
                && wanted.networks().any(|one| one == network)
                && !is_routed(network)
                && !is_unwanted(network)
            {
                problems.push(Problem::SubnetRouteMissing(network));
            }
        }
        let mut missing = wanted.routes.clone();
        missing.retain(|route| {
            !self.is_turned_off(id, route.destination)
                && !actual.iter().any(|one| serves(route, one))
        });
        problems.extend(route_problems(
            missing,
            actual,
            &wanted.unwanted_routes,
            self.mode,
        ));
        problems
    }

    /// Whether a link's routes do their work in `table` too. A later plugin may have moved them, to
    /// route by source or into a VRF. On the host, that is the operator's to arrange.
    fn stands_in_for_main(&self, id: &LinkId, wanted: &LinkSpec, table: u32) -> bool {
        let own = (self.spec.policy_routing.iter()).flat_map(|routing| &routing.rules);
        let mut rules = self.observed.routing_rules.iter().chain(own);
        let is_for_the_link = |source| wanted.networks().any(|one| Some(one.ip()) == source);
        !id.is_in_container()
            || (self.observed.link(id)).is_some_and(|link| link.master.is_some())
            || rules.any(|rule| rule.table == table && is_for_the_link(rule.source))
    }
}

/// Unwanted routes go only while a link is being set up, or has lost routes as by going down. At other
/// times they have been added on purpose. They go before the last missing one comes, so that a repair
/// that is killed leaves a reason to go on.
pub(super) fn route_problems(
    missing: Vec<Route>,
    actual: &[Route],
    unwanted: &[Route],
    mode: Mode,
) -> Vec<Problem> {
    let mut problems = Vec::from_iter(missing.into_iter().map(Problem::RouteMissing));
    let last = problems.pop();
    if mode == Mode::Add || last.is_some() {
        let is_unwanted = |one: &&Route| unwanted.iter().any(|route| route.is_met_by(one));
        problems.extend(
            actual
                .iter()
                .filter(is_unwanted)
                .copied()
                .map(Problem::StrayRoute),
        );
    }
    problems.extend(last);
    problems
}
