//! Source-based routing: what each of an interface's addresses sends is routed by a table of its own,
//! and so leaves by that interface.

#[cfg(test)]
mod tests;

use std::net::IpAddr;

use cni::{Code, Config, IpConfig, Result};
use kernel::{Family, MAIN_TABLE, Route, RoutingRule, subnet_of};
use model::{Definition, Edit, Facts, Hints, LinkId, Part, Plugin, PolicyRouting, Tables};

pub const DEFINITION: Definition = Definition {
    name: "sbr",
    part: Part::PolicyRouting,
    read: |config, _| Ok(Box::new(Sbr::read(config)?)),
    hints: |config| Hints {
        source_tables: read_tables(config).ok(),
        ..Hints::of(config)
    },
};

pub const KEYS: &[&str] = &["addSourceHints", "gateways", "table"];

/// What the kernel gives an IPv6 route that is added with none.
const USUAL_IPV6_METRIC: u32 = 1024;

struct Sbr {
    /// With one named, the routes are IPAM's to put there, and it adds only the rules.
    tables: Tables,
    /// For the tables' default routes. At most one of each family.
    gateways: Vec<IpAddr>,
    /// Whether the main table keeps the routes to the interface's subnets.
    keeps_subnets: bool,
}

impl Sbr {
    fn read(config: &Config) -> Result<Self> {
        let field = config.get("gateways");
        let gateways =
            field.each(|one| one.address()?.ok_or_else(|| one.invalid("an IP address")))?;
        let count = |family: Family| gateways.iter().filter(|&&one| family.has(one)).count();
        if Family::BOTH.into_iter().any(|family| count(family) > 1) {
            return Err(field.invalid("at most one address of each family"));
        }
        Ok(Self {
            tables: read_tables(config)?,
            gateways,
            keeps_subnets: config.get("addSourceHints").flag()?,
        })
    }

    /// Through the listed gateway, or else as in the main table, or else through the address's own gateway.
    fn set_default_route(&self, routing: &mut PolicyRouting, ip: &IpConfig, table: u32) {
        let family = Family::of(ip.address.ip());
        let is_default = |route: &Route| {
            let usual = (family == Family::V6).then_some(USUAL_IPV6_METRIC);
            route.destination == family.everything() && [None, usual].contains(&route.priority)
        };
        let through = |gateway| Route::to(family.everything(), Some(gateway));
        let mut defaults = routes_for(ip, &routing.moved);
        defaults.retain(is_default);
        match self.gateways.iter().find(|&&one| family.has(one)) {
            Some(&listed) => defaults = vec![through(listed)],
            None if defaults.is_empty() => defaults.extend(ip.gateway.map(through)),
            None => {}
        }
        let defaults = Vec::from_iter(defaults.iter().map(|route| route.in_table(table)));
        routing
            .routes
            .retain(|one| one.table() != table || !is_default(one) || defaults.contains(one));
        for route in defaults {
            if !routing.routes.contains(&route) {
                routing.routes.push(route);
            }
        }
    }
}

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
            .policy_routing
            .as_ref()
            .filter(|_| self.tables == Tables::Any);
        let mut routing = recorded.cloned().unwrap_or_default();
        let kept = routing
            .routes
            .extract_if(.., |route| route.table() == MAIN_TABLE);
        routing.moved.extend(kept);
        for ip in previous.ips_of(ifname) {
            let source = ip.address.ip();
            match self.tables {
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
        for ip in previous
            .ips_of(ifname)
            .filter(|_| self.tables == Tables::Any)
        {
            let rule = routing
                .rules
                .iter()
                .find(|one| one.source == Some(ip.address.ip()));
            if let Some(table) = rule.map(|rule| rule.table) {
                self.set_default_route(&mut routing, ip, table);
            }
            if self.keeps_subnets {
                keep_subnet(&mut routing, ip);
            }
        }
        let has_any = !routing.rules.is_empty();
        Ok(Vec::from_iter(
            has_any.then_some(Edit::RouteByPolicy(routing)),
        ))
    }
}

/// Gives an address the first free table, or takes over the one that the reference plugin gave it.
fn add_table(routing: &mut PolicyRouting, ip: &IpConfig, facts: &Facts) -> Result<()> {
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

/// Those of the main table that are about the address's subnet or about none.
fn routes_for(ip: &IpConfig, main: &[Route]) -> Vec<Route> {
    let fits = |route: &Route| match (route.source, route.gateway) {
        (None, None) => true,
        (source, gateway) => {
            (source.into_iter().chain(gateway)).any(|one| ip.address.contains(one))
        }
    };
    main.iter().copied().filter(fits).collect()
}

/// The main table keeps the route to the address's subnet, and any by which that reaches its gateway.
fn keep_subnet(routing: &mut PolicyRouting, ip: &IpConfig) {
    let is_kept = |route: &mut Route| {
        let leads_to_gateway = ip.gateway.map(Into::into) == Some(route.destination);
        leads_to_gateway || route.destination == subnet_of(ip.address)
    };
    routing.routes.extend(routing.moved.extract_if(.., is_kept));
}
