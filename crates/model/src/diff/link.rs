//! A link and its attributes.

use kernel::Link;

use super::Comparison;
use crate::{BridgePort, Hold, LinkId, LinkKind, LinkSpec, LinkState, Mode, Problem, Vlans};

impl Comparison<'_> {
    pub(super) fn link(&self, id: &LinkId, wanted: &LinkSpec) -> Vec<Problem> {
        let problem = match (self.observed.links.get(id), &wanted.kind) {
            (Some(LinkState::Present(link)), Some(LinkKind::Bridge { .. }))
                if !link.is_bridge() =>
            {
                Problem::NotABridge
            }
            (Some(LinkState::Present(link)), Some(LinkKind::Standalone(kind)))
                if !kind.is_met_by(link) =>
            {
                Problem::OtherKindThan(kind.clone())
            }
            (Some(LinkState::Present(link)), _) => return self.attributes(id, wanted, link),
            (Some(LinkState::Missing), Some(LinkKind::Bridge { .. } | LinkKind::Standalone(_))) => {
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
        let former = self.before.link(id).unwrap_or(wanted);
        if *id == LinkId::Container && link.name != self.ifname {
            problems.push(Problem::Renamed(link.name.clone()));
        }
        if let Some(port) = &wanted.port {
            problems.extend(self.membership(id, former.port.as_ref().unwrap_or(port), port, link));
        }
        if let Some(name) = wanted.master.as_ref().filter(|name| {
            self.observed
                .master
                .as_ref()
                .is_none_or(|master| master.name != ***name)
        }) {
            problems.push(Problem::NotAPortOf(name.clone()));
        }
        if let Some(mac) = self
            .in_force(former.mac, wanted.mac)
            .filter(|&mac| mac != link.mac)
        {
            problems.push(Problem::Mac {
                actual: link.mac,
                wanted: mac,
            });
        }
        let at_first = |link: &LinkSpec| link.least_mtu.map(|mtu| (mtu, Hold::AtFirst));
        let least = self.in_force(at_first(former), at_first(wanted));
        let mtu = self
            .in_force(former.mtu, wanted.mtu)
            .or(least.map(|least| least.max(link.mtu)));
        if let Some(mtu) = mtu.filter(|&mtu| mtu != link.mtu) {
            problems.push(Problem::Mtu {
                actual: link.mtu,
                wanted: mtu,
            });
        }
        let is_being_set_up = match self.mode {
            Mode::Check | Mode::Delete => false,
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

    fn in_force<T: Copy + PartialEq>(
        &self,
        former: Option<(T, Hold)>,
        wanted: Option<(T, Hold)>,
    ) -> Option<T> {
        let (value, hold) = wanted?;
        (hold == Hold::Always || self.mode == Mode::Add || former != wanted).then_some(value)
    }

    fn membership(
        &self,
        id: &LinkId,
        former: &BridgePort,
        wanted: &BridgePort,
        link: &Link,
    ) -> Vec<Problem> {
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
        if hairpin != link.port.hairpin
            && (hairpin || former.flags.hairpin || self.mode == Mode::Add)
        {
            problems.push(Problem::Hairpin { wanted: hairpin });
        }
        let isolated = wanted.flags.isolated;
        if isolated != link.port.isolated {
            problems.push(Problem::Isolation { wanted: isolated });
        }
        let untagged = former.vlans.as_ref().map(|_| Vlans::default());
        if let (Some(vlans), Some(actual)) = (
            wanted.vlans.as_ref().or(untagged.as_ref()),
            self.observed.vlans.get(id),
        ) {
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
}
