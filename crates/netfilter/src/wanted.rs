//! What an attachment asks of the firewall.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use cni::LinkName;
use ipnetwork::IpNetwork;
use kernel::Family;
use serde::{Deserialize, Serialize};

use crate::ChainName;

/// The two implementations of iptables. Each has rules of its own, and a packet must pass both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Flavour {
    Nft,
    Legacy,
}

/// Where NAT rules go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    Nftables,
    Iptables(Flavour),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    Sctp,
    Tcp,
    Udp,
}

impl Protocol {
    pub const NAMES: [(&str, Self); 3] =
        [("sctp", Self::Sctp), ("tcp", Self::Tcp), ("udp", Self::Udp)];

    pub(crate) fn number(self) -> u8 {
        match self {
            Self::Sctp => 132,
            Self::Tcp => 6,
            Self::Udp => 17,
        }
    }

    pub(crate) fn from_number(number: u8) -> Option<Self> {
        Self::NAMES
            .into_iter()
            .map(|(_, protocol)| protocol)
            .find(|protocol| protocol.number() == number)
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::NAMES
            .into_iter()
            .find(|&(known, _)| known == name)
            .map(|(_, protocol)| protocol)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            Self::NAMES
                .iter()
                .find(|(_, protocol)| protocol == self)
                .map_or("", |(name, _)| name),
        )
    }
}

/// One entry of `portMappings`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub protocol: Protocol,
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub container_port: u16,
}

impl Mapping {
    /// Narrows it to the families in which its port is not `taken`, and takes those. Returns false if
    /// there are none.
    pub fn take_free_ports(&mut self, taken: &mut HashSet<HostPort>) -> bool {
        let ports = Family::BOTH
            .into_iter()
            .filter_map(|family| self.host_port_in(family));
        let free = Vec::from_iter(ports.filter(|&port| taken.insert(port)));
        if let [port] = free.as_slice() {
            self.host_ip = Some(port.address);
        }
        !free.is_empty()
    }

    /// The port that this takes in one family; none if its `hostIP` is of the other.
    pub fn host_port_in(&self, family: Family) -> Option<HostPort> {
        let address = self.host_ip.unwrap_or(family.everything().ip());
        family.has(address).then_some(HostPort {
            protocol: self.protocol,
            port: self.host_port,
            address,
        })
    }
}

/// A port of the host, which one attachment at a time can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPort {
    pub protocol: Protocol,
    pub port: u16,
    /// All zeros for every local address of its family.
    pub address: IpAddr,
}

impl HostPort {
    pub fn family(&self) -> Family {
        Family::of(self.address)
    }

    pub fn is_wildcard(&self) -> bool {
        self.address.is_unspecified()
    }

    /// The same port on every address.
    pub fn widened(self) -> Self {
        Self {
            address: self.family().everything().ip(),
            ..self
        }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{}",
            SocketAddr::new(self.address, self.port),
            self.protocol
        )
    }
}

/// Which connections to a published port get the host's address as their source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Snat {
    Never,
    /// From localhost and from the container's subnet, whose replies would not pass the host.
    Hairpin,
    Always,
}

/// How the iptables back end marks packets for [`Snat`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MasqueradeMark {
    Bit(u8),
    Chain(ChainName),
}

/// A container's published ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortMappings {
    pub backend: Backend,
    /// The container's address in each family.
    pub targets: Vec<IpNetwork>,
    pub mappings: Vec<Mapping>,
    pub snat: Snat,
    pub mark: MasqueradeMark,
    /// Further matches, in the back end's own words.
    pub conditions_v4: Vec<String>,
    pub conditions_v6: Vec<String>,
}

impl PortMappings {
    /// Each host port that leads to `target`, with the container's end of it.
    pub(crate) fn routes_to(&self, target: IpAddr) -> impl Iterator<Item = (HostPort, SocketAddr)> {
        self.mappings.iter().filter_map(move |mapping| {
            Some((
                mapping.host_port_in(Family::of(target))?,
                SocketAddr::new(target, mapping.container_port),
            ))
        })
    }

    /// Each host port, with where it leads.
    pub fn routes(&self) -> impl Iterator<Item = (HostPort, SocketAddr)> {
        self.targets
            .iter()
            .flat_map(|target| self.routes_to(target.ip()))
    }

    /// The container's ports to which connections are forwarded, in order.
    pub(crate) fn forwarded_to(&self) -> BTreeSet<(IpAddr, Protocol, u16)> {
        let routes = self
            .routes()
            .filter(|(port, _)| !port.address.is_loopback());
        (routes.map(|(port, to)| (to.ip(), port.protocol, to.port()))).collect()
    }

    pub fn has_conditions(&self) -> bool {
        !(self.conditions_v4.is_empty() && self.conditions_v6.is_empty())
    }

    /// Gives up the host ports that `other` has. A mapping may keep one of its families.
    pub fn yield_to(&mut self, other: &Self) {
        let mut taken = HashSet::from_iter(other.routes().map(|(port, _)| port));
        (self.mappings).retain_mut(|mapping| mapping.take_free_ports(&mut taken));
    }

    pub fn conditions(&self, family: Family) -> &[String] {
        family.pick(&self.conditions_v4, &self.conditions_v6)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IngressPolicy {
    Open,
    SameBridge,
    Isolated,
}

/// The way through one flavour of iptables' FORWARD chain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Passage {
    pub flavour: Flavour,
    /// Subnets for which Nomad had an accept rule in the admin chain.
    pub admin_accepts: Vec<IpNetwork>,
}

/// A container's permission to have its traffic forwarded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forwarding {
    pub addresses: Vec<IpAddr>,
    /// With a zone, firewalld admits the addresses and `passages` serve only `policy`.
    pub zone: Option<String>,
    pub admin_chain: ChainName,
    pub passages: Vec<Passage>,
    pub bridge: Option<LinkName>,
    pub policy: IngressPolicy,
    /// Whether `passages` also let in new connections to the container's published ports.
    pub admits_published: bool,
}
