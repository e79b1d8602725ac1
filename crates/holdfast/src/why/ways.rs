//! Which published ports a target means, and at which address a client would dial each.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use cni::AttachmentId;
use kernel::Family;
use netfilter::{HostPort, Protocol};

use super::facts::HostFacts;
use super::target::Port;
use crate::inventory::Inventory;

/// One attachment's claim to one host port.
#[derive(Clone, Debug)]
pub struct Claim {
    pub id: AttachmentId,
    pub port: HostPort,
    pub server: SocketAddr,
    pub is_running: bool,
    pub has_conditions: bool,
    /// Who holds the port instead.
    pub waits_for: Option<String>,
}

impl Claim {
    /// Newest first, by when each first asked for its ports. That decides between one container's
    /// attachments, and after an adoption or a repeated ADD it is not the inventory's order.
    pub fn all(inventory: &Inventory) -> Vec<Self> {
        let mut attachments = Vec::from_iter(&inventory.attachments);
        attachments.sort_by_key(|one| {
            let (claimed, added) = (one.record.claimed, one.record.placement.added);
            Reverse((claimed.map_or(added, |times| times.first), one.id()))
        });
        let mut claims = Vec::new();
        for attachment in attachments {
            let all = attachment.record.ports();
            let routes = all
                .iter()
                .flat_map(|ports| ports.routes().map(move |route| (ports, route)));
            claims.extend(routes.map(|(ports, (port, server))| {
                let wait = attachment
                    .waits
                    .iter()
                    .find(|(_, ports)| ports.contains(&port));
                Self {
                    id: attachment.id().clone(),
                    port,
                    server,
                    is_running: attachment.standing.should_work(),
                    has_conditions: !ports.conditions(port.family()).is_empty(),
                    waits_for: wait.map(|(by, _)| by.clone().unwrap_or("another container".into())),
                }
            }));
        }
        claims
    }

    pub fn holds(&self) -> bool {
        self.is_running && self.waits_for.is_none()
    }
}

#[derive(Clone, Debug)]
pub struct Way {
    pub claim: Claim,
    /// The address that the operator named, or else the claim's, which may be a wildcard.
    pub asked: IpAddr,
    /// `None` if the host has no address that leads there.
    pub dialled: Option<SocketAddr>,
    /// The addresses on which other claims hold this port.
    pub taken: Vec<IpAddr>,
    /// The other containers that wait for this port.
    pub waiting: Vec<AttachmentId>,
}

impl Way {
    pub fn new(claim: &Claim, named: Option<IpAddr>, all: &[Claim], host: &HostFacts) -> Self {
        let (port, family) = (claim.port, claim.port.family());
        let others = all
            .iter()
            .filter(|one| one.is_running && one.port.widened() == port.widened());
        let taken: Vec<_> = (others.clone())
            .filter(|one| one.holds() && one.port != port && !one.port.is_wildcard())
            .map(|one| one.port.address)
            .collect();
        let waiting = others.filter(|one| one.port == port && one.id != claim.id && !one.holds());
        let asked = named.unwrap_or(port.address);
        let address = if asked.is_unspecified() {
            let localhost = (family == Family::V4).then_some(Ipv4Addr::LOCALHOST.into());
            let mut addresses = host.public_addresses(family).chain(localhost);
            addresses.find(|address| !taken.contains(address))
        } else {
            Some(asked)
        };
        Self {
            claim: claim.clone(),
            asked,
            dialled: address.map(|address| SocketAddr::new(address, port.port)),
            waiting: waiting.map(|one| one.id.clone()).collect(),
            taken,
        }
    }

    /// A port with no protocol is TCP's, unless only another protocol's is published.
    pub fn to_port(wanted: Port, all: &[Claim], host: &HostFacts) -> Vec<Self> {
        let fits = |claim: &&Claim| {
            let port = claim.port;
            port.port == wanted.number
                && wanted
                    .protocol
                    .is_none_or(|protocol| protocol == port.protocol)
                && wanted.address.is_none_or(|address| {
                    port.address == address || (port.is_wildcard() && port.family().has(address))
                })
        };
        let mut claims: Vec<_> = all.iter().filter(fits).collect();
        prefer(&mut claims, |one| one.is_running);
        prefer(&mut claims, |one| one.holds());
        prefer(&mut claims, |one| one.port.protocol == Protocol::Tcp);
        if wanted.address.is_some() {
            prefer(&mut claims, |one| !one.port.is_wildcard());
        }
        // Of one container's attachments, the first holds the port and the rest stand by.
        claims.reverse();
        claims.sort_by_key(|claim| claim.port);
        claims.dedup_by_key(|claim| claim.port);
        let way = |claim| Self::new(claim, wanted.address, all, host);
        claims.into_iter().map(way).collect()
    }

    pub fn to_attachment(id: &AttachmentId, all: &[Claim], host: &HostFacts) -> Vec<Self> {
        let stands_by = |claim: &Claim| {
            let mut siblings = all.iter().rev();
            let first = siblings.find(|one| {
                one.port == claim.port && one.id.container == id.container && one.is_running
            });
            first.is_some_and(|first| first.id != *id)
        };
        let claims = all
            .iter()
            .filter(|claim| claim.id == *id && !stands_by(claim));
        claims
            .map(|claim| Self::new(claim, None, all, host))
            .collect()
    }

    pub fn family(&self) -> Family {
        self.claim.port.family()
    }

    pub fn protocol(&self) -> Protocol {
        self.claim.port.protocol
    }
}

/// Keeps those that are preferred, if there are any.
fn prefer(claims: &mut Vec<&Claim>, is_preferred: impl Fn(&Claim) -> bool) {
    if claims.iter().any(|claim| is_preferred(claim)) {
        claims.retain(|claim| is_preferred(claim));
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.claim.port;
        let dialled = self
            .dialled
            .unwrap_or(SocketAddr::new(port.address, port.port));
        write!(f, "{dialled}/{} -> {}", port.protocol, self.claim.server)
    }
}

#[cfg(test)]
mod tests {
    use super::super::target::Target;
    use super::super::testing::{claim, host};
    use super::*;

    fn ways(target: &str, claims: &[Claim]) -> Vec<String> {
        let Ok(Target::Port(port)) = target.parse() else {
            panic!("{target} is no port");
        };
        let ways = Way::to_port(port, claims, &host());
        ways.iter()
            .map(|way| format!("{} {}", way.claim.id.container, way.dialled.unwrap()))
            .collect()
    }

    #[test]
    fn a_port_means_its_holder_and_not_the_dead_or_those_who_wait() {
        let (mut dead, mut waiter) = (claim("dead", "0.0.0.0"), claim("waiter", "0.0.0.0"));
        dead.is_running = false;
        waiter.waits_for = Some("web".into());
        let claims = [dead, claim("web", "0.0.0.0"), waiter];
        assert_eq!(ways("8080", &claims), ["web 192.0.2.1:8080"]);
        assert_eq!(ways("8080", &claims[..1]), ["dead 192.0.2.1:8080"]);
        assert_eq!(ways("8080/udp", &claims), [""; 0]);
    }

    #[test]
    fn a_wildcard_is_dialled_where_no_host_ip_takes_its_port() {
        let claims = [claim("any", "0.0.0.0"), claim("one", "192.0.2.1")];
        assert_eq!(
            ways("8080", &claims),
            ["any 10.1.0.1:8080", "one 192.0.2.1:8080"]
        );
        assert_eq!(ways("192.0.2.1:8080", &claims), ["one 192.0.2.1:8080"]);
        assert_eq!(ways("127.0.0.1:8080", &claims), ["any 127.0.0.1:8080"]);
    }
}
