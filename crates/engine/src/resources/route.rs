//! Routes through a link.

use ipnetwork::IpNetwork;
use kernel::{Family, Link, Precedence, Route, subnet_of};
use model::{Difference, LinkId, Mode, Problem};

use super::{Found, Kernel, refusal};
use crate::{Host, Result};

pub(super) fn observe(kernel: &mut Kernel, id: &LinkId) -> Result<()> {
    let Some(found) = kernel.found(id) else {
        return Ok(());
    };
    let mut routes = Vec::new();
    for family in found.wanted.families() {
        match subnets_by_lookup(kernel, id, &found, family)? {
            Some(subnets) => routes.extend(subnets),
            None => routes.extend(found.socket.routes(found.link, family)?),
        }
    }
    kernel.observed.routes.insert(id.clone(), routes);
    Ok(())
}

/// A look-up is quick, and a listing grows with the host's routes. So where a link on the host needs
/// only the routes to its subnets, they count as there if the container is reached through it.
fn subnets_by_lookup(
    kernel: &Kernel,
    id: &LinkId,
    found: &Found,
    family: Family,
) -> Result<Option<Vec<Route>>> {
    if id.is_in_container() || !found.wanted.routes.is_empty() {
        return Ok(None);
    }
    let served = kernel.spec.container_addresses();
    let mut routes = Vec::new();
    for network in found.wanted.networks().filter(|one| family.has(one.ip())) {
        let Some(&address) = served.iter().find(|&&one| network.contains(one)) else {
            return Ok(None);
        };
        if found.socket.way_to(address)? != Some(found.link.index) {
            return Ok(None);
        }
        routes.push(Route::to(subnet_of(network), None));
    }
    Ok(Some(routes))
}

pub(super) fn correct(kernel: &Kernel, found: &Found, difference: &Difference) -> Result<()> {
    // Of two networks' default routes the later ADD's wins, as under the reference. A repair takes
    // nothing over.
    let precedence = match kernel.options.mode {
        Mode::Add => Precedence::First,
        Mode::Repair | Mode::Check => Precedence::Last,
    };
    match &difference.problem {
        Problem::SubnetRouteMissing(address) => {
            Ok(found.socket.add_subnet_route(found.link, *address)?)
        }
        Problem::RouteMissing(route) => {
            Ok(found.socket.add_route(found.link, route, precedence)?)
        }
        _ => Err(refusal(difference)),
    }
}

/// Whether any table has a route through `link` to the subnet of `address`.
pub(crate) fn has_route_to(host: &Host, link: &Link, address: IpNetwork) -> Result<bool> {
    let routes = host.socket.routes(link, Family::of(address.ip()))?;
    Ok(routes
        .iter()
        .any(|route| route.destination == subnet_of(address)))
}
