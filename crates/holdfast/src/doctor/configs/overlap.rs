//! A list's subnets that the host already has on another link.

use anyhow::Result;
use cni::Config;
use engine::Host;
use kernel::{Family, subnet_of};
use model::{Definition, Ipam, Wiring};

/// For the configuration of one of our plugins. Only where the host routes for the containers can
/// its other links be in the way.
pub fn find(host: &Host, definition: &Definition, config: &Config) -> Result<Vec<String>> {
    let is_gateway = config.get("isGateway").flag()? || config.get("isDefaultGateway").flag()?;
    let bridge = match (definition.hints)(config).wiring {
        Some(Wiring::Bridge(name)) if is_gateway => Some(name),
        Some(Wiring::Routed) => None,
        _ => return Ok(Vec::new()),
    };
    let plugin = (definition.read)(config, None)?;
    let Ipam::Leases(request) = plugin.ipam() else {
        return Ok(Vec::new());
    };
    // A VLAN's gateway is named after its bridge.
    let is_its_own = |link: &str| {
        let rest = bridge
            .as_ref()
            .and_then(|bridge| link.strip_prefix(&**bridge));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    let mut found = Vec::new();
    for subnet in request
        .sets
        .iter()
        .flat_map(|set| &set.0)
        .map(|range| range.subnet)
    {
        let family = Family::of(subnet.ip());
        for address in host.socket.addresses(family)? {
            let theirs = subnet_of(address.network);
            let overlaps = subnet.contains(theirs.ip()) || theirs.contains(subnet.ip());
            // ptp gives each veth the gateway's address alone.
            if overlaps
                && theirs.prefix() < family.pick(32, 128)
                && let Some(link) = host.socket.link_at(address.link)?
                && !is_its_own(&link.name)
            {
                found.push(format!("{subnet} overlaps {theirs} on {}", link.name));
            }
        }
    }
    found.dedup();
    Ok(found)
}
