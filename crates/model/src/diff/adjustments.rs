//! What later plugins do to an interface.

use std::collections::BTreeMap;

use kernel::sysctl::Reading;
use kernel::{Link, RootQueue, Route, RoutingRule, TokenBucket};

use super::Comparison;
use super::routes::route_problems;
use crate::{
    Direction, LinkId, LinkState, Mode, Overrides, PolicyRouting, Problem, Queues, RateLimits, Vrf,
};

impl Comparison<'_> {
    /// Compares what was done to a link, if that is in reach.
    fn adjustment(&self, id: &LinkId, compare: impl FnOnce(&Link) -> Vec<Problem>) -> Vec<Problem> {
        match self.observed.links.get(id) {
            Some(LinkState::Present(link)) => compare(link),
            Some(LinkState::Missing | LinkState::Elsewhere) => vec![Problem::InterfaceMissing],
            None => Vec::new(),
        }
    }

    /// A change of MTU resets some sysctls, so those come last.
    pub(super) fn overrides(&self) -> Vec<Problem> {
        let Some(wanted) = &self.spec.overrides else {
            return Vec::new();
        };
        let mut problems = Vec::new();
        if !wanted.settings.is_empty() {
            let saved = self.before.overrides.as_ref().map(|one| &one.replaced);
            let is_backup_due = self.mode == Mode::Add || saved != Some(&wanted.replaced);
            let backup = is_backup_due.then_some(Problem::BackupDue);
            let compare = |link: &Link| {
                backup
                    .into_iter()
                    .chain(wanted.link_problems(link))
                    .collect()
            };
            problems = self.adjustment(&LinkId::Container, compare);
        }
        problems.extend(wanted.sysctl_problems(&self.observed.sysctls, self.mode));
        problems
    }

    pub(super) fn rate_limits(&self) -> Vec<Problem> {
        let Some(wanted) = &self.spec.rate_limits else {
            return Vec::new();
        };
        self.adjustment(&LinkId::HostEnd, |_| wanted.problems(&self.observed.queues))
    }

    pub(super) fn policy_routing(&self) -> Vec<Problem> {
        let (id, rules) = (&LinkId::Container, &self.observed.routing_rules);
        let Some(wanted) = &self.spec.policy_routing else {
            return Vec::new();
        };
        let routes = self.observed.routes.get(id).map_or(&[][..], Vec::as_slice);
        let unwanted = (self.spec.link(id)).map_or(&[][..], |link| &link.unwanted_routes);
        let is_new = self.before.policy_routing != self.spec.policy_routing;
        let mode = if is_new { Mode::Add } else { self.mode };
        // The kernel puts the routes that it gives a link in the table of the link's VRF.
        let in_vrf = |&route: &Route| {
            wanted
                .vrf
                .as_ref()
                .map_or(route, |vrf| route.in_table(vrf.table))
        };
        let unwanted = Vec::from_iter(unwanted.iter().map(in_vrf));
        self.adjustment(id, |link| {
            match wanted
                .vrf
                .as_ref()
                .and_then(|vrf| self.vrf_problem(vrf, link))
            {
                Some(problem) => vec![problem],
                None => wanted.problems(routes, rules, &unwanted, mode),
            }
        })
    }

    fn vrf_problem(&self, wanted: &Vrf, member: &Link) -> Option<Problem> {
        let problem = match &self.observed.vrf {
            Some(vrf) if vrf.table != Some(wanted.table) => Problem::NotAVrf,
            Some(vrf) if !vrf.up => Problem::VrfDown,
            Some(vrf) if member.master == Some(vrf.index) => return None,
            _ => Problem::NotInVrf,
        };
        Some(problem(wanted.clone()))
    }
}

impl Overrides {
    fn link_problems(&self, link: &Link) -> impl Iterator<Item = Problem> {
        self.settings.iter().filter_map(|&wanted| {
            let actual = wanted.on(link);
            (actual != wanted).then_some(Problem::Setting { actual, wanted })
        })
    }

    /// Writing one may change others, and may act although its value stays. So where any has to be
    /// written, those after it are too.
    fn sysctl_problems(&self, readings: &BTreeMap<String, Reading>, mode: Mode) -> Vec<Problem> {
        let mut problems = Vec::new();
        for wanted in &self.sysctls {
            let differs = |actual| Problem::Sysctl {
                wanted: wanted.clone(),
                actual,
            };
            let is_due = mode == Mode::Add || (mode == Mode::Repair && !problems.is_empty());
            problems.extend(match readings.get(&wanted.path) {
                None => None,
                Some(Reading::Absent) => Some(differs(None)),
                Some(Reading::Value(actual)) if !wanted.is_met_by(actual) => {
                    Some(differs(Some(actual.clone())))
                }
                Some(_) => is_due.then(|| Problem::SysctlDue(wanted.clone())),
            });
        }
        problems
    }
}

impl RateLimits {
    /// The redirect comes last, once the ifb link is ready for it.
    fn problems(&self, queues: &Queues) -> Vec<Problem> {
        let mut problems = Vec::new();
        if let Some((wanted, actual)) = self.ingress.zip(queues.host_end.as_ref()) {
            problems.extend(limit(Direction::Ingress, wanted, actual));
        }
        let Some(egress) = &self.egress else {
            return problems;
        };
        let Some((ifb, queue)) = &queues.ifb else {
            problems.push(Problem::IfbMissing(egress.ifb.clone()));
            return problems;
        };
        if !ifb.up {
            problems.push(Problem::IfbDown(ifb.name.clone()));
        }
        problems.extend(limit(Direction::Egress, egress.bucket, queue));
        if !queues.redirects.iter().any(|one| one.target == ifb.index) {
            problems.push(Problem::RedirectMissing(ifb.name.clone()));
        }
        let dead_ends = queues.redirects.iter().filter(|one| one.target == 0);
        problems.extend(dead_ends.copied().map(Problem::DeadRedirect));
        problems
    }
}

fn limit(direction: Direction, wanted: TokenBucket, actual: &RootQueue) -> Option<Problem> {
    let is_met = matches!(*actual, RootQueue::Bucket(actual) if wanted.is_met_by(actual));
    (!is_met).then(|| Problem::Limit {
        direction,
        actual: actual.clone(),
        wanted,
    })
}

impl PolicyRouting {
    /// `unwanted` are other routes that the interface is not to have.
    fn problems(
        &self,
        routes: &[Route],
        rules: &[RoutingRule],
        unwanted: &[Route],
        mode: Mode,
    ) -> Vec<Problem> {
        if let Some(table) = self.shared_table(rules) {
            return vec![Problem::TableShared(table)];
        }
        let missing = self.rules.iter().filter(|rule| !rules.contains(rule));
        let mut problems = Vec::from_iter(missing.copied().map(Problem::RoutingRuleMissing));
        let mut missing = self.routes.clone();
        missing.retain(|route| !routes.iter().any(|one| route.is_met_by(one)));
        let unwanted = [&self.moved, unwanted].concat();
        problems.extend(route_problems(missing, routes, &unwanted, mode));
        problems
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::overrides::tests::sysctl;

    #[test]
    fn a_repair_writes_again_what_an_earlier_write_may_have_undone() {
        let [first, all, own] = ["first", "all", "own"].map(|path| sysctl(path, "1"));
        let overrides = Overrides {
            sysctls: vec![first, all.clone(), own.clone()],
            ..Overrides::default()
        };
        let readings = [("first", "1"), ("all", "0"), ("own", "1")]
            .map(|(path, value)| (path.into(), Reading::Value(value.into())));
        let problems = |mode| overrides.sysctl_problems(&readings.clone().into(), mode);
        let differs = Problem::Sysctl {
            wanted: all,
            actual: Some("0".into()),
        };
        assert_eq!(problems(Mode::Check), std::slice::from_ref(&differs));
        assert_eq!(problems(Mode::Repair), [differs, Problem::SysctlDue(own)]);
        assert_eq!(problems(Mode::Add).len(), 3);
    }
}
