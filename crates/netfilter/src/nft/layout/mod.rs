//! The chains and sets of our tables, and the elements that an attachment adds.

mod ports;

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use kernel::{Family, Mac, octets, subnet_of};
use libc::{NF_INET_FORWARD, NF_INET_POST_ROUTING};

use super::expression::{Load, Rule};
use super::model::Datatype::{self, Address, LinkName, Mark, Port};
use super::model::{Chain, Element, Hook, Maps, Rules, Set, Share, Table, Value, concatenate};
use crate::Purpose;

pub(crate) use ports::{place_of, port_at, ports};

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
