//! A link as it is wanted.

use cni::LinkName;
use ipnetwork::IpNetwork;
use kernel::{Family, Mac, PortFlags, Route, Vlan};

use crate::Standalone;

/// What the kernel gives a link unasked.
pub const ETHERNET_MTU: u32 = 1500;

/// A link, by the part that it plays for the attachment. Names may change, and this does not.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkId {
    /// A link on the host that containers share, such as a bridge. It is never removed.
    Shared(LinkName),
    /// The other end of a shared link that is a veth.
    PeerOf(LinkName),
    /// The host's end of the container's veth.
    HostEnd,
    /// The container's interface.
    Container,
    /// The container's `lo`.
    Loopback,
}

impl LinkId {
    pub fn is_in_container(&self) -> bool {
        self.side() == Side::Container
    }

    pub fn side(&self) -> Side {
        match self {
            Self::Container | Self::Loopback => Side::Container,
            Self::Shared(_) | Self::PeerOf(_) | Self::HostEnd => Side::Host,
        }
    }
}

/// How to make a link that is missing. One that exists is not changed to match.
#[derive(Clone, Debug, PartialEq)]
pub enum LinkKind {
    Bridge {
        mac: Mac,
        mtu: Option<u32>,
    },
    /// One end of a pair. Making it makes `peer` too.
    Veth {
        name: String,
        /// `None` for any.
        mac: Option<Mac>,
        peer: LinkId,
    },
    /// The container's interface, with no end on the host.
    Standalone(Standalone),
}

/// Which namespace a link is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Container,
}

/// For how long a value is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Always,
    /// ADD sets it, and so does making the link. A foreign plugin may then change it on purpose.
    AtFirst,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    Up,
    Mac(Mac, Hold),
    Mtu(u32, Hold),
    Promiscuous,
    FiltersVlans,
    PortOf(BridgePort),
    /// It is a port of this link in the container, which someone else has made.
    Master(LinkName),
    /// It ignores router advertisements, so that no container can give the host a route.
    IgnoresRouters,
    BeforeUp(LinkSysctl),
    Exclusive(Exclusive),
}

#[derive(Clone, Debug, PartialEq)]
pub struct BridgePort {
    pub bridge: LinkName,
    pub flags: PortFlags,
    pub vlans: Option<Vlans>,
}

/// By default, a port is in VLAN 1 alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vlans {
    /// The VLAN of untagged frames.
    pub native: Option<u16>,
    /// Tagged VLANs, each span from its first to its last.
    pub trunk: Vec<(u16, u16)>,
    /// Whether the port may also be in others, such as the one that the bridge put it in.
    pub allows_others: bool,
}

impl Vlans {
    /// In order.
    pub fn memberships(&self) -> Vec<Vlan> {
        let native = self.native.unwrap_or(1);
        let tagged = self.trunk.iter().flat_map(|&(first, last)| first..=last);
        let mut vlans: Vec<_> = (tagged.chain([native]))
            .map(|id| Vlan {
                id,
                native: id == native,
            })
            .collect();
        vlans.sort_unstable();
        vlans.dedup();
        vlans
    }
}

/// A switch under `net.ipv4.conf.<link>` or `net.ipv6.conf.<link>` that counts as the link comes up.
/// Others may change it afterwards.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkSysctl {
    pub family: Family,
    pub name: String,
    pub on: bool,
}

impl LinkSysctl {
    pub fn new(family: Family, name: &str, on: bool) -> Self {
        let name = name.into();
        Self { family, name, on }
    }
}

/// ADD does not put an address beside any other IPv4 one, or an overlapping IPv6 one.
#[derive(Clone, Debug, PartialEq)]
pub struct Exclusive {
    /// These are in nobody's way.
    pub spared: Vec<IpNetwork>,
    /// Whether ADD removes the others. Otherwise it fails.
    pub replaces: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub network: IpNetwork,
    pub detects_duplicates: bool,
}

/// All that is wanted of one link.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LinkSpec {
    /// `None` for a link that comes with another, or that someone else makes.
    pub kind: Option<LinkKind>,
    pub up: bool,
    pub mac: Option<(Mac, Hold)>,
    pub mtu: Option<(u32, Hold)>,
    /// Whether the link's own plugin names an MTU, whatever a later one overrides it with.
    pub has_own_mtu: bool,
    /// ADD raises a lower MTU to this.
    pub least_mtu: Option<u32>,
    pub promiscuous: bool,
    pub filters_vlans: bool,
    pub port: Option<BridgePort>,
    pub master: Option<LinkName>,
    pub ignores_routers: bool,
    pub before_up: Vec<LinkSysctl>,
    pub exclusive: Option<Exclusive>,
    pub addresses: Vec<Address>,
    pub routes: Vec<Route>,
    /// Those that its plugin gave it, and that source routing takes out of the main table.
    pub moved_routes: Vec<Route>,
    /// Routes that the kernel gives it, and that are taken away as it is set up.
    pub unwanted_routes: Vec<Route>,
}

impl LinkSpec {
    pub(crate) fn set(&mut self, attribute: Attribute) {
        match attribute {
            Attribute::Up => self.up = true,
            Attribute::Mac(mac, hold) => self.mac = Some((mac, hold)),
            Attribute::Mtu(mtu, hold) => {
                self.mtu = Some((mtu, hold));
                self.has_own_mtu = true;
            }
            Attribute::Promiscuous => self.promiscuous = true,
            Attribute::FiltersVlans => self.filters_vlans = true,
            Attribute::PortOf(port) => self.port = Some(port),
            Attribute::Master(name) => self.master = Some(name),
            Attribute::IgnoresRouters => self.ignores_routers = true,
            Attribute::BeforeUp(sysctl) => self.before_up.push(sysctl),
            Attribute::Exclusive(exclusive) => self.exclusive = Some(exclusive),
        }
    }

    /// Makes room for packets of this size.
    pub(crate) fn admit(&mut self, size: u32) {
        match self.mtu {
            Some((mtu, _)) if mtu < size => self.mtu = Some((size, Hold::AtFirst)),
            None if ETHERNET_MTU < size => self.least_mtu = Some(size),
            _ => {}
        }
    }

    pub fn networks(&self) -> impl Iterator<Item = IpNetwork> + Clone {
        self.addresses.iter().map(|address| address.network)
    }

    /// The families in which it has an address or a route.
    pub fn families(&self) -> impl Iterator<Item = Family> {
        let destinations = self.routes.iter().map(|route| route.destination);
        let networks = self.networks().chain(destinations);
        (Family::BOTH.into_iter())
            .filter(move |family| networks.clone().any(|network| family.has(network.ip())))
    }
}
