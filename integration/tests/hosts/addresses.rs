//! Who is where. The host has address 1 of each subnet, and its neighbour there has address 2.
//!
//! ```text
//! outside ──── eth0 ┐      ┌ docker0 ── docker
//!     lan ──── lan0 ┼ host ┼ a network's bridge ── containers
//!    peer ──── vpn0 ┘      └ another's ── containers
//! ```

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

/// The link to the outside, which the harness makes.
pub const UPLINK: Subnet = Subnet::new("192.0.2.0/24", "2001:db8::/64");
pub const LAN: Subnet = Subnet::new("198.51.100.0/24", "2001:db8:1::/64");
pub const VPN: Subnet = Subnet::new("100.64.0.0/24", "fd7a::/64");
pub const DOCKER: Subnet = Subnet::new("172.17.0.0/16", "fd17::/64");
/// Both the outside and the VPN's peer answer at address 2, which shows the route taken.
pub const INTERNET: Subnet = Subnet::new("203.0.113.0/24", "2001:db8:2::/64");
/// Kubernetes' service addresses, which no link has.
pub const SERVICES: Subnet = Subnet::new("10.96.0.0/24", "fd96::/64");

/// Every node answers here.
pub const SERVED_PORT: u16 = 80;
/// The host ports that containers ask for. The host itself listens on the first.
pub const HOST_PORTS: [u16; 3] = [8080, 8081, 8082];
/// The host port of Docker's container.
pub const DOCKER_PORT: u16 = 9090;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }

    pub fn list(dual_stack: bool) -> &'static [Self] {
        match dual_stack {
            true => &[Self::V4, Self::V6],
            false => &[Self::V4],
        }
    }

    pub fn either<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    pub fn iptables(self) -> &'static str {
        self.either("iptables", "ip6tables")
    }

    pub fn localhost(self) -> IpAddr {
        self.either(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    }
}

/// A prefix in each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    v4: &'static str,
    v6: &'static str,
}

impl Subnet {
    pub const fn new(v4: &'static str, v6: &'static str) -> Self {
        Self { v4, v6 }
    }

    pub fn prefix(self, family: Family) -> IpNetwork {
        family.either(self.v4, self.v6).parse().unwrap()
    }

    pub fn address(self, family: Family, number: u8) -> IpAddr {
        match self.prefix(family) {
            IpNetwork::V4(prefix) => prefix.nth(number.into()).unwrap().into(),
            IpNetwork::V6(prefix) => prefix.nth(number.into()).unwrap().into(),
        }
    }

    pub fn host(self, family: Family) -> IpAddr {
        self.address(family, 1)
    }

    pub fn neighbour(self, family: Family) -> IpAddr {
        self.address(family, 2)
    }
}

/// A node behind the host that is no container of ours.
#[derive(Clone, Copy, Debug)]
pub struct Bystander {
    pub name: &'static str,
    /// The host's link to it.
    pub link: &'static str,
    pub subnet: Subnet,
}

impl Bystander {
    pub const LAN: Self = Self::new("lan", "lan0", LAN);
    pub const PEER: Self = Self::new("peer", "vpn0", VPN);
    pub const DOCKER: Self = Self::new("docker", "docker0", DOCKER);

    const fn new(name: &'static str, link: &'static str, subnet: Subnet) -> Self {
        Self { name, link, subnet }
    }
}
