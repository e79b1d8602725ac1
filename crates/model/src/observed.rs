//! What was seen on the host. Whatever is absent here was not looked at, or is out of reach.

use std::collections::BTreeMap;
use std::net::IpAddr;

use cni::AttachmentId;
use kernel::sysctl::Reading;
use kernel::{Address, Family, Link, Route, RoutingRule, Vlan};

use crate::{LinkId, Queues};

#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub leases: BTreeMap<IpAddr, LeaseState>,
    pub links: BTreeMap<LinkId, LinkState>,
    pub vlans: BTreeMap<LinkId, Vec<Vlan>>,
    /// That of the container's interface.
    pub master: Option<Link>,
    /// The container's link that has the name of its VRF.
    pub vrf: Option<Link>,
    pub addresses: BTreeMap<LinkId, Vec<Address>>,
    pub routes: BTreeMap<LinkId, Vec<Route>>,
    pub ip_forwarding: BTreeMap<Family, bool>,
    /// The container's.
    pub routing_rules: Vec<RoutingRule>,
    /// The container's, by their paths.
    pub sysctls: BTreeMap<String, Reading>,
    pub queues: Queues,
    /// The addresses on whichever link has the interface's name in the container.
    pub interface_addresses: Option<Vec<IpAddr>>,
    /// Whether the interface that a foreign plugin made has gone, under any name.
    pub lacks_foreign_interface: bool,
    /// Where the attachment was made, if the namespace at hand is another.
    pub attached_elsewhere: Option<String>,
}

#[derive(Clone, Debug)]
pub enum LinkState {
    Present(Box<Link>),
    Missing,
    /// The container's end of the veth is in another namespace.
    Elsewhere,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LeaseState {
    Ours,
    Missing,
    Damaged,
    HeldBy(AttachmentId),
}

impl Observed {
    pub fn link(&self, id: &LinkId) -> Option<&Link> {
        match self.links.get(id)? {
            LinkState::Present(link) => Some(link),
            LinkState::Missing | LinkState::Elsewhere => None,
        }
    }
}

impl From<Option<Link>> for LinkState {
    fn from(link: Option<Link>) -> Self {
        link.map_or(Self::Missing, |link| Self::Present(Box::new(link)))
    }
}
