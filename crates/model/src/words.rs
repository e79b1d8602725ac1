//! Differences as an operator reads them.

use std::fmt::{self, Display};

use kernel::sysctl::Setting;
use kernel::{Family, RootQueue, TokenBucket, Vlan, subnet_of};

use crate::{
    Difference, Direction, LeaseState, LinkId, LinkSetting, Problem, Resource, Spec, Sysctl,
};

/// Joins items into one line that stays readable when there are thousands.
pub fn summarise(items: &[impl Display], separator: &str) -> String {
    const SHOWN: usize = 20;
    let mut shown: Vec<_> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    if items.len() > SHOWN {
        shown.push(format!("and {} more", items.len() - SHOWN));
    }
    shown.join(separator)
}

fn vlan_ids(vlans: &[Vlan]) -> String {
    summarise(&Vec::from_iter(vlans.iter().map(|vlan| vlan.id)), ", ")
}

fn opposite(wanted: bool) -> &'static str {
    if wanted { "off" } else { "on" }
}

fn rate(bucket: &TokenBucket) -> String {
    format!("{} bit/s", bucket.bytes_per_second.saturating_mul(8))
}

impl Difference {
    /// Such as "the bridge cni0".
    fn link(&self) -> String {
        let noun = match self.resource.link() {
            Some(LinkId::HostEnd | LinkId::PeerOf(_)) => "veth",
            Some(LinkId::Container) | None => "interface",
            Some(LinkId::Loopback) => "loopback interface",
            Some(LinkId::Shared(_)) => "link",
        };
        format!("the {noun} {}", self.name)
    }
}

impl Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, link) = (&self.name, self.link());
        f.write_str(&match &self.problem {
            Problem::Lease(address, state) => format!("the lease on {address} {state}"),

            Problem::LinkMissing if matches!(self.resource.link(), Some(LinkId::Shared(_))) => {
                format!("the bridge {name} is missing")
            }
            Problem::LinkMissing | Problem::InterfaceMissing => format!("{link} is missing"),
            Problem::OtherKindThan(kind) => {
                format!("{link} is no {kind}: send its DEL, and then ADD")
            }
            Problem::PairMissing(peer) => format!("the veth pair {name} and {peer} is missing"),
            Problem::NotABridge => {
                format!("{name:?} already exists but is not a bridge: choose another name")
            }
            Problem::LeadsElsewhere(veth) => {
                format!("{link} is missing: the veth {veth} leads into another network namespace")
            }
            Problem::Renamed(actual) => format!("{link} has been renamed {actual:?}"),
            Problem::NotAPortOf(bridge) => format!("{link} is not a port of the bridge {bridge}"),
            Problem::Hairpin { wanted } => {
                format!("hairpin mode is {} on {link}", opposite(*wanted))
            }
            Problem::Isolation { wanted } => {
                format!("isolation is {} on {link}", opposite(*wanted))
            }
            Problem::ExtraVlans(vlans) => format!("{link} is also in VLAN {}", vlan_ids(vlans)),
            Problem::MissingVlans(vlans) => format!("{link} is not in VLAN {}", vlan_ids(vlans)),
            Problem::Mac { actual, wanted } => format!("{link} has the MAC {actual}, not {wanted}"),
            Problem::Mtu { actual, wanted } => format!("{link} has MTU {actual}, not {wanted}"),
            Problem::NotPromiscuous => format!("{link} is not promiscuous"),
            Problem::NoVlanFiltering => format!("the bridge {name} does not filter VLANs"),
            Problem::HeedsRouters => format!("{link} heeds router advertisements"),
            Problem::Unprepared => format!("{link} has yet to get its sysctls"),
            Problem::Down => format!("{link} is down"),

            Problem::AddressMissing(address) => {
                format!("the address {} is missing from {name}", address.network)
            }
            Problem::AddressInTheWay { other, wanted } => format!(
                "{name:?} already has an IP address different from {wanted}, namely {other}"
            ),
            Problem::SubnetRouteMissing(address) => {
                format!(
                    "the route to {} is missing from {name}",
                    subnet_of(*address)
                )
            }
            Problem::RouteMissing(route) => format!("the route to {route} is missing from {name}"),
            Problem::StrayRoute(route) => format!("{name} still has the route to {route}"),
            Problem::RoutingRuleMissing(rule) => format!("the routing rule `{rule}` is missing"),
            Problem::TableShared(table) => {
                format!("{name} shares the routing table {table} with another address")
            }
            Problem::NotInVrf(vrf) => format!("{link} is not in the VRF {}", vrf.name),
            Problem::NotAVrf(vrf) => format!(
                "{} already exists but is no VRF with the routing table {}",
                vrf.name, vrf.table
            ),
            Problem::VrfDown(vrf) => format!("the VRF {} is down", vrf.name),
            Problem::ForwardingOff => match self.resource {
                Resource::IpForwarding(family) => format!("{} is off", Setting::forwarding(family)),
                _ => "forwarding is off".into(),
            },

            Problem::BackupDue => format!("the settings of {link} have yet to be saved"),
            Problem::Setting { actual, wanted } => format!("{link} has {actual}, not {wanted}"),
            Problem::Sysctl { wanted, actual } => match actual {
                Some(actual) => format!("{wanted} is {actual:?}, not {:?}", wanted.value),
                None => format!("{wanted} does not exist"),
            },
            Problem::SysctlDue(wanted) => format!("{wanted} has yet to be written"),
            Problem::Limit {
                direction,
                actual,
                wanted,
            } => {
                let wanted = rate(wanted);
                let actual = match actual {
                    RootQueue::Default => "missing".into(),
                    RootQueue::Bucket(actual) if rate(actual) == wanted => {
                        "set with another burst".into()
                    }
                    RootQueue::Bucket(actual) => format!("set to {}", rate(actual)),
                    RootQueue::Other(kind) => format!("kept out by a {kind} queueing discipline"),
                };
                format!("the {direction} limit of {wanted} on {name} is {actual}")
            }
            Problem::IfbMissing(ifb) => format!("the ifb link {ifb} is missing"),
            Problem::IfbDown(ifb) => format!("the ifb link {ifb} is down"),
            Problem::RedirectMissing(ifb) => {
                format!("what {name} sends is not redirected to the ifb link {ifb}")
            }
            Problem::DeadRedirect(_) => {
                format!("what {name} sends is redirected to a link that has gone")
            }

            Problem::Rule(fault) => fault.to_string(),
            Problem::LocalnetOff => {
                let setting = Setting::of_link(Family::V4, name, "route_localnet", true);
                format!("{setting} is off")
            }
            Problem::UnmasqueradedFlows => {
                "its tracked UDP flows may still go out unmasqueraded".into()
            }
            Problem::StaleFlows => {
                "tracked UDP flows may still lead where its ports used to".into()
            }
            Problem::PortTaken { port, by } => format!("a rule of {by} takes the port {port}"),
            Problem::Displaced { ports, by } => {
                let ports = summarise(ports, ", ");
                match by {
                    Some(holder) => format!("displaced from the port {ports} by {holder}"),
                    None => format!(
                        "displaced from the port {ports}, which it gets back once something runs \
                         in its namespace"
                    ),
                }
            }

            Problem::OtherNamespace(path) => {
                format!("the network namespace is not the one that was attached, at {path:?}")
            }
            Problem::Restarted(path) => {
                format!("the container is back in the empty network namespace {path}")
            }
            Problem::ResultAddressMissing(address) => {
                format!("the address {address} is missing from {name}")
            }
            Problem::ResultAddresses { given, recorded } => {
                format!("prevResult has the addresses {given:?}, and the journal {recorded:?}")
            }
            Problem::ResultMac { given, recorded } => {
                format!("prevResult has the MAC {given}, and the journal {recorded}")
            }
            Problem::Unknown(id) => format!("{id} has no journal, no lease and no prevResult"),
            Problem::Rebuilding(None) => "its rebuild is unfinished, so no packet passes".into(),
            Problem::Rebuilding(Some(why)) => {
                format!("its rebuild has failed, so no packet passes: {why}")
            }
            Problem::Reported(words) => words.clone(),
            Problem::NotRunAgain(plugin) => {
                format!("the plugin {plugin:?} has yet to be run again")
            }
        })
    }
}

impl Display for LeaseState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ours => f.write_str("is held"),
            Self::Missing => f.write_str("is missing"),
            Self::Damaged => f.write_str("is damaged"),
            Self::HeldBy(holder) => write!(f, "is held by {holder}"),
        }
    }
}

impl Display for LinkSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let switch = |on: &bool| if *on { "on" } else { "off" };
        match self {
            Self::Mac(mac) => write!(f, "the MAC {mac}"),
            Self::Promiscuous(on) => write!(f, "promisc {}", switch(on)),
            Self::Mtu(mtu) => write!(f, "MTU {mtu}"),
            Self::AllMulticast(on) => write!(f, "allmulti {}", switch(on)),
            Self::QueueLength(length) => write!(f, "the queue length {length}"),
        }
    }
}

impl Display for Sysctl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Setting::at(&self.path, &self.value).fmt(f)
    }
}

impl Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        })
    }
}

impl Spec {
    /// What the container's interface is joined to, such as "veth1 on bridge cni0".
    pub fn wiring_in_words(&self) -> Option<String> {
        if let Some(kind) = self.standalone() {
            return Some(kind.to_string());
        }
        let (name, _) = self.host_end()?;
        Some(match self.bridge() {
            Some(bridge) => format!("{name} on bridge {bridge}"),
            None => format!("{name} on the host"),
        })
    }

    /// A line for each thing that the adjustments want.
    pub fn adjustments_in_words(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(overrides) = &self.overrides {
            lines.extend(overrides.settings.iter().map(ToString::to_string));
            let sysctls = overrides.sysctls.iter();
            lines.extend(sysctls.map(|one| format!("{one} at {:?}", one.value)));
        }
        if let Some(limits) = &self.rate_limits {
            let (ingress, egress) = (limits.ingress.iter(), limits.egress.iter());
            lines.extend(ingress.map(|bucket| format!("ingress at {}", rate(bucket))));
            lines.extend(
                egress.map(|one| format!("egress at {} through {}", rate(&one.bucket), one.ifb)),
            );
        }
        if let Some(routing) = &self.policy_routing {
            lines.extend(
                routing
                    .vrf
                    .iter()
                    .map(|vrf| format!("VRF {} with table {}", vrf.name, vrf.table)),
            );
            lines.extend(routing.rules.iter().map(|rule| format!("rule {rule}")));
            lines.extend(routing.routes.iter().map(|route| format!("route {route}")));
        }
        lines
    }
}
