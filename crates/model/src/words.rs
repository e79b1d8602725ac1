//! Differences as an operator reads them.

use std::fmt::{self, Display};

use kernel::sysctl::Setting;
use kernel::{Family, Vlan, subnet_of};

use crate::{Difference, LeaseState, LinkId, Problem, Resource};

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

impl Difference {
    /// Such as "the bridge cni0".
    fn link(&self) -> String {
        let noun = match self.resource.link() {
            Some(LinkId::HostEnd | LinkId::PeerOf(_)) => "veth",
            Some(LinkId::Container) => "interface",
            Some(LinkId::Loopback) => "loopback interface",
            Some(LinkId::Shared(_)) | None => "link",
        };
        format!("the {noun} {}", self.name)
    }
}

impl Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, link) = (&self.name, self.link());
        f.write_str(&match &self.problem {
            Problem::Lease(address, state) => format!("the lease on {address} {state}"),

            Problem::LinkMissing => format!("the bridge {name} is missing"),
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
            Problem::ForwardingOff => match self.resource {
                Resource::IpForwarding(family) => format!("{} is off", Setting::forwarding(family)),
                _ => "forwarding is off".into(),
            },

            Problem::Rule(fault) => fault.to_string(),
            Problem::LocalnetOff => {
                let setting = Setting::of_link(Family::V4, name, "route_localnet", true);
                format!("{setting} is off")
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
