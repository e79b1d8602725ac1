//! Links with no end on the host. Some are stacked on a parent, and share its wire.

use std::fmt;

use netlink_packet_route::link::{
    InfoData, InfoIpVlan, InfoKind, InfoMacVlan, InfoVlan, InfoVrf, LinkAttribute, LinkInfo,
};

use crate::link::link_message;
use crate::netlink::Attributes;
use crate::{During, Link, Mac, Namespace, Result, RouteSocket};

/// IFLA_MACVLAN_MODE, IFLA_IPVLAN_MODE and IFLA_VLAN_ID.
const MODE: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    Macvlan,
    Ipvlan,
    Vlan,
    Dummy,
    Tap,
    /// Any, for a device that the host lends.
    Device,
}

/// Numbered as in linux/if_link.h.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MacvlanMode {
    Private = 1,
    Vepa = 2,
    Bridge = 4,
    Passthru = 8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpvlanMode {
    L2 = 0,
    L3 = 1,
    L3s = 2,
}

/// How a link is stacked on its parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stacking {
    Macvlan(MacvlanMode),
    Ipvlan(IpvlanMode),
    Vlan(u16),
}

impl Driver {
    /// The kind of its links.
    pub fn name(self) -> &'static str {
        match self {
            Self::Macvlan => "macvlan",
            Self::Ipvlan => "ipvlan",
            Self::Vlan => "vlan",
            Self::Dummy => "dummy",
            Self::Tap => "tun",
            Self::Device => "device",
        }
    }

    /// A device that has been lent has its name on the host as its alias, as under the reference plugins.
    pub fn could_have_made(self, link: &Link) -> bool {
        match self {
            Self::Device => !link.alias.is_empty(),
            _ => link.kind == self.name(),
        }
    }
}

impl MacvlanMode {
    pub const NAMES: [(&str, Self); 4] = [
        ("bridge", Self::Bridge),
        ("private", Self::Private),
        ("vepa", Self::Vepa),
        ("passthru", Self::Passthru),
    ];
}

impl IpvlanMode {
    pub const NAMES: [(&str, Self); 3] = [("l2", Self::L2), ("l3", Self::L3), ("l3s", Self::L3s)];
}

impl Stacking {
    pub fn driver(self) -> Driver {
        match self {
            Self::Macvlan(_) => Driver::Macvlan,
            Self::Ipvlan(_) => Driver::Ipvlan,
            Self::Vlan(_) => Driver::Vlan,
        }
    }

    /// The others have their parent's. To set a passthru link's would change the parent's too.
    pub fn has_own_mac(self) -> bool {
        matches!(self, Self::Macvlan(mode) if mode != MacvlanMode::Passthru)
    }

    /// With the name of each one's mode.
    fn all() -> impl Iterator<Item = (&'static str, Self)> {
        let macvlans = MacvlanMode::NAMES.map(|(name, mode)| (name, Self::Macvlan(mode)));
        let ipvlans = IpvlanMode::NAMES.map(|(name, mode)| (name, Self::Ipvlan(mode)));
        macvlans.into_iter().chain(ipvlans)
    }

    pub fn named(driver: &str, mode: &str) -> Option<Self> {
        let found = Self::all().find(|&(name, one)| (one.driver().name(), name) == (driver, mode));
        found.map(|(_, stacking)| stacking)
    }

    pub fn mode(self) -> &'static str {
        let found = Self::all().find(|&(_, one)| one == self);
        found.map_or("", |(name, _)| name)
    }

    pub(crate) fn read(kind: &str, data: Attributes) -> Option<Self> {
        let short = || data.array(MODE).map(u16::from_ne_bytes);
        let has_mode = |stacking: &Self| match *stacking {
            Self::Macvlan(mode) => data.number(MODE) == Some(mode as u32),
            Self::Ipvlan(mode) => short() == Some(mode as u16),
            Self::Vlan(_) => true,
        };
        let mut all = Self::all()
            .map(|(_, stacking)| stacking)
            .chain(short().map(Self::Vlan));
        all.find(|one| one.driver().name() == kind && has_mode(one))
    }
}

impl fmt::Display for Stacking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vlan(id) => write!(f, "VLAN {id}"),
            _ => write!(f, "{} in {} mode", self.driver().name(), self.mode()),
        }
    }
}

/// A stacked link that is to be made. What is `None` is left to the kernel.
pub struct NewStacked<'a> {
    pub name: &'a str,
    pub parent: &'a Link,
    pub stacking: Stacking,
    pub mac: Option<Mac>,
    pub mtu: Option<u32>,
    /// How many broadcast frames may wait at a macvlan's parent.
    pub broadcast_queue: Option<u32>,
}

impl RouteSocket {
    /// Makes a link in `namespace`, down, on a parent that is here. Before Linux 6.15, no link here
    /// may have its name either.
    pub fn create_stacked(&self, new: &NewStacked, namespace: &Namespace) -> Result<()> {
        let (kind, data) = match new.stacking {
            Stacking::Macvlan(mode) => {
                let mut options = vec![InfoMacVlan::Mode((mode as u32).into())];
                options.extend(new.broadcast_queue.map(InfoMacVlan::BcQueueLen));
                (InfoKind::MacVlan, InfoData::MacVlan(options))
            }
            Stacking::Ipvlan(mode) => {
                let options = vec![InfoIpVlan::Mode((mode as u16).into())];
                (InfoKind::IpVlan, InfoData::IpVlan(options))
            }
            Stacking::Vlan(id) => (InfoKind::Vlan, InfoData::Vlan(vec![InfoVlan::Id(id)])),
        };
        let mut attributes = vec![
            LinkAttribute::IfName(new.name.into()),
            LinkAttribute::Link(new.parent.index),
            LinkAttribute::NetNsFd(namespace.descriptor()),
            LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind), LinkInfo::Data(data)]),
        ];
        attributes.extend(new.mac.map(|mac| LinkAttribute::Address(mac.0.into())));
        attributes.extend(new.mtu.map(LinkAttribute::Mtu));
        self.create_as(link_message(0, attributes))
            .during(|| format!("make the {} on {:?}", new.stacking, new.parent.name))
    }

    /// It is down.
    pub fn create_dummy(&self, name: &str) -> Result<()> {
        let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Dummy)]);
        self.create_as(link_message(
            0,
            vec![LinkAttribute::IfName(name.into()), kind],
        ))
        .during(|| "make a dummy link".into())
    }

    pub fn create_vrf(&self, name: &str, table: u32) -> Result<()> {
        let data = LinkInfo::Data(InfoData::Vrf(vec![InfoVrf::TableId(table)]));
        let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Vrf), data]);
        self.create(vec![LinkAttribute::IfName(name.into()), kind])
            .during(|| format!("make the vrf {name:?}"))
    }
}
