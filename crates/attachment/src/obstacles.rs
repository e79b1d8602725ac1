//! What others have set on a host that keeps a sound attachment's traffic from flowing. That is not
//! ours to undo, and a runtime could do nothing about it, so only the operator is told.

use std::fmt;

use ipnetwork::IpNetwork;
use kernel::{Family, subnet_of};

use crate::{Host, Record, Result};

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

impl Host {
    pub fn obstacles(&self, record: &Record) -> Result<Vec<Obstacle>> {
        let mut obstacles = Vec::new();
        let Some(interface) = record.interface.as_ref().filter(|one| one.settings.gateway) else {
            return Ok(obstacles);
        };
        let holder = self.stack.link_named(&interface.settings.gateway_link())?;
        // In a VRF, it has routes of its own.
        let Some(holder) = holder.filter(|holder| holder.up && holder.master.is_none()) else {
            return Ok(obstacles);
        };
        for address in interface.ips.iter().map(|ip| ip.address) {
            let family = Family::of(address.ip());
            // Where our own route is missing, that is a difference, and repair sees to it.
            if self.stack.way_to(address.ip())? != Some(holder.index)
                && self.has_route_to(&holder, address)?
            {
                obstacles.push(Obstacle::Route {
                    subnet: subnet_of(address),
                    gateway_link: holder.name.clone(),
                    taken_to: self.stack.link_towards(address.ip())?.map(|link| link.name),
                });
            }
            if family == Family::V4 && !holder.forwards_ipv4 && self.stack.forwards(family)? {
                let link = holder.name.clone();
                obstacles.push(Obstacle::NoForwarding { link });
            }
        }
        obstacles.dedup();
        Ok(obstacles)
    }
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
