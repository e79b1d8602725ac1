//! Routes through a link, and the rules that choose their table.

use ipnetwork::IpNetwork;
use kernel::{Family, Link, MAIN_TABLE, Precedence, Route, RoutingRule, subnet_of};
use model::{Difference, LinkId, Mode, Problem};

use super::{Found, Site, refusal};
use crate::attachment::Attachment;
use crate::error::best_effort;
use crate::{Host, Result};

pub(super) fn observe(site: &mut Site, id: &LinkId) -> Result<()> {
    let Some(found) = site.found(id) else {
        return Ok(());
    };
    let mut routes = Vec::new();
    for family in found.wanted.families() {
        match by_lookup(site, id, &found, family)? {
            Some(reached) => routes.extend(reached),
            None => routes.extend(found.socket.routes(found.link, family)?),
        }
    }
    let usual = [MAIN_TABLE, libc::RT_TABLE_LOCAL.into()];
    if id.is_in_container() && routes.iter().any(|one| !usual.contains(&one.table())) {
        site.observed.routing_rules = found.socket.routing_rules()?;
    }
    site.observed.routes.insert(id.clone(), routes);
    Ok(())
}

pub(super) fn observe_policy_routing(site: &mut Site) -> Result<()> {
    let Some((socket, link)) = site.reach(&LinkId::Container) else {
        return Ok(());
    };
    let mut routes = socket.routes(link, Family::V4)?;
    routes.extend(socket.routes(link, Family::V6)?);
    site.observed.routing_rules = socket.routing_rules()?;
    site.observed.routes.insert(LinkId::Container, routes);
    Ok(())
}

/// A look-up is quick, and a listing grows with the host's routes. So where a link on the host needs
/// only routes to the container or its subnets, they count as there if it is reached through that link.
fn by_lookup(
    site: &Site,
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
    let served = site.spec.container_addresses();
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

pub(super) fn correct(site: &Site, id: &LinkId, difference: &Difference) -> Result<()> {
    let (socket, link) = site.reach(id).ok_or_else(|| refusal(difference))?;
    // Of two networks' default routes the later ADD's wins, as under the reference. A repair takes
    // nothing over.
    let precedence = match site.options.mode {
        Mode::Add => Precedence::First,
        Mode::Repair | Mode::Check | Mode::Delete => Precedence::Last,
    };
    match &difference.problem {
        Problem::SubnetRouteMissing(address) => socket.add_subnet_route(link, *address)?,
        Problem::RouteMissing(route) => {
            // An IPv6 route outlasts the address that was its source, and would be in the way.
            let source = None;
            let twin = Route { source, ..*route };
            let mut present = site.observed.routes.get(id).into_iter().flatten();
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

pub(super) fn remove(
    site: &mut Site,
    attachment: &Attachment,
    id: &LinkId,
    routes: &[Route],
) -> Result<()> {
    let Some((socket, link)) = site.look_for(attachment, id)? else {
        return Ok(());
    };
    for family in Family::BOTH {
        let mut present = socket.routes(&link, family)?;
        // A route that names no metric has the lowest.
        present.sort_by_key(|one| one.priority);
        for route in routes {
            if let Some(place) = present.iter().position(|one| route.is_met_by(one)) {
                socket.remove_route(&link, &present.remove(place))?;
            }
        }
    }
    Ok(())
}

/// Into the main table, as far as the kernel still takes them.
pub(super) fn put_back(site: &mut Site, attachment: &Attachment, routes: &[Route]) -> Result<()> {
    let found = site.look_for(attachment, &LinkId::Container)?;
    if let Some((socket, link)) = found.filter(|(_, link)| link.up) {
        for route in routes {
            best_effort(socket.add_route(&link, route, Precedence::Last));
        }
    }
    Ok(())
}

pub(super) fn remove_rule(site: &Site, rule: &RoutingRule) -> Result<()> {
    let socket = site.socket_of(&LinkId::Container);
    Ok(socket.map_or(Ok(()), |socket| socket.remove_routing_rule(rule))?)
}

/// Whether any table has a route through `link` to the subnet of `address`.
pub fn has_route_to(host: &Host, link: &Link, address: IpNetwork) -> Result<bool> {
    let routes = host.socket.routes(link, Family::of(address.ip()))?;
    Ok(routes
        .iter()
        .any(|route| route.destination == subnet_of(address)))
}
