//! What others have set on a host that keeps a sound attachment's traffic from flowing. That is not
//! ours to undo, and a runtime could do nothing about it, so only the operator is told.

use std::fmt;

use ipnetwork::IpNetwork;
use kernel::{Family, subnet_of};
use model::Record;

use crate::resources::has_route_to;
use crate::{Host, Result};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// A route takes packets for a container elsewhere than to its gateway's link.
    Route {
        subnet: IpNetwork,
        gateway_link: String,
        /// `None` if the route rejects them.
        taken_to: Option<String>,
    },
    /// IPv4 forwarding is on for the host, and off for this link.
    NoForwarding { link: String },
}

pub fn obstacles(host: &Host, record: &Record) -> Result<Vec<Obstacle>> {
    let (socket, spec) = (&host.socket, record.spec());
    let mut obstacles = Vec::new();
    let Some((name, _)) = spec.gateway() else {
        return Ok(obstacles);
    };
    // In a VRF, it has routes of its own.
    let Some(gateway) = socket
        .link_named(name)?
        .filter(|link| link.up && link.master.is_none())
    else {
        return Ok(obstacles);
    };
    for address in spec.container_networks() {
        // Where our own route is missing, that is a difference, and repair sees to it.
        if socket.way_to(address.ip())? != Some(gateway.index)
            && has_route_to(host, &gateway, address)?
        {
            obstacles.push(Obstacle::Route {
                subnet: subnet_of(address),
                gateway_link: gateway.name.clone(),
                taken_to: socket.link_towards(address.ip())?.map(|link| link.name),
            });
        }
        if address.is_ipv4() && !gateway.forwards_ipv4 && socket.forwards(Family::V4)? {
            let link = gateway.name.clone();
            obstacles.push(Obstacle::NoForwarding { link });
        }
    }
    obstacles.dedup();
    Ok(obstacles)
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Route {
                subnet,
                gateway_link,
                taken_to: Some(link),
            } => {
                write!(
                    f,
                    "another route takes packets for {subnet} to {link}, and not to {gateway_link}"
                )
            }
            Self::Route {
                subnet,
                gateway_link,
                taken_to: None,
            } => {
                write!(
                    f,
                    "another route keeps packets for {subnet} from {gateway_link}"
                )
            }
            Self::NoForwarding { link } => {
                write!(f, "the sysctl net.ipv4.conf.{link}.forwarding is off")
            }
        }
    }
}
