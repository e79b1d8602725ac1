//! Who may hold a host port, by the rules of the design and what the runtimes have seen.
//!
//! The newest claim of a live attachment holds the port, and a claim with `hostIP` keeps that
//! address against those without. A claim is made at some moment during its ADD, so of two whose
//! ADDs overlapped, either may be the newer. That is so among one scheduler's containers. Any other
//! pair is decided by who was listening, which a round does not follow.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use holdfast_integration::{HOST_V4, HOST_V6, LOCALHOST};

use crate::random::Random;

const PORTS: [u16; 3] = [8080, 8081, 8082];
const ADDRESSES: [IpAddr; 3] = [HOST_V4, HOST_V6, LOCALHOST];

/// Everywhere that a client may knock.
pub fn endpoints() -> impl Iterator<Item = SocketAddr> {
    let on_each_address = |port| ADDRESSES.map(|address| SocketAddr::new(address, port));
    PORTS.into_iter().flat_map(on_each_address)
}

/// A host port, over TCP and UDP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mapping {
    pub port: u16,
    pub host_ip: Option<IpAddr>,
}

impl Mapping {
    /// What a new container asks for.
    pub fn draw(random: &mut Random) -> BTreeSet<Self> {
        let mut mappings = BTreeSet::new();
        for port in PORTS {
            if random.percent(35) {
                let host_ip = random.percent(20).then_some(HOST_V4);
                mappings.insert(Self { port, host_ip });
            }
        }
        mappings
    }
}

/// One mapping of a container whose namespace lives.
#[derive(Clone)]
pub struct Claim {
    /// The name with which the container answers.
    pub server: String,
    pub mapping: Mapping,
    pub has_ipv6: bool,
    pub is_scheduled: bool,
    /// It was made no earlier than this.
    pub earliest: Instant,
    pub latest: Instant,
    /// False if a call was cut short or the container was abandoned. The claim may then be gone,
    /// or stand and lead to nothing.
    pub is_certain: bool,
}

impl Claim {
    pub fn covers(&self, endpoint: SocketAddr) -> bool {
        let Mapping { port, host_ip } = self.mapping;
        let wildcard_covers = endpoint.is_ipv4() || self.has_ipv6;
        port == endpoint.port() && host_ip.map_or(wildcard_covers, |ip| ip == endpoint.ip())
    }

    fn surely_beats(&self, other: &Self) -> bool {
        self.is_certain
            && match (self.mapping.host_ip, other.mapping.host_ip) {
                (Some(_), None) => true,
                (None, Some(_)) => false,
                _ => self.is_scheduled && other.is_scheduled && self.earliest > other.latest,
            }
    }
}

/// Where one endpoint may lead.
#[derive(Debug, PartialEq)]
pub struct Allowed {
    pub servers: BTreeSet<String>,
    pub nowhere: bool,
}

impl Allowed {
    /// To the rightful holder, or any that could be it.
    pub fn holders(claims: &[Claim], endpoint: SocketAddr) -> Self {
        let rivals = || claims.iter().filter(|claim| claim.covers(endpoint));
        let is_unbeaten = |claim: &&Claim| !rivals().any(|rival| rival.surely_beats(claim));
        let holders: Vec<_> = rivals().filter(is_unbeaten).collect();
        Self {
            servers: holders.iter().map(|claim| claim.server.clone()).collect(),
            nowhere: holders.is_empty() || holders.iter().any(|claim| !claim.is_certain),
        }
    }

    /// To any container that has asked for it, or nowhere: for a port that may not have been
    /// handed over yet.
    pub fn claimants(claims: &[Claim], endpoint: SocketAddr) -> Self {
        let rivals = claims.iter().filter(|claim| claim.covers(endpoint));
        Self {
            servers: rivals.map(|claim| claim.server.clone()).collect(),
            nowhere: true,
        }
    }

    pub fn nowhere() -> Self {
        Self {
            servers: BTreeSet::new(),
            nowhere: true,
        }
    }

    pub fn only(server: &str) -> Self {
        Self {
            servers: [server.to_owned()].into(),
            nowhere: false,
        }
    }

    pub fn admits(&self, server: Option<&str>) -> bool {
        server.map_or(self.nowhere, |server| self.servers.contains(server))
    }
}

/// Where a container stands on all of its ports together.
#[derive(Debug, PartialEq)]
pub enum Standing {
    HoldsAll,
    Waits,
    Unknown,
}

impl Standing {
    pub fn of(server: &str, claims: &[Claim]) -> Self {
        let mut standing = Self::HoldsAll;
        for claim in claims.iter().filter(|claim| claim.server == server) {
            let covered = endpoints().filter(|&endpoint| claim.covers(endpoint));
            let allowed: Vec<_> = covered.map(|e| Allowed::holders(claims, e)).collect();
            if allowed.iter().all(|one| !one.admits(Some(server))) {
                return Self::Waits;
            }
            if allowed.iter().any(|one| *one != Allowed::only(server)) {
                standing = Self::Unknown;
            }
        }
        standing
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;
    use std::sync::LazyLock;
    use std::time::Duration;

    use super::*;

    /// A certain claim on every address, by an ADD that ran during these seconds.
    fn claim(server: &str, seconds: Range<u64>) -> Claim {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        Claim {
            server: server.to_owned(),
            mapping: Mapping {
                port: 8080,
                host_ip: None,
            },
            has_ipv6: false,
            is_scheduled: true,
            earliest: *START + Duration::from_secs(seconds.start),
            latest: *START + Duration::from_secs(seconds.end),
            is_certain: true,
        }
    }

    fn holders(claims: &[Claim], address: IpAddr) -> Vec<String> {
        let allowed = Allowed::holders(claims, (address, 8080).into());
        let nowhere = allowed.nowhere.then(|| "nowhere".to_owned());
        allowed.servers.into_iter().chain(nowhere).collect()
    }

    #[test]
    fn of_overlapping_adds_either_may_hold_the_port_but_no_earlier_one() {
        let claims = [claim("a", 0..1), claim("b", 2..5), claim("c", 3..4)];
        assert_eq!(holders(&claims, HOST_V4), ["b", "c"]);
        assert_eq!(holders(&claims, HOST_V6), ["nowhere"]);
        assert_eq!(Standing::of("a", &claims), Standing::Waits);
        assert_eq!(Standing::of("b", &claims), Standing::Unknown);
        assert_eq!(Standing::of("b", &claims[..2]), Standing::HoldsAll);
    }

    #[test]
    fn an_uncertain_claim_excuses_a_dead_port_only_while_it_may_be_the_newest() {
        let mut claims = [claim("a", 0..1), claim("b", 2..3), claim("c", 4..5)];
        claims[1].is_certain = false;
        assert_eq!(holders(&claims[..2], HOST_V4), ["a", "b", "nowhere"]);
        assert_eq!(holders(&claims, HOST_V4), ["c"]);
    }

    #[test]
    fn a_host_ip_claim_keeps_its_address_and_no_other() {
        let mut claims = [claim("a", 0..1), claim("b", 2..3)];
        claims[0].mapping.host_ip = Some(HOST_V4);
        assert_eq!(holders(&claims, HOST_V4), ["a"]);
        assert_eq!(holders(&claims, LOCALHOST), ["b"]);
    }
}
