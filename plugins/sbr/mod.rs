//! Source-based routing: what each of an interface's addresses sends is routed by a table of its own,
//! and so leaves by that interface.

#[cfg(test)]
mod tests;

use cni::{Code, Config, IpConfig, Result};
use kernel::{Family, MAIN_TABLE, Route, RoutingRule};
use model::{Definition, Edit, Facts, Hints, LinkId, Part, Plugin, SourceRouting, Tables};

pub const DEFINITION: Definition = Definition {
    name: "sbr",
    part: Part::SourceRouting,
    read: |config, _| Ok(Box::new(Sbr(read_tables(config)?))),
    hints: |config| Hints {
        source_tables: read_tables(config).ok(),
        ..Hints::of(config)
    },
};

pub const KEYS: &[&str] = &["table"];

/// What the kernel gives an IPv6 route that is added with none.
const USUAL_IPV6_METRIC: u32 = 1024;

/// With one table named, the routes are IPAM's to put there, and it adds only the rules.
struct Sbr(Tables);

fn read_tables(config: &Config) -> Result<Tables> {
    let table = config.get("table").integer(1..=u32::MAX)?;
    Ok(table.map_or(Tables::Any, Tables::Only))
}

impl Plugin for Sbr {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let (previous, ifname) = (facts.require_previous()?, &facts.target.id.ifname);
        if previous.ips.is_empty() {
            return Err(Code::INVALID_CONFIG
                .because("prevResult.ips is missing: expected an address to route by"));
        }
        // Once the routes have been moved, only the record knows where they were.
        let recorded = facts
            .spec
            .source_routing
            .as_ref()
            .filter(|_| self.0 == Tables::Any);
        let mut routing = recorded.cloned().unwrap_or_default();
        for ip in previous.ips_of(ifname) {
            let source = ip.address.ip();
            match self.0 {
                Tables::Only(table) => {
                    let rule = RoutingRule::from(source, table);
                    if !routing.rules.contains(&rule) {
                        routing.rules.push(rule);
                    }
                }
                Tables::Any if routing.rules.iter().any(|one| one.source == Some(source)) => {}
                Tables::Any => add_table(&mut routing, ip, facts)?,
            }
        }
        let has_any = !routing.rules.is_empty();
        Ok(Vec::from_iter(
            has_any.then_some(Edit::RouteBySource(routing)),
        ))
    }
}

/// Gives an address the first free table, or takes over the one that the reference plugin gave it.
fn add_table(routing: &mut SourceRouting, ip: &IpConfig, facts: &Facts) -> Result<()> {
    let source = ip.address.ip();
    let rules = facts.host.routing_rules()?;
    let mut present = facts.host.routes(&LinkId::Container)?;
    // A gateway must be reachable before a route can lead through it.
    present.sort_by_key(|route| route.gateway.is_some());
    let in_table = |table| (present.iter().copied()).filter(move |route| route.table() == table);

    let own = rules.iter().find(|rule| rule.source == Some(source));
    let table = own.map_or_else(|| routing.free_table(&rules), |rule| rule.table);

    // A rule outlasts its interface, and may lead to a table that is now empty.
    let mut routes = Vec::from_iter(own.iter().flat_map(|rule| in_table(rule.table)));
    let mut moved = Vec::from_iter(routes.iter().map(|route| route.in_table(MAIN_TABLE)));
    if routes.is_empty() {
        moved.extend(in_table(MAIN_TABLE));
        routes = routes_for(ip, &moved);
    }
    routing.rules.push(RoutingRule::from(source, table));
    // No packet of the other family is ever looked up there.
    routes.retain(|route| Family::of(source).has(route.destination.ip()));
    (routing.routes).extend(routes.iter().map(|route| route.in_table(table)));
    for route in moved {
        if !routing.moved.contains(&route) {
            routing.moved.push(route);
        }
    }
    Ok(())
}

/// Those of the main table that are about the address's subnet or about none, and a default route.
fn routes_for(ip: &IpConfig, main: &[Route]) -> Vec<Route> {
    let fits = |route: &Route| match (route.source, route.gateway) {
        (None, None) => true,
        (source, gateway) => {
            (source.into_iter().chain(gateway)).any(|one| ip.address.contains(one))
        }
    };
    let mut routes = Vec::from_iter(main.iter().copied().filter(fits));
    let everything = Family::of(ip.address.ip()).everything();
    let is_default = |route: &Route| {
        let usual = everything.is_ipv6().then_some(USUAL_IPV6_METRIC);
        route.destination == everything && route.priority == usual
    };
    if ip.gateway.is_some() && !routes.iter().any(is_default) {
        routes.push(Route::to(everything, ip.gateway));
    }
    routes
}
