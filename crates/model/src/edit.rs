//! What a plugin can ask for.

use std::net::IpAddr;
use std::path::PathBuf;

use cni::{CniResult, Invocation};
use ipam::RangeSet;
use ipnetwork::IpNetwork;
use kernel::{Family, Route};
use netfilter::{Backend, Forwarding, PortMappings, Purpose};

use crate::{
    Address, Attribute, LinkId, LinkKind, Overrides, Part, PolicyRouting, RateLimits, Resource,
};

/// One change to a [`Spec`](crate::Spec). Of two that set the same value, the later counts.
#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    /// The engine adds this or the next, for a plugin that has an [`Ipam`](crate::Ipam).
    Lease(Leases),
    /// An IPAM plugin that has been asked for addresses, and is owed a DEL.
    ExternalIpam(Invocation),
    /// The addresses, routes and name servers that IPAM gave the interface.
    Granted(CniResult),

    Make(LinkId, LinkKind),
    Set(LinkId, Attribute),
    Address(LinkId, Address),
    Route(LinkId, Route),
    /// The link does not keep a route that the kernel gives it.
    Unroute(LinkId, Route),
    /// The host forwards this family.
    IpForwarding(Family),
    /// What the container's addresses send beyond their subnets is masqueraded.
    Masquerade(Backend),
    /// What goes to these subnets is not.
    KeepSource(Vec<IpNetwork>),
    /// The host's end drops frames that do not have the container's MAC.
    FilterSourceMac,
    Override(Overrides),
    Limit(RateLimits),
    RouteByPolicy(PolicyRouting),
    Forward(Forwarding),
    Publish(PortMappings),
    /// The chain has ended with this result.
    Finish(FinalResult),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Leases {
    pub directory: PathBuf,
    pub sets: Vec<RangeSet>,
    pub addresses: Vec<IpAddr>,
    /// A digest of the `stickyBy` values.
    pub sticky: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FinalResult {
    pub result: CniResult,
    /// Those of its addresses that really were on the container's interface.
    pub addresses: Vec<IpAddr>,
    /// Whether CHECK is to repair.
    pub repair: bool,
}

impl Edit {
    /// No record has it, since `lo` ends with the namespace and serves all its networks.
    pub const LOOPBACK_UP: Self = Self::Set(LinkId::Loopback, Attribute::Up);

    pub fn part(&self) -> Part {
        match self {
            Self::Lease(_) => Part::Leases,
            Self::Set(LinkId::Loopback, _) => Part::Loopback,
            Self::Override(_) => Part::Overrides,
            Self::Limit(_) => Part::RateLimits,
            Self::RouteByPolicy(_) => Part::PolicyRouting,
            Self::Forward(_) => Part::Forwarding,
            Self::Publish(_) => Part::Ports,
            Self::Finish(_) => Part::FinalResult,
            _ => Part::Interface,
        }
    }

    /// Whether it makes the container's interface.
    pub fn makes_interface(&self) -> bool {
        matches!(self, Self::Make(LinkId::HostEnd | LinkId::Container, _))
    }

    /// Whether ADD must get it onto the disk. After a power cut, the next ADD or repair works out
    /// forwarding afresh, and no other attachment depends on it.
    pub fn must_be_durable(&self) -> bool {
        self.part() != Part::Forwarding
    }

    /// The resources that it bears on.
    pub fn resources(&self) -> Vec<Resource> {
        match self {
            Self::Lease(_) => vec![Resource::Leases],
            Self::ExternalIpam(_) | Self::Granted(_) => Vec::new(),
            // An interface that is made again is adjusted again at once. Its rules come with it too,
            // so that those which it should not have are removed.
            Self::Make(link @ (LinkId::HostEnd | LinkId::Container), _) => {
                let mut resources = vec![
                    Resource::Link(LinkId::Container),
                    Resource::Tag,
                    Resource::Overrides,
                    Resource::RateLimits,
                    Resource::PolicyRouting,
                ];
                if *link == LinkId::HostEnd {
                    resources.push(Resource::Link(LinkId::HostEnd));
                    let rules = Part::Interface.purposes().iter().copied();
                    resources.extend(rules.map(Resource::Rules));
                }
                resources
            }
            Self::Make(link, _) | Self::Set(link, _) => vec![Resource::Link(link.clone())],
            // An address brings a route to its subnet.
            Self::Address(link, _) => vec![
                Resource::Addresses(link.clone()),
                Resource::Routes(link.clone()),
            ],
            Self::Route(link, _) | Self::Unroute(link, _) => vec![Resource::Routes(link.clone())],
            Self::Override(_) => vec![Resource::Overrides],
            Self::Limit(_) => vec![Resource::RateLimits],
            Self::RouteByPolicy(_) => vec![Resource::PolicyRouting],
            Self::IpForwarding(family) => vec![Resource::IpForwarding(*family)],
            Self::Masquerade(_) | Self::KeepSource(_) => vec![Resource::Rules(Purpose::Masquerade)],
            Self::FilterSourceMac => vec![Resource::Rules(Purpose::SourceFilter)],
            Self::Forward(_) => vec![Resource::Rules(Purpose::Forward)],
            Self::Publish(_) => vec![Resource::Rules(Purpose::Ports)],
            Self::Finish(_) => vec![Resource::FinalResult],
        }
    }
}
