//! How a resource differs from its spec. `words.rs` puts it into words.

use std::net::IpAddr;

use cni::{AttachmentId, LinkName};
use ipnetwork::IpNetwork;
use kernel::{Mac, Redirect, RootQueue, Route, RoutingRule, TokenBucket, Vlan};
use netfilter::{Fault, HostPort};

use crate::{
    Address, Direction, LeaseState, LinkId, LinkSetting, Resource, Standalone, Sysctl, Vrf,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    pub resource: Resource,
    /// The name of the link that it is about, if any.
    pub name: String,
    pub problem: Problem,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Problem {
    Lease(IpAddr, LeaseState),

    LinkMissing,
    /// The link is the host's end of a pair whose other end has this name.
    PairMissing(String),
    NotABridge,
    OtherKindThan(Standalone),
    /// The container's end of this veth is in another namespace.
    LeadsElsewhere(String),
    /// It has this name instead.
    Renamed(String),
    NotAPortOf(LinkName),
    Hairpin {
        wanted: bool,
    },
    Isolation {
        wanted: bool,
    },
    ExtraVlans(Vec<Vlan>),
    MissingVlans(Vec<Vlan>),
    Mac {
        actual: Mac,
        wanted: Mac,
    },
    Mtu {
        actual: u32,
        wanted: u32,
    },
    NotPromiscuous,
    NoVlanFiltering,
    HeedsRouters,
    /// It is about to come up, and has sysctls to be set first.
    Unprepared,
    Down,

    AddressMissing(Address),
    AddressInTheWay {
        other: IpNetwork,
        wanted: IpNetwork,
    },
    /// The route that came with this address.
    SubnetRouteMissing(IpNetwork),
    RouteMissing(Route),
    /// The link is being set up, and has a route that it is not to keep.
    StrayRoute(Route),
    RoutingRuleMissing(RoutingRule),
    /// Another address is routed by the table that this one has chosen.
    TableShared(u32),
    NotInVrf(Vrf),
    /// Another link has the name, or it has another table.
    NotAVrf(Vrf),
    VrfDown(Vrf),
    ForwardingOff,

    /// There is no interface to adjust.
    InterfaceMissing,
    /// The replaced settings are to be saved, before any changes.
    BackupDue,
    Setting {
        actual: LinkSetting,
        wanted: LinkSetting,
    },
    Sysctl {
        wanted: Sysctl,
        /// `None` if there is no such sysctl.
        actual: Option<String>,
    },
    /// It is to be written, whatever it is now.
    SysctlDue(Sysctl),
    Limit {
        direction: Direction,
        actual: RootQueue,
        wanted: TokenBucket,
    },
    IfbMissing(String),
    IfbDown(String),
    /// Nothing sends the container's packets through this ifb link.
    RedirectMissing(String),
    DeadRedirect(Redirect),

    Rule(Fault),
    LocalnetOff,
    StaleFlows,
    UnmasqueradedFlows,
    /// A rule of another owner's takes a port that is ours.
    PortTaken {
        port: HostPort,
        by: String,
    },
    /// The attachment waits for these ports.
    Displaced {
        ports: Vec<HostPort>,
        by: Option<String>,
    },

    /// It was attached at this path.
    OtherNamespace(String),
    /// Docker has started the container again, in an empty namespace at this path.
    Restarted(String),
    ResultAddressMissing(IpAddr),
    ResultAddresses {
        given: Vec<IpAddr>,
        recorded: Vec<IpAddr>,
    },
    ResultMac {
        given: Mac,
        recorded: Mac,
    },
    /// There is neither a record nor anything else to compare with.
    Unknown(AttachmentId),
    /// Another plugin's CHECK failed, with these words.
    Reported(String),
    /// A repair has yet to run this plugin again.
    NotRunAgain(String),
    /// No packet passes until its whole list has succeeded again. This is why that last failed.
    Rebuilding(Option<String>),
}

impl Difference {
    pub fn new(resource: Resource, name: &str, problem: Problem) -> Self {
        Self {
            resource,
            name: name.into(),
            problem,
        }
    }

    pub fn unnamed(resource: Resource, problem: Problem) -> Self {
        Self::new(resource, "", problem)
    }

    /// Whether it is only a step in setting a link up, and no news to an operator.
    pub fn is_routine(&self) -> bool {
        matches!(
            self.problem,
            Problem::HeedsRouters
                | Problem::Unprepared
                | Problem::StrayRoute(_)
                | Problem::BackupDue
                | Problem::SysctlDue(_)
        )
    }

    /// Whether it is as it should be for now, although CHECK fails over it.
    pub fn is_a_waiting_claim(&self) -> bool {
        matches!(self.problem, Problem::Displaced { .. })
    }

    /// Whether it is inside the container, on a link that exists. That is the container's to change.
    pub fn is_inside(&self) -> bool {
        match (&self.problem, &self.resource) {
            (
                Problem::LinkMissing
                | Problem::InterfaceMissing
                | Problem::LeadsElsewhere(_)
                | Problem::OtherKindThan(_)
                | Problem::Restarted(_)
                | Problem::Rebuilding(_),
                _,
            ) => false,
            (Problem::ResultAddressMissing(_), _)
            | (_, Resource::Overrides | Resource::PolicyRouting) => true,
            (_, resource) => resource.link().is_some_and(LinkId::is_in_container),
        }
    }

    pub fn is_a_sysctl(&self) -> bool {
        matches!(self.problem, Problem::ForwardingOff | Problem::LocalnetOff)
    }

    pub fn is_a_missing_link(&self) -> bool {
        matches!(self.problem, Problem::LinkMissing | Problem::PairMissing(_))
    }

    /// Whether correcting it changes the link in other ways too, so that it has to be observed anew.
    pub fn unsettles_link(&self) -> bool {
        self.is_a_missing_link()
            || matches!(
                self.problem,
                Problem::Renamed(_)
                    | Problem::NotAPortOf(_)
                    | Problem::NotInVrf(_)
                    | Problem::VrfDown(_)
                    | Problem::IfbMissing(_)
            )
    }

    /// Whether it says nothing that `known` does not.
    pub fn repeats(&self, known: &Self) -> bool {
        match (&self.problem, &known.problem) {
            (Problem::ResultAddressMissing(address), Problem::AddressMissing(known)) => {
                *address == known.network.ip()
            }
            (Problem::InterfaceMissing, Problem::InterfaceMissing) => true,
            (Problem::InterfaceMissing, _) => known.is_a_missing_link(),
            // Rules of several purposes share a table.
            (Problem::Rule(fault), Problem::Rule(known)) => fault == known,
            _ => self == known,
        }
    }
}
