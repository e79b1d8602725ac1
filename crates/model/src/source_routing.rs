//! Routing what each of the container's addresses sends by a table of its own.

use kernel::{Route, RoutingRule};

use crate::{Mode, Problem};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SourceRouting {
    pub rules: Vec<RoutingRule>,
    /// The interface's routes in those tables, in the order in which they are added. None if the
    /// tables are another plugin's to fill.
    pub routes: Vec<Route>,
    /// Those that it had in the main table, and that these take the place of.
    pub moved: Vec<Route>,
}

impl SourceRouting {
    /// `unwanted` are other routes that the interface is not to have.
    pub(crate) fn problems(
        &self,
        routes: &[Route],
        rules: &[RoutingRule],
        unwanted: &[Route],
        mode: Mode,
    ) -> Vec<Problem> {
        let missing = self.rules.iter().filter(|rule| !rules.contains(rule));
        let mut problems = Vec::from_iter(missing.copied().map(Problem::RoutingRuleMissing));
        let mut missing = self.routes.clone();
        missing.retain(|route| !routes.iter().any(|one| route.is_met_by(one)));
        let unwanted = [&self.moved, unwanted].concat();
        problems.extend(route_problems(missing, routes, &unwanted, mode));
        problems
    }
}

/// Unwanted routes go only while a link is being set up, or has lost routes as by going down. At other
/// times they have been added on purpose. They go before the last missing one comes, so that a repair
/// that is killed leaves a reason to go on.
pub(crate) fn route_problems(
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
