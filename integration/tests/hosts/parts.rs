//! What else is on a host. Each part's firewall rules are in [`crate::rules`].

use crate::addresses::{Bystander, Family, VPN};
use crate::networks::Settings;
use crate::random::Random;

use Part::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// The host routes for a LAN.
    Lan,
    /// Bridged packets go through iptables.
    BrNetfilter,
    StrictRpFilter,

    ForwardPolicyDrop,
    ForwardFinalReject,
    Ufw,
    /// With a container of its own, which publishes a port.
    Docker,
    /// A native `inet` table that forwards only from containers and the LAN.
    Nftables,
    /// The same, but it forwards whatever DNAT has redirected too.
    NftablesAllowingDnat,

    /// The admin chain of the first network lets everyone in.
    AdminAccept,
    /// The admin chain of the last network cuts it off from the outside.
    AdminDrop,

    /// What leaves by the uplink gets the host's second address there.
    Snat,
    /// Traffic to the outside is exempt from source NAT.
    PostroutingAccept,
    PostroutingReturn,
    PostroutingAcceptInSubchain,
    /// Traffic from the outside is exempt from destination NAT.
    PreroutingAccept,
    PreroutingReturn,
    /// The host's traffic to its own uplink address is exempt from destination NAT.
    OutputAccept,

    /// A service leads to the first address of the first network.
    KubeProxy,
    /// Accepts and masquerades its peer's packets by one exact mark.
    NetBird,
    /// Does the same with one byte of the mark.
    Tailscale,

    /// The default route is the VPN for every packet without wg-quick's mark.
    WgQuick,
    /// It is the VPN for the first network.
    RouteBySource,
    /// It is the VPN for what the `mangle` table has marked.
    RouteByMark,
}

/// The chance in percent that a host has one part of each group, in the order of loading.
///
/// NetBird comes after the exemptions, so its rule lies ahead of them. Its mark includes
/// portmap's bit, and the reference would masquerade exempt bystanders by accident.
const GROUPS: &[(usize, &[Part])] = &[
    (70, &[Lan]),
    (50, &[BrNetfilter]),
    (20, &[StrictRpFilter]),
    (20, &[Ufw]),
    (25, &[Docker]),
    (35, &[ForwardPolicyDrop, ForwardFinalReject]),
    (25, &[Nftables, NftablesAllowingDnat]),
    (30, &[AdminAccept]),
    (20, &[AdminDrop]),
    (15, &[Snat]),
    (
        30,
        &[
            PostroutingAccept,
            PostroutingReturn,
            PostroutingAcceptInSubchain,
        ],
    ),
    (25, &[PreroutingAccept, PreroutingReturn, OutputAccept]),
    (20, &[KubeProxy]),
    (40, &[NetBird, Tailscale]),
    (30, &[WgQuick, RouteBySource, RouteByMark]),
];

/// The mark of [`RouteByMark`].
pub const ROUTING_MARK: &str = "0x1000";

impl Part {
    pub fn all() -> Vec<Self> {
        GROUPS
            .iter()
            .flat_map(|(_, parts)| parts.to_vec())
            .collect()
    }

    /// Successive seeds take turns to be sure of one part, so that a short run meets them all.
    pub fn draw(random: &mut Random, seed: u64) -> Vec<Self> {
        let all = Self::all();
        let certain = all[seed as usize % all.len()];
        let mut parts = Vec::new();
        for &(chance, group) in GROUPS {
            if group.contains(&certain) {
                parts.push(certain);
            } else if random.percent(chance) {
                parts.push(random.pick(group));
            }
        }
        parts
    }

    pub fn is_an_exemption(self) -> bool {
        (PostroutingAccept..=OutputAccept).contains(&self)
    }

    pub fn bystander(self) -> Option<Bystander> {
        match self {
            Lan => Some(Bystander::LAN),
            Docker => Some(Bystander::DOCKER),
            NetBird | Tailscale | WgQuick | RouteBySource | RouteByMark => Some(Bystander::PEER),
            _ => None,
        }
    }

    /// Its policy routing, as input for `ip -batch`.
    pub fn routing(self, family: Family, networks: &[Settings]) -> Option<String> {
        let selector = match self {
            WgQuick => "not fwmark 0xca6c".to_owned(),
            RouteBySource => format!("from {}", networks[0].subnet.prefix(family)),
            RouteByMark => format!("fwmark {ROUTING_MARK}"),
            _ => return None,
        };
        let peer = VPN.neighbour(family);
        Some(format!(
            "route add default via {peer} table 100
             rule add {selector} table 100
             rule add table main suppress_prefixlength 0"
        ))
    }
}
