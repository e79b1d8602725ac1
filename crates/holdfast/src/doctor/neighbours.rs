//! What other software on the host has set up since a container's ADD: routes and sysctls.

use std::collections::BTreeSet;

use anyhow::Result;
use engine::Host;
use kernel::program::quoted;
use ops::Obstacle;

use super::{Finding, Severity};
use crate::inventory::Inventory;

pub(super) fn check(host: &Host, inventory: &Inventory) -> Result<Vec<Finding>> {
    let mut obstacles = BTreeSet::new();
    for attachment in inventory.running() {
        obstacles.extend(ops::obstacles(host, &attachment.record)?);
    }
    Ok(obstacles.iter().map(in_the_way).collect())
}

fn in_the_way(obstacle: &Obstacle) -> Finding {
    match obstacle {
        Obstacle::Route { subnet, .. } => Finding {
            severity: Severity::Error,
            kind: "route",
            summary: format!("the host does not reach its containers in {subnet}"),
            details: vec![obstacle.to_string()],
            cause: "a route that is not Holdfast's, such as a VPN's, overlaps the subnet",
            fix: format!(
                "find it with `ip route show table all match {subnet}` and `ip rule`; narrow it, \
                 or give the network another subnet"
            ),
        },
        Obstacle::NoRoute { address, link } => Finding {
            severity: Severity::Error,
            kind: "route",
            summary: format!("the host does not reach the container at {address}"),
            details: vec![obstacle.to_string()],
            cause: "the route that another plugin, or its agent, made for it has gone",
            fix: format!(
                "see that the agent runs, or: ip route add {address} dev {}",
                quoted(link)
            ),
        },
        Obstacle::HostIp { address, .. } => Finding {
            severity: Severity::Warning,
            kind: "host-ip",
            summary: format!("no client reaches the ports on {address}"),
            details: vec![obstacle.to_string()],
            cause: "the address has left the host, as when a lease changes or a floating one moves",
            fix: format!(
                "give it back, or have the runtime publish them anew: `holdfast why` on {address} and the port says how"
            ),
        },
        Obstacle::NoForwarding { link } => Finding {
            severity: Severity::Error,
            kind: "forwarding",
            summary: format!("containers on {link} reach nothing beyond the host"),
            details: vec![obstacle.to_string()],
            cause: "forwarding is on for the host, but has been turned off for that link",
            fix: format!(
                "unless that is meant, sysctl -w {}",
                quoted(&format!("net/ipv4/conf/{link}/forwarding=1"))
            ),
        },
    }
}
