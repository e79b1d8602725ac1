//! Published ports: DNAT, its conditions, hairpin masquerading and the localhost guard.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnetwork::IpNetwork;
use kernel::{Family, address_from, octets, subnet_of};
use libc::{NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING};

use super::{
    ADDRESS_CONDITIONS, ADDRESS_PORTS, CONDITIONS, DNAT_PRIORITY, HAIRPINS, PORTS, SNAT_PRIORITY,
    TO_CONTAINER, chain, hooked, name_for, network,
};
use crate::nft::expression::{Load, Rule};
use crate::nft::model::{Chain, Element, Rules, Set, Share, Table, Value, concatenate};
use crate::{HostPort, Protocol, Publication, Snat};

const LOOPBACK_INDEX: u32 = 1;

fn localhost(family: Family) -> IpNetwork {
    family.pick(
        network(Ipv4Addr::LOCALHOST, 8),
        network(Ipv6Addr::LOCALHOST, 128),
    )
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
                .equal(Load::DestinationType, libc::RTN_LOCAL.into())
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
        // route_localnet lifts the kernel's own check. Before NAT, no honest packet has these
        // addresses.
        let guard = |comment, end| {
            Rule::new(comment)
                .within(end, localhost(family))
                .unequal(Load::InputIndex, LOOPBACK_INDEX)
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
