//! What the fake kernel holds, and what ends with what.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use kernel::{Family, MacvlanMode, Route, RoutingRule, Stacking, TokenBucket, subnet_of};
use model::{Direction, LinkId, Side};
use netfilter::Purpose;

pub const DEFAULT_MTU: u32 = 1500;
pub const DEFAULT_SYSCTL: &str = "0";
/// Of every standalone link.
pub const STACKING: Stacking = Stacking::Macvlan(MacvlanMode::Bridge);

/// A value that is at its default has none.
#[derive(Clone, Debug, PartialEq)]
pub enum Object {
    Lease(IpAddr),
    Grant,
    Link(LinkId),
    Up(LinkId),
    Mtu(LinkId, u32),
    Port,
    Hairpin,
    Promiscuous,
    Tag(LinkId),
    Address(LinkId, IpNetwork),
    Route(LinkId, Route),
    IpForwarding(Family),
    RoutingRule(RoutingRule),
    Sysctl(String, String),
    Backup,
    Limit(Direction, TokenBucket),
    Ifb,
    Redirect,
    Rule(Purpose, String),
}

impl Object {
    /// The link with which it ends.
    pub fn link(&self) -> Option<&LinkId> {
        match self {
            Self::Link(id)
            | Self::Up(id)
            | Self::Mtu(id, _)
            | Self::Tag(id)
            | Self::Address(id, _)
            | Self::Route(id, _) => Some(id),
            Self::Port | Self::Hairpin | Self::Redirect | Self::Limit(Direction::Ingress, _) => {
                Some(&LinkId::HostEnd)
            }
            Self::Promiscuous => Some(&LinkId::Container),
            _ => None,
        }
    }

    /// Whether it serves other containers too, and so is never removed.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::IpForwarding(_)) || matches!(self.link(), Some(LinkId::Shared(_)))
    }

    pub fn is_inside(&self) -> bool {
        match self {
            Self::RoutingRule(_) | Self::Sysctl(..) => true,
            Self::Tag(_) => false,
            _ => self.link().is_some_and(|id| id.side() == Side::Container),
        }
    }

    pub fn ends_with(&self, other: &Self) -> bool {
        match (self, other) {
            (_, Self::Link(id @ LinkId::Shared(_))) => {
                self.link() == Some(id) || matches!(self, Self::Port | Self::Hairpin)
            }
            (_, Self::Link(_)) => self.link().is_some() && !self.is_shared(),
            (Self::Route(id, route), Self::Address(link, address)) => {
                id == link && route.source == Some(address.ip())
            }
            (Self::Redirect | Self::Limit(Direction::Egress, _), Self::Ifb)
            | (Self::Hairpin, Self::Port) => true,
            _ => self == other,
        }
    }
}

/// The route that comes with an address.
pub fn subnet_route(address: IpNetwork) -> Route {
    Route {
        source: Some(address.ip()),
        ..Route::to(subnet_of(address), None)
    }
}
