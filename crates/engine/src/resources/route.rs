//! Routes through a link, and the rules that choose their table.

use ipnetwork::IpNetwork;
use kernel::{Family, Link, MAIN_TABLE, Precedence, Route, subnet_of};
use model::{Difference, LinkId, Mode, Problem};

use super::{Found, Kernel, refusal};
use crate::{Host, Result};

pub(super) fn observe(kernel: &mut Kernel, id: &LinkId) -> Result<()> {
    let Some(found) = kernel.found(id) else {
        return Ok(());
    };
    let mut routes = Vec::new();
    for family in found.wanted.families() {
        match by_lookup(kernel, id, &found, family)? {
            Some(reached) => routes.extend(reached),
            None => routes.extend(found.socket.routes(found.link, family)?),
        }
    }
    let usual = [MAIN_TABLE, libc::RT_TABLE_LOCAL.into()];
    if id.is_in_container() && routes.iter().any(|one| !usual.contains(&one.table())) {
        kernel.observed.routing_rules = found.socket.routing_rules()?;
    }
    kernel.observed.routes.insert(id.clone(), routes);
    Ok(())
}

pub(super) fn observe_source_routing(kernel: &mut Kernel) -> Result<()> {
    let Some((socket, link)) = kernel.reach(&LinkId::Container) else {
        return Ok(());
    };
    let mut routes = socket.routes(link, Family::V4)?;
    routes.extend(socket.routes(link, Family::V6)?);
    kernel.observed.routing_rules = socket.routing_rules()?;
    kernel.observed.routes.insert(LinkId::Container, routes);
    Ok(())
}

/// A look-up is quick, and a listing grows with the host's routes. So where a link on the host needs
/// only routes to the container or its subnets, they count as there if it is reached through that link.
fn by_lookup(
    kernel: &Kernel,
    id: &LinkId,
    found: &Found,
    family: Family,
) -> Result<Option<Vec<Route>>> {
    if id.is_in_container() {
        return Ok(None);
    }
    let subnets = found
        .wanted
        .networks()
        .filter(|&one| one != one.ip().into());
    let subnets = subnets.map(|network| Route::to(subnet_of(network), None));
    let mut routes = Vec::from_iter(subnets.chain(found.wanted.routes.iter().copied()));
    routes.retain(|route| family.has(route.destination.ip()));
    let served = kernel.spec.container_addresses();
    for route in &routes {
        let Some(&address) = served.iter().find(|&&one| route.destination.contains(one)) else {
            return Ok(None);
        };
        if found.socket.way_to(address)? != Some(found.link.index) {
            return Ok(None);
        }
    }
    Ok(Some(routes))
}

pub(super) fn correct(kernel: &Kernel, id: &LinkId, difference: &Difference) -> Result<()> {
    let (socket, link) = kernel.reach(id).ok_or_else(|| refusal(difference))?;
    // Of two networks' default routes the later ADD's wins, as under the reference. A repair takes
    // nothing over.
    let precedence = match kernel.options.mode {
        Mode::Add => Precedence::First,
        Mode::Repair | Mode::Check => Precedence::Last,
    };
    match &difference.problem {
        Problem::SubnetRouteMissing(address) => socket.add_subnet_route(link, *address)?,
        Problem::RouteMissing(route) => {
            // An IPv6 route outlasts the address that was its source, and would be in the way.
            let source = None;
            let twin = Route { source, ..*route };
            let mut present = kernel.observed.routes.get(id).into_iter().flatten();
            if let Some(twin) = present.find(|one| one.source.is_none() && twin.is_met_by(one)) {
                socket.remove_route(link, twin)?;
            }
            socket.add_route(link, route, precedence)?
        }
        Problem::StrayRoute(route) => socket.remove_route(link, route)?,
        Problem::RoutingRuleMissing(rule) => socket.add_routing_rule(rule)?,
        _ => return Err(refusal(difference)),
    }
    Ok(())
}

/// Whether any table has a route through `link` to the subnet of `address`.
pub(crate) fn has_route_to(host: &Host, link: &Link, address: IpNetwork) -> Result<bool> {
    let routes = host.socket.routes(link, Family::of(address.ip()))?;
    Ok(routes
        .iter()
        .any(|route| route.destination == subnet_of(address)))
}
