//! What others have set on a host that keeps a sound attachment's traffic from flowing. That is not
//! ours to undo, and a runtime could do nothing about it, so only the operator is told.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use engine::attachment::{ends, liveness};
use engine::resources::has_route_to;
use engine::{Host, Result};
use ipnetwork::IpNetwork;
use kernel::{Family, Rejection, subnet_of};
use model::{Part, Record};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// A route takes packets for a container elsewhere than to its link on the host.
    Route {
        subnet: IpNetwork,
        gateway_link: String,
        /// `None` if the route rejects them.
        taken_to: Option<String>,
        rejection: Option<Rejection>,
    },
    /// Another plugin's route to a container has gone.
    NoRoute { address: IpAddr, link: String },
    /// IPv4 forwarding is on for the host, and off for this link.
    NoForwarding { link: String },
    /// A port is published on an address that the host no longer has.
    HostIp { address: IpAddr, port: u16 },
}

pub fn obstacles(host: &Host, record: &Record) -> Result<Vec<Obstacle>> {
    let mut obstacles = at_the_gateway(host, record)?;
    obstacles.extend(to_a_foreign_veth(host, record)?);
    let ports = record.host_ports().filter(|port| !port.is_wildcard());
    for (address, port) in BTreeMap::from_iter(ports.map(|port| (port.address, port.port))) {
        if !host
            .socket
            .next_hop(address, None)?
            .is_some_and(|hop| hop.is_local)
        {
            obstacles.push(Obstacle::HostIp { address, port });
        }
    }
    Ok(obstacles)
}

/// A plugin such as Calico's gives each container a route. Without it, packets leave by the default one.
fn to_a_foreign_veth(host: &Host, record: &Record) -> Result<Vec<Obstacle>> {
    let mut obstacles = Vec::new();
    if !record.makes_interface()
        && let Some(namespace) = liveness::namespace_of(host, record)?
        && let Some(end) = ends::outer_end(host, &namespace, &record.id.ifname)?
            .filter(|end| end.master.is_none())
        // A veth that is only lent to the container needs no route.
        && (record.has(Part::Ports) || record.final_result().is_some_and(|last| last.result.interfaces.iter().any(|one| one.name == end.name)))
    {
        for address in record.addresses() {
            if (host.socket.next_hop(address, None)?).is_none_or(|hop| hop.route.prefix() == 0) {
                let link = end.name.clone();
                obstacles.push(Obstacle::NoRoute { address, link });
            }
        }
    }
    Ok(obstacles)
}

fn at_the_gateway(host: &Host, record: &Record) -> Result<Vec<Obstacle>> {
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
                rejection: socket.rejection_of(address.ip())?,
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

impl Obstacle {
    /// A floating address is on another host for much of the time, and rightly so.
    pub fn is_in_the_way(&self) -> bool {
        !matches!(self, Self::HostIp { .. })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Route {
                subnet,
                gateway_link,
                taken_to: Some(link),
                ..
            } => {
                write!(
                    f,
                    "another route takes packets for {subnet} to {link}, and not to {gateway_link}"
                )
            }
            Self::Route {
                subnet,
                rejection: Some(rejection),
                ..
            } => write!(f, "for {subnet}, {rejection}"),
            Self::NoRoute { address, link } => write!(f, "no route leads {address} to {link}"),
            Self::HostIp { address, port } => write!(
                f,
                "the port {port} is published on {address}, which the host no longer has"
            ),
            Self::Route {
                subnet,
                gateway_link,
                ..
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
