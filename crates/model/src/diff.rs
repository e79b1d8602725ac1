//! The one comparison behind ADD, CHECK, repair and the operator's command.
//!
//! Rules are the exception: `netfilter::Plan` compares those, as it has to read them piece by piece.

use ipnetwork::IpNetwork;
use kernel::{Link, MAIN_TABLE, Route, subnet_of};

use crate::source_routing::route_problems;
use crate::{
    BridgePort, Difference, Hold, LeaseState, LinkId, LinkKind, LinkSpec, LinkState, Observed,
    Problem, Resource, Spec,
};

/// What the differences are wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// To be reported. Harmless changes by others are none.
    Check,
    /// To be corrected, with nothing taken from anyone who lives.
    Repair,
    /// To be corrected, so that all is as after a first ADD.
    Add,
}

/// How `resources` differ from `spec`, in the order in which to correct them.
pub fn diff(
    spec: &Spec,
    observed: &Observed,
    resources: &[Resource],
    ifname: &str,
    mode: Mode,
) -> Vec<Difference> {
    let comparison = Comparison {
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
            (Resource::SourceRouting, _) => self.source_routing(),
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

    fn link(&self, id: &LinkId, wanted: &LinkSpec) -> Vec<Problem> {
        let problem = match (self.observed.links.get(id), &wanted.kind) {
            (Some(LinkState::Present(link)), Some(LinkKind::Bridge { .. }))
                if !link.is_bridge() =>
            {
                Problem::NotABridge
            }
            (Some(LinkState::Present(link)), Some(LinkKind::Stacked(stacked)))
                if link.stacking != Some(stacked.stacking) =>
            {
                Problem::NotStackedAs(stacked.stacking)
            }
            (Some(LinkState::Present(link)), _) => return self.attributes(id, wanted, link),
            (Some(LinkState::Missing), Some(LinkKind::Bridge { .. } | LinkKind::Stacked(_))) => {
                Problem::LinkMissing
            }
            (Some(LinkState::Missing), Some(LinkKind::Veth { peer, .. })) => {
                Problem::PairMissing(self.link_name(peer))
            }
            (Some(LinkState::Elsewhere), _) => {
                Problem::LeadsElsewhere(self.link_name(&LinkId::HostEnd))
            }
            // The link that it comes with is reported.
            (Some(LinkState::Missing), None) | (None, _) => return Vec::new(),
        };
        vec![problem]
    }

    /// The link comes up last, once all else is right.
    fn attributes(&self, id: &LinkId, wanted: &LinkSpec, link: &Link) -> Vec<Problem> {
        let mut problems = Vec::new();
        if *id == LinkId::Container && link.name != self.ifname {
            problems.push(Problem::Renamed(link.name.clone()));
        }
        if let Some(port) = &wanted.port {
            problems.extend(self.membership(id, port, link));
        }
        if let Some(mac) = self.in_force(wanted.mac).filter(|&mac| mac != link.mac) {
            problems.push(Problem::Mac {
                actual: link.mac,
                wanted: mac,
            });
        }
        if let Some(mtu) = self.in_force(wanted.mtu).filter(|&mtu| mtu != link.mtu) {
            problems.push(Problem::Mtu {
                actual: link.mtu,
                wanted: mtu,
            });
        }
        let is_being_set_up = match self.mode {
            Mode::Check => false,
            Mode::Repair => !link.up,
            Mode::Add => true,
        };
        let switches = [
            (
                wanted.promiscuous && !link.promiscuous,
                Problem::NotPromiscuous,
            ),
            (
                wanted.filters_vlans && !link.filters_vlans,
                Problem::NoVlanFiltering,
            ),
            (
                is_being_set_up && wanted.ignores_routers && link.accept_ra != 0,
                Problem::HeedsRouters,
            ),
            (
                is_being_set_up && !wanted.before_up.is_empty() && !link.running,
                Problem::Unprepared,
            ),
            (wanted.up && !link.up, Problem::Down),
        ];
        problems
            .extend((switches.into_iter()).filter_map(|(is_so, problem)| is_so.then_some(problem)));
        problems
    }

    fn in_force<T>(&self, wanted: Option<(T, Hold)>) -> Option<T> {
        let (value, hold) = wanted?;
        (hold == Hold::Always || self.mode == Mode::Add).then_some(value)
    }

    fn membership(&self, id: &LinkId, wanted: &BridgePort, link: &Link) -> Vec<Problem> {
        let bridge = self.observed.link(&LinkId::Shared(wanted.bridge.clone()));
        let Some(bridge) = bridge.filter(|bridge| bridge.is_bridge()) else {
            return Vec::new();
        };
        if link.master != Some(bridge.index) {
            return vec![Problem::NotAPortOf(wanted.bridge.clone())];
        }
        let mut problems = Vec::new();
        // Hairpin mode that someone else turned on, as kubelet does, harms nothing.
        let hairpin = wanted.flags.hairpin;
        if hairpin != link.port.hairpin && (hairpin || self.mode == Mode::Add) {
            problems.push(Problem::Hairpin { wanted: hairpin });
        }
        let isolated = wanted.flags.isolated;
        if isolated != link.port.isolated {
            problems.push(Problem::Isolation { wanted: isolated });
        }
        if let (Some(vlans), Some(actual)) = (&wanted.vlans, self.observed.vlans.get(id)) {
            let mut missing = vlans.memberships();
            let mut extra = actual.clone();
            extra.retain(|vlan| {
                missing
                    .binary_search_by_key(&vlan.id, |one| one.id)
                    .is_err()
            });
            missing.retain(|vlan| !actual.contains(vlan));
            if !extra.is_empty() && !vlans.allows_others {
                problems.push(Problem::ExtraVlans(extra));
            }
            if !missing.is_empty() {
                problems.push(Problem::MissingVlans(missing));
            }
        }
        problems
    }

    fn addresses(&self, id: &LinkId, wanted: &LinkSpec) -> Vec<Problem> {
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

    fn routes(&self, id: &LinkId, wanted: &LinkSpec) -> Vec<Problem> {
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
        let own = (self.spec.source_routing.iter()).flat_map(|routing| &routing.rules);
        let mut rules = self.observed.routing_rules.iter().chain(own);
        let is_for_the_link = |source| wanted.networks().any(|one| Some(one.ip()) == source);
        !id.is_in_container()
            || (self.observed.link(id)).is_some_and(|link| link.master.is_some())
            || rules.any(|rule| rule.table == table && is_for_the_link(rule.source))
    }

    /// Compares what was done to a link, if that is in reach.
    fn adjustment(&self, id: &LinkId, compare: impl FnOnce(&Link) -> Vec<Problem>) -> Vec<Problem> {
        match self.observed.links.get(id) {
            Some(LinkState::Present(link)) => compare(link),
            Some(LinkState::Missing | LinkState::Elsewhere) => vec![Problem::InterfaceMissing],
            None => Vec::new(),
        }
    }

    /// A change of MTU resets some sysctls, so those come last.
    fn overrides(&self) -> Vec<Problem> {
        let Some(wanted) = &self.spec.overrides else {
            return Vec::new();
        };
        let mut problems = Vec::new();
        if !wanted.settings.is_empty() {
            let compare = |link: &Link| wanted.link_problems(link, self.mode);
            problems = self.adjustment(&LinkId::Container, compare);
        }
        problems.extend(wanted.sysctl_problems(&self.observed.sysctls, self.mode));
        problems
    }

    fn rate_limits(&self) -> Vec<Problem> {
        let Some(wanted) = &self.spec.rate_limits else {
            return Vec::new();
        };
        self.adjustment(&LinkId::HostEnd, |_| wanted.problems(&self.observed.queues))
    }

    fn source_routing(&self) -> Vec<Problem> {
        let (id, rules) = (&LinkId::Container, &self.observed.routing_rules);
        let Some(wanted) = &self.spec.source_routing else {
            return Vec::new();
        };
        let routes = self.observed.routes.get(id).map_or(&[][..], Vec::as_slice);
        let unwanted = (self.spec.link(id)).map_or(&[][..], |link| &link.unwanted_routes);
        self.adjustment(id, |_| wanted.problems(routes, rules, unwanted, self.mode))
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
