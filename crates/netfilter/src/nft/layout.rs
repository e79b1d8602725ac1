//! The chains and sets of our tables, and the elements that an attachment adds.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnetwork::IpNetwork;
use kernel::{Family, Mac, address_from, octets, subnet_of};
use libc::{NF_INET_FORWARD, NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING};

use super::expression::{Load, Rule};
use super::model::Datatype::{self, Address, LinkName, Mark, Port};
use super::model::{Chain, Element, Hook, Maps, Rules, Set, Share, Table, Value, concatenate};
use crate::{HostPort, Protocol, Publication, Purpose, Snat};

const PORT_KEY: &[Datatype] = &[Datatype::Protocol, Port];
const ADDRESS_PORT_KEY: &[Datatype] = &[Address, Datatype::Protocol, Port];
const TO_CONTAINER: Maps = Maps::To(&[Address, Port]);

pub(crate) const STAKES: Set = Set {
    name: "owners",
    key: &[Mark, Mark],
    maps: Maps::Nothing,
};
const PORTS: Set = Set {
    name: "ports",
    key: PORT_KEY,
    maps: TO_CONTAINER,
};
pub(crate) const ADDRESS_PORTS: Set = Set {
    name: "address_ports",
    key: ADDRESS_PORT_KEY,
    maps: TO_CONTAINER,
};
const CONDITIONS: Set = Set {
    name: "port_conditions",
    key: PORT_KEY,
    maps: Maps::ToVerdict,
};
const ADDRESS_CONDITIONS: Set = Set {
    name: "address_port_conditions",
    key: ADDRESS_PORT_KEY,
    maps: Maps::ToVerdict,
};
const HAIRPINS: Set = Set {
    name: "hairpins",
    key: &[Address],
    maps: Maps::ToVerdict,
};
const MASQUERADED: Set = Set {
    name: "masqueraded",
    key: &[Address],
    maps: Maps::ToVerdict,
};
const FORWARDED: Set = Set {
    name: "forwarded",
    key: &[Address],
    maps: Maps::Nothing,
};
const FILTERED_PORTS: Set = Set {
    name: "filtered_ports",
    key: &[LinkName],
    maps: Maps::Nothing,
};
const PORT_MACS: Set = Set {
    name: "port_macs",
    key: &[LinkName, Datatype::Mac],
    maps: Maps::Nothing,
};

// One step after iptables' own NAT, so that rules such as kube-proxy's keep their precedence.
const DNAT_PRIORITY: i32 = libc::NF_IP_PRI_NAT_DST + 1;
const SNAT_PRIORITY: i32 = libc::NF_IP_PRI_NAT_SRC + 1;

pub(crate) const UNMARK_CHAIN: &str = "forward_unmark";
const LOOPBACK_INDEX: u32 = 1;

pub(crate) fn sets(purpose: Purpose) -> &'static [Set] {
    match purpose {
        Purpose::Ports => &[
            PORTS,
            ADDRESS_PORTS,
            CONDITIONS,
            ADDRESS_CONDITIONS,
            HAIRPINS,
        ],
        Purpose::Forward => &[FORWARDED],
        Purpose::Masquerade => &[MASQUERADED],
        Purpose::SourceFilter => &[FILTERED_PORTS, PORT_MACS],
    }
}

pub(crate) fn tables(purpose: Purpose) -> Vec<Table> {
    match purpose {
        Purpose::SourceFilter => vec![Table::OUR_BRIDGE],
        _ => Family::BOTH.map(Table::ours).into(),
    }
}

fn chain(name: impl Into<String>, rules: Vec<Rule>) -> Chain {
    Chain {
        name: name.into(),
        hook: None,
        rules: Rules::Built(rules),
    }
}

fn hooked(
    name: &str,
    (kind, number, priority): (&'static str, i32, i32),
    rules: Vec<Rule>,
) -> Chain {
    Chain {
        hook: Some(Hook {
            kind,
            number,
            priority,
        }),
        ..chain(name, rules)
    }
}

/// A chain name that `nft` can read back: it takes no colons.
fn name_for(prefix: &str, subnet: IpNetwork) -> String {
    format!("{prefix}_{subnet}").replace([':', '/'], "_")
}

fn network(address: impl Into<IpAddr>, prefix: u8) -> IpNetwork {
    let address = address.into();
    IpNetwork::new(address, prefix).unwrap_or(address.into())
}

pub(crate) fn multicast(family: Family) -> IpNetwork {
    family.pick(
        network([224, 0, 0, 0], 4),
        network([0xff00, 0, 0, 0, 0, 0, 0, 0], 8),
    )
}

fn localhost(family: Family) -> IpNetwork {
    family.pick(
        network(Ipv4Addr::LOCALHOST, 8),
        network(Ipv6Addr::LOCALHOST, 128),
    )
}

pub(crate) fn masquerade(family: Family, addresses: &[IpNetwork]) -> Share {
    let (mut chains, mut elements) = (Vec::new(), Vec::new());
    for &address in addresses {
        let (subnet, destination) = (subnet_of(address), Load::Destination(family));
        let name = name_for("masq_from", subnet);
        let rules = vec![
            Rule::new("keep the source within the subnet")
                .within(destination, subnet)
                .leave(),
            Rule::new("keep the source of multicast")
                .within(destination, multicast(family))
                .leave(),
            Rule::new("masquerade the rest").masquerade(),
        ];
        let meaning = format!("the masquerade rule for {}", address.ip());
        elements.push(Element {
            set: MASQUERADED,
            key: octets(address.ip()),
            value: Value::Jump(name.clone()),
            meaning,
        });
        chains.push(chain(name, rules));
    }
    let dispatch =
        Rule::new("traffic from containers").listed(&[Load::Source(family)], MASQUERADED);
    chains.push(hooked(
        "masq_postrouting",
        ("nat", NF_INET_POST_ROUTING, SNAT_PRIORITY),
        vec![dispatch],
    ));
    Share {
        table: Table::ours(family),
        chains,
        elements,
    }
}

/// The map that sends a host port on, the one that holds its conditions, and its key in both.
pub(crate) fn place_of(port: HostPort) -> (Set, Set, Vec<u8>) {
    let (protocol, number) = ([port.protocol.number()], port.port.to_be_bytes());
    if port.is_wildcard() {
        (PORTS, CONDITIONS, concatenate(&[&protocol, &number]))
    } else {
        (
            ADDRESS_PORTS,
            ADDRESS_CONDITIONS,
            concatenate(&[&octets(port.address), &protocol, &number]),
        )
    }
}

/// The host port that an element sends on, if it is of that kind.
pub(crate) fn port_at(table: Table, set: Set, key: &[u8]) -> Option<HostPort> {
    let (Table::Ip(family, _), TO_CONTAINER) = (table, set.maps) else {
        return None;
    };
    let (address, &[protocol, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    let address = address_from(address).unwrap_or(family.everything().ip());
    Some(HostPort {
        protocol: Protocol::from_number(protocol)?,
        port: u16::from_be_bytes([high, low]),
        address,
    })
}

pub(crate) fn ports(
    publication: &Publication,
    target: IpNetwork,
    routes: &[(HostPort, SocketAddr)],
) -> Share {
    let family = Family::of(target.ip());
    let (gate, hairpin) = (
        gate(publication.conditions(family)),
        hairpin(publication.snat, target),
    );
    let mut elements = Vec::new();
    for &(port, to) in routes {
        let (set, conditions, key) = place_of(port);
        if let Some(gate) = &gate {
            let (value, meaning) = (
                Value::Jump(gate.name.clone()),
                format!("the conditions rule for port {port}"),
            );
            elements.push(Element {
                set: conditions,
                key: key.clone(),
                value,
                meaning,
            });
        }
        let value = Value::Bytes(concatenate(&[&octets(to.ip()), &to.port().to_be_bytes()]));
        elements.push(Element {
            set,
            key,
            value,
            meaning: format!("the rule for port {port} to {to}"),
        });
    }
    if let Some(hairpin) = &hairpin {
        let meaning = format!(
            "the hairpin masquerade rule for the ports of {}",
            target.ip()
        );
        elements.push(Element {
            set: HAIRPINS,
            key: octets(target.ip()),
            value: Value::Jump(hairpin.name.clone()),
            meaning,
        });
    }
    let chains = gate
        .into_iter()
        .chain(hairpin)
        .chain(port_chains(family))
        .collect();
    Share {
        table: Table::ours(family),
        chains,
        elements,
    }
}

/// Returns to the DNAT rule if the conditions hold, and otherwise ends our NAT for the flow.
fn gate(conditions: &[String]) -> Option<Chain> {
    let text = Some(conditions.join(" ")).filter(|text| !text.is_empty())?;
    let rules = vec![
        ("the conditions hold".into(), format!("{text} return")),
        ("they do not".into(), "accept".into()),
    ];
    Some(Chain {
        name: format!("ports_if_{}", cni::digest(&text, 16)),
        hook: None,
        rules: Rules::Text(rules),
    })
}

fn hairpin(snat: Snat, target: IpNetwork) -> Option<Chain> {
    let family = Family::of(target.ip());
    let from = |comment, sources| {
        Rule::new(comment)
            .within(Load::Source(family), sources)
            .masquerade()
    };
    match snat {
        Snat::Never => None,
        Snat::Always => Some(chain(
            "hairpin_all",
            vec![Rule::new("from anywhere").masquerade()],
        )),
        Snat::Hairpin => {
            let rules = vec![
                from("from the subnet", subnet_of(target)),
                from("from localhost", localhost(family)),
            ];
            Some(chain(name_for("hairpin", subnet_of(target)), rules))
        }
    }
}

fn port_chains(family: Family) -> Vec<Chain> {
    const DISPATCH: &str = "published_ports";
    const IPS_DST_NAT: u32 = 1 << 5;
    // Conntrack label 104 tells our DNAT from another's, such as kube-proxy's to
    // the same container. A packet mark would be seen by everybody's rules.
    let label = [0_u64, 1 << (104 - 64)].map(u64::to_ne_bytes).concat();
    let destination = Load::Destination(family);
    let (port, address_port) = (
        [Load::Protocol, Load::DestinationPort],
        [destination, Load::Protocol, Load::DestinationPort],
    );

    let mut dispatch = vec![
        Rule::new("note that the flow came by").label_flow(&label),
        Rule::new("conditions for one address").listed(&address_port, ADDRESS_CONDITIONS),
        Rule::new("ports on one address").dnat(family, &address_port, ADDRESS_PORTS),
        Rule::new("conditions for every address").listed(&port, CONDITIONS),
        Rule::new("ports on every address").dnat(family, &port, PORTS),
    ];
    if family == Family::V6 {
        // Refused at once, a client of "localhost" goes on to 127.0.0.1. Captured, it would hang.
        dispatch.insert(
            0,
            Rule::new("::1 cannot leave the host")
                .within(destination, localhost(family))
                .leave(),
        );
    }
    let entry = || {
        vec![
            Rule::new("traffic to the host")
                .is(Load::DestinationType, libc::RTN_LOCAL.into())
                .jump(DISPATCH),
        ]
    };
    let hairpin = Rule::new("traffic to published ports")
        .has_any(Load::FlowStatus, &IPS_DST_NAT.to_ne_bytes())
        .has_any(Load::FlowLabels, &label)
        .listed(&[destination], HAIRPINS);
    let mut chains = vec![
        chain(DISPATCH, dispatch),
        hooked(
            "ports_prerouting",
            ("nat", NF_INET_PRE_ROUTING, DNAT_PRIORITY),
            entry(),
        ),
        hooked(
            "ports_output",
            ("nat", NF_INET_LOCAL_OUT, DNAT_PRIORITY),
            entry(),
        ),
        hooked(
            "ports_postrouting",
            ("nat", NF_INET_POST_ROUTING, SNAT_PRIORITY),
            vec![hairpin],
        ),
    ];
    if family == Family::V4 {
        // route_localnet lifts the kernel's own check. Before NAT, no honest packet has these addresses.
        let guard = |comment, end| {
            Rule::new(comment)
                .within(end, localhost(family))
                .is_not(Load::InputIndex, LOOPBACK_INDEX)
                .discard()
        };
        let rules = vec![
            guard("only the host reaches localhost", destination),
            guard("only the host is localhost", Load::Source(family)),
        ];
        chains.push(hooked(
            "localhost_guard",
            ("filter", NF_INET_PRE_ROUTING, libc::NF_IP_PRI_RAW),
            rules,
        ));
    }
    chains
}

/// The bit of a mark rule's comment.
pub(crate) fn mark_bit_in(comment: &str) -> Option<u8> {
    comment.strip_prefix("clear bit ")?.parse().ok()
}

/// An accept here could not override a drop in iptables' FORWARD chain. So
/// container traffic carries a mark while it passes that chain, where one rule accepts it.
pub(crate) fn forward(family: Family, bit: u8, addresses: &[IpAddr]) -> Share {
    const ESTABLISHED_OR_RELATED: u32 = 0b110;
    let mark = 1_u32.rotate_left(bit.into());
    let clear = || Rule::new(format!("clear bit {bit}")).mark(mark, false);
    let marking = vec![
        clear(),
        Rule::new("traffic from containers")
            .listed(&[Load::Source(family)], FORWARDED)
            .mark(mark, true),
        Rule::new("replies to containers")
            .listed(&[Load::Destination(family)], FORWARDED)
            .has_any(Load::FlowState, &ESTABLISHED_OR_RELATED.to_ne_bytes())
            .mark(mark, true),
    ];
    let chains = vec![
        hooked("forward_mark", ("filter", NF_INET_FORWARD, -1), marking),
        hooked(UNMARK_CHAIN, ("filter", NF_INET_FORWARD, 1), vec![clear()]),
    ];
    let element = |&address| {
        let meaning = format!("the forwarding rule for {address}");
        Element {
            set: FORWARDED,
            key: octets(address),
            value: Value::None,
            meaning,
        }
    };
    Share {
        table: Table::ours(family),
        chains,
        elements: addresses.iter().map(element).collect(),
    }
}

pub(crate) fn source_filter(port: &str, mac: Mac) -> Share {
    let mut name = port.as_bytes().to_vec();
    name.resize(libc::IFNAMSIZ, 0);
    let rule = Rule::new("frames with another's MAC")
        .listed(&[Load::InputName], FILTERED_PORTS)
        .unlisted(&[Load::InputName, Load::SourceMac], PORT_MACS)
        .discard();
    let element = |set, key, meaning| Element {
        set,
        key,
        value: Value::None,
        meaning,
    };
    Share {
        table: Table::OUR_BRIDGE,
        chains: vec![hooked(
            "source_filter",
            (
                "filter",
                libc::NF_BR_PRE_ROUTING,
                libc::NF_BR_PRI_NAT_DST_BRIDGED,
            ),
            vec![rule],
        )],
        elements: vec![
            element(
                PORT_MACS,
                concatenate(&[&name, &mac.0]),
                format!("the macspoofchk rule that admits {mac}"),
            ),
            element(
                FILTERED_PORTS,
                name,
                format!("the macspoofchk rule for {port}"),
            ),
        ],
    }
}
