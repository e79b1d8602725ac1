//! The addresses and routes inside the container.

use kernel::sysctl::Setting;
use kernel::{Family, Link, Namespace, Precedence, Route, subnet_of};

use super::Interface;
use crate::Result;
use crate::pass::{Aim, Pass};

const SCOPE_LINK: u8 = 253;

impl Interface {
    pub(super) fn reconcile_addressing(
        &self,
        pass: &mut Pass,
        namespace: &Namespace,
        inside: &Link,
    ) -> Result<()> {
        let (stack, name) = (namespace.route_socket(), &inside.name);
        // Of two networks' default routes the later ADD's wins, as under the reference. A repair
        // takes nothing over.
        let precedence = match pass.aim {
            Aim::Add => Precedence::First,
            Aim::Repair | Aim::Observe => Precedence::Last,
        };
        // A route of one family may lead through a gateway of the other, so all addresses come
        // first.
        for family in self.families() {
            let present = stack.addresses_on(inside, family)?;
            for address in self
                .ips
                .iter()
                .map(|ip| ip.address)
                .filter(|address| family.has(address.ip()))
            {
                if !present.contains(&address)
                    && pass.mend(format!("the address {address} is missing from {name}"))
                {
                    if family == Family::V6 {
                        namespace.configure(&ipv6_settings(name))?;
                    }
                    stack.add_address(inside, address, self.settings.detect_duplicates)?;
                }
            }
        }
        for family in Family::BOTH {
            let wanted = self.routes_in(family);
            if wanted.is_empty() && self.families().all(|other| other != family) {
                continue;
            }
            let present = stack.routes(inside, family)?;
            // The kernel adds these with the address. Plugins such as sbr move them to another
            // table.
            let subnets = self
                .ips
                .iter()
                .filter(|ip| family.has(ip.address.ip()) && ip.address != ip.address.ip().into());
            let subnets = subnets
                .map(|ip| subnet_of(ip.address))
                .filter(|&subnet| present.iter().all(|route| route.destination != subnet));
            let to_subnets = subnets.map(|subnet| Route {
                scope: Some(SCOPE_LINK),
                ..Route::to(subnet, None)
            });
            let unmet = wanted
                .into_iter()
                .filter(|route| !present.iter().any(|actual| route.is_met_by(actual)));
            for route in to_subnets.chain(unmet) {
                if pass.mend(format!("the route to {route} is missing from {name}")) {
                    stack.add_route(inside, &route, precedence)?;
                }
            }
        }
        Ok(())
    }

    /// A route without a gateway goes through the family's first, unless its scope says that it
    /// needs none.
    fn routes_in(&self, family: Family) -> Vec<Route> {
        let first = self
            .ips
            .iter()
            .filter_map(|ip| ip.gateway)
            .find(|&gateway| family.has(gateway));
        let complete = |route: &Route| {
            let direct = route.scope.is_some_and(|scope| scope >= SCOPE_LINK);
            Route {
                gateway: route.gateway.or(first.filter(|_| !direct)),
                ..*route
            }
        };
        self.routes
            .iter()
            .filter(|route| family.has(route.destination.ip()))
            .map(complete)
            .collect()
    }
}

/// Docker turns IPv6 off in the namespaces that it makes.
fn ipv6_settings(link: &str) -> [Setting; 4] {
    let settings = [
        ("lo", "disable_ipv6", false),
        (link, "disable_ipv6", false),
        (link, "keep_addr_on_down", true),
        (link, "ndisc_notify", true),
    ];
    settings.map(|(link, name, on)| Setting::of_link(Family::V6, link, name, on))
}
