//! Puts a container's interface in a VRF, and its routes in that one's table.

#[cfg(test)]
mod tests;

use cni::{Code, Config, LinkName, Result};
use kernel::{MAIN_TABLE, Route, subnet_of};
use model::{Definition, Edit, Facts, Hints, LinkId, Part, Plugin, PolicyRouting, Vrf};

pub const DEFINITION: Definition = Definition {
    name: "vrf",
    part: Part::PolicyRouting,
    read: |config, _| Ok(Box::new(VrfKeys::read(config)?)),
    hints: |config| Hints {
        vrf: read_name(config).ok(),
        ..Hints::of(config)
    },
};

pub const KEYS: &[&str] = &["table", "vrfname"];

struct VrfKeys {
    name: LinkName,
    table: Option<u32>,
}

fn read_name(config: &Config) -> Result<LinkName> {
    let field = config.get("vrfname");
    field
        .parsed(LinkName::RULE, LinkName::new)?
        .ok_or_else(|| field.invalid(LinkName::RULE))
}

impl VrfKeys {
    fn read(config: &Config) -> Result<Self> {
        Ok(Self {
            name: read_name(config)?,
            table: config.get("table").positive()?,
        })
    }

    /// The listed table, or else the one that the VRF has, or else the first that no other has.
    fn table(&self, facts: &Facts) -> Result<u32> {
        let links = facts.host.links_in_container()?;
        let present = links
            .iter()
            .find(|link| link.name == *self.name)
            .and_then(|link| link.table);
        let free =
            || (1..u32::MAX).find(|&table| links.iter().all(|link| link.table != Some(table)));
        Ok(self.table.or(present).or_else(free).unwrap_or(u32::MAX))
    }
}

impl Plugin for VrfKeys {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        facts.require_previous()?;
        let vrf = Vrf {
            name: self.name.clone(),
            table: self.table(facts)?,
        };
        let recorded = facts
            .spec
            .policy_routing
            .as_ref()
            .filter(|one| one.vrf.as_ref() == Some(&vrf));
        // Once the routes have been moved, only the record knows where they were.
        if let Some(routing) = recorded {
            return Ok(vec![Edit::RouteByPolicy(PolicyRouting {
                rules: Vec::new(),
                ..routing.clone()
            })]);
        }
        if facts.host.link(&LinkId::Container)?.is_none() {
            let ifname = &facts.target.id.ifname;
            return Err(Code::OTHER.because(format_args!("the interface {ifname} is missing")));
        }
        let (mut routes, mut moved) = (Vec::new(), Vec::new());
        for route in added_routes(facts)? {
            // The reference plugin may have moved it already.
            if [MAIN_TABLE, vrf.table].contains(&route.table()) {
                moved.push(route.in_table(MAIN_TABLE));
                routes.push(route.in_table(vrf.table));
            } else {
                routes.push(route);
            }
        }
        Ok(vec![Edit::RouteByPolicy(PolicyRouting {
            rules: Vec::new(),
            routes,
            moved,
            vrf: Some(vrf),
        })])
    }
}

/// The interface loses all its routes as it joins. These are those that the kernel does not give it again.
fn added_routes(facts: &Facts) -> Result<Vec<Route>> {
    let addresses = facts.host.addresses(&LinkId::Container)?;
    let is_the_kernels = |route: &Route| {
        let to = route.destination;
        let is_of = |&own: &ipnetwork::IpNetwork| {
            let singles = [own.ip(), own.network(), own.broadcast()];
            to == subnet_of(own) || singles.iter().any(|&one| to == one.into())
        };
        route.gateway.is_none()
            && (to.ip().is_multicast() && to.is_ipv6() || addresses.iter().any(is_of))
    };
    let mut routes = facts.host.routes(&LinkId::Container)?;
    routes.retain(|route| !is_the_kernels(route));
    // A gateway must be reachable before a route can lead through it.
    routes.sort_by_key(|route| route.gateway.is_some());
    Ok(routes)
}
