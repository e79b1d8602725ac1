//! Published ports: DNAT, its conditions, and hairpin masquerading.
//!
//! A port is three elements with one key: the container's address, the container's port, and the
//! chain that leads to the DNAT rules. That chain is a gate if the port has conditions. Nothing
//! else leads there, so a port that loses any of these is shut and never open to all.

use std::net::SocketAddr;

use ipnetwork::IpNetwork;
use kernel::{Family, address_from, octets, subnet_of};
use libc::{NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING};

use super::{HAIRPIN_PREFIX, localhost, name_for};
use crate::nft::model::Datatype::{self, Address, Port};
use crate::nft::model::{Element, Maps, concatenate};
use crate::nft::{Chain, Field, Hook, Match, Rule, Rules, Set, Share, Step, Table, Value, Verdict};
use crate::{HostPort, PortMappings, Protocol, Role, Snat};

pub(super) const GATE_PREFIX: &str = "ports_if_";
const DISPATCH: &str = "host_ports";

const HAIRPINS: Set = Set {
    name: "hairpins",
    key: &[Address],
    maps: Maps::ToVerdict,
};

pub(super) const SETS: [Set; 7] = {
    let ([a, b, c], [d, e, f]) = (Scope::OneAddress.maps(), Scope::EveryAddress.maps());
    [a, b, c, d, e, f, HAIRPINS]
};

/// On which of the host's addresses a port is published.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    OneAddress,
    EveryAddress,
}

impl Scope {
    /// In the order in which a packet meets them.
    pub const BOTH: [Self; 2] = [Self::OneAddress, Self::EveryAddress];

    pub fn of(port: HostPort) -> Self {
        match port.is_wildcard() {
            true => Self::EveryAddress,
            false => Self::OneAddress,
        }
    }

    /// Its maps from a port to the container's address, to the container's port, and to a chain.
    pub const fn maps(self) -> [Set; 3] {
        let ([addresses, ports, gates], key): (_, &[Datatype]) = match self {
            Self::OneAddress => (
                ["hostip_to_address", "hostip_to_port", "hostip_gates"],
                &[Address, Datatype::Protocol, Port],
            ),
            Self::EveryAddress => (
                ["wildcard_to_address", "wildcard_to_port", "wildcard_gates"],
                &[Datatype::Protocol, Port],
            ),
        };
        [
            Set {
                name: addresses,
                key,
                maps: Maps::To(&[Address]),
            },
            Set {
                name: ports,
                key,
                maps: Maps::To(&[Port]),
            },
            Set {
                name: gates,
                key,
                maps: Maps::ToVerdict,
            },
        ]
    }

    /// The map whose element says who holds a port.
    pub fn holders(self) -> Set {
        let [addresses, ..] = self.maps();
        addresses
    }

    pub fn key_of(port: HostPort) -> Vec<u8> {
        let (protocol, number) = ([port.protocol.number()], port.port.to_be_bytes());
        match Self::of(port) {
            Self::OneAddress => concatenate(&[&octets(port.address), &protocol, &number]),
            Self::EveryAddress => concatenate(&[&protocol, &number]),
        }
    }

    fn key(self, family: Family) -> Vec<Field> {
        let address = (self == Self::OneAddress).then_some(Field::Destination(family));
        Vec::from_iter(
            address
                .into_iter()
                .chain([Field::Protocol, Field::DestinationPort]),
        )
    }

    fn word(self) -> &'static str {
        match self {
            Self::OneAddress => "hostip",
            Self::EveryAddress => "wildcard",
        }
    }

    fn dnat_chain(self) -> String {
        format!("{}_dnat", self.word())
    }

    /// The name of the gate for conditions with this digest.
    fn gate(self, digest: &str) -> String {
        format!("{GATE_PREFIX}{digest}_{}", self.word())
    }
}

/// The host port that an element is about, if it is of that kind.
pub(crate) fn port_at(table: Table, set: Set, key: &[u8]) -> Option<HostPort> {
    let family = table.address_family()?;
    if !Scope::BOTH.iter().any(|scope| scope.maps().contains(&set)) {
        return None;
    }
    let (address, &[protocol, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    Some(HostPort {
        protocol: Protocol::from_number(protocol)?,
        port: u16::from_be_bytes([high, low]),
        address: address_from(address).unwrap_or(family.everything().ip()),
    })
}

pub(crate) fn ports(
    port_mappings: &PortMappings,
    target: IpNetwork,
    routes: &[(HostPort, SocketAddr)],
) -> Share {
    let family = Family::of(target.ip());
    let conditions = port_mappings.conditions(family).join(" ");
    let (mut chains, mut elements) = (port_chains(family), Vec::new());
    for scope in Scope::BOTH {
        let routes: Vec<_> = routes
            .iter()
            .filter(|(port, _)| Scope::of(*port) == scope)
            .collect();
        let mut entry = scope.dnat_chain();
        if !conditions.is_empty() && !routes.is_empty() {
            let gate = gate(scope, &conditions);
            entry.clone_from(&gate.name);
            chains.push(gate);
        }
        for &(port, to) in routes {
            let values = [
                Value::Bytes(octets(to.ip())),
                Value::Bytes(to.port().to_be_bytes().into()),
                Value::Jump(entry.clone()),
            ];
            elements.extend(
                scope
                    .maps()
                    .into_iter()
                    .zip(values)
                    .map(|(set, value)| Element {
                        set,
                        key: Scope::key_of(port),
                        value,
                        role: Role::Port { port, to },
                    }),
            );
        }
    }
    if let Some(hairpin) = hairpin(port_mappings.snat, target) {
        elements.push(Element {
            set: HAIRPINS,
            key: octets(target.ip()),
            value: Value::Jump(hairpin.name.clone()),
            role: Role::Hairpin(target.ip()),
        });
        chains.push(hairpin);
    }
    Share {
        table: Table::ours(family),
        chains,
        elements,
    }
}

fn gate(scope: Scope, conditions: &str) -> Chain {
    Chain {
        name: scope.gate(&cni::digest(conditions, 16)),
        hook: None,
        rules: Rules::Gate {
            conditions: conditions.into(),
            then: scope.dnat_chain(),
        },
    }
}

fn hairpin(snat: Snat, target: IpNetwork) -> Option<Chain> {
    let family = Family::of(target.ip());
    let from = |comment, sources| {
        Rule::new(comment)
            .when(Match::within(Field::Source(family), sources))
            .then(Step::Masquerade)
    };
    match snat {
        Snat::Never => None,
        Snat::Always => Some(Chain::new(
            format!("{HAIRPIN_PREFIX}all"),
            vec![Rule::new("from anywhere").then(Step::Masquerade)],
        )),
        Snat::Hairpin => Some(Chain::new(
            name_for(HAIRPIN_PREFIX, subnet_of(target)),
            vec![
                from("from the subnet", target),
                from("from localhost", localhost(family)),
            ],
        )),
    }
}

/// Conntrack label 104 tells our DNAT from another's, such as kube-proxy's to the same container.
/// A packet mark would be seen by everybody's rules.
fn our_label() -> Vec<u8> {
    [0_u64, 1 << (104 - 64)].map(u64::to_ne_bytes).concat()
}

fn dnat_chain(scope: Scope, family: Family) -> Chain {
    let mut rules = Vec::new();
    if (scope, family) == (Scope::OneAddress, Family::V4) {
        // A neighbour can address a packet to 127.0.0.1, and DNAT comes before the kernel's check.
        let rule = Rule::new("a port on localhost is for the host alone")
            .when(Match::within(Field::Destination(family), localhost(family)))
            .when(!Match::is_local(Field::SourceType));
        rules.push(rule.verdict(Verdict::Return));
    }
    rules.push(Rule::new("note that the DNAT is ours").then(Step::LabelFlow(our_label())));
    let [addresses, ports, _] = scope.maps();
    // Older releases of `nft` load a DNAT to a port only behind a match on its protocol.
    rules.extend(Protocol::NAMES.map(|(name, protocol)| {
        Rule::new(format!("{name} ports"))
            .when(Match::equal(Field::Protocol, &[protocol.number()]))
            .then(Step::Dnat {
                family,
                key: scope.key(family),
                addresses: addresses.name.into(),
                ports: ports.name.into(),
            })
    }));
    Chain::new(scope.dnat_chain(), rules)
}

/// The chains that all ports of one family share.
fn port_chains(family: Family) -> Vec<Chain> {
    const IPS_DST_NAT: u32 = 1 << 5;
    let destination = Field::Destination(family);
    let mut dispatch = Vec::new();
    if family == Family::V6 {
        // Refused at once, a client of "localhost" goes on to 127.0.0.1. Captured, it would hang.
        let rule = Rule::new("::1 cannot leave the host")
            .when(Match::within(destination, localhost(family)));
        dispatch.push(rule.verdict(Verdict::Return));
    }
    dispatch.extend(Scope::BOTH.map(|scope| {
        let [.., gates] = scope.maps();
        Rule::new(format!("{} ports", scope.word())).dispatch(&scope.key(family), gates)
    }));
    // Just after iptables' own DNAT, so that rules such as kube-proxy's keep their precedence.
    let entry = |name, hook| {
        let rule = Rule::new("traffic to the host")
            .when(Match::is_local(Field::DestinationType))
            .jump(DISPATCH);
        Chain::hooked(
            name,
            Hook::nat(hook, libc::NF_IP_PRI_NAT_DST + 1),
            vec![rule],
        )
    };
    // Just before iptables' own SNAT, as the reference puts its rule first.
    let leaving = Hook::nat(NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC - 1);
    let hairpin = Rule::new("traffic to published ports")
        .when(Match::has_any(
            Field::FlowStatus,
            &IPS_DST_NAT.to_ne_bytes(),
        ))
        .when(Match::has_any(Field::FlowLabels, &our_label()))
        .dispatch(&[destination], HAIRPINS);
    vec![
        dnat_chain(Scope::OneAddress, family),
        dnat_chain(Scope::EveryAddress, family),
        Chain::new(DISPATCH, dispatch),
        entry("ports_prerouting", NF_INET_PRE_ROUTING),
        entry("ports_output", NF_INET_LOCAL_OUT),
        Chain::hooked("ports_postrouting", leaving, vec![hairpin]),
    ]
}
