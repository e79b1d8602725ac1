//! The chains and sets of our tables, and the elements that an attachment adds.
//!
//! Operators save rulesets with `nft list ruleset`, and a file that does not load leaves the host
//! with no firewall. So nothing here is beyond nft 0.9.8, which cannot load a map to pairs.

mod ports;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use cni::digest;
use ipnetwork::IpNetwork;
use kernel::{Family, Mac, octets, subnet_of};
use libc::NF_INET_POST_ROUTING;

use super::model::Datatype::{self, Address, LinkName, Mark};
use super::model::{Element, Maps, concatenate};
use super::{Chain, Field, Hook, Match, Rule, Set, Share, Step, Table, Value, Verdict};
use crate::{Purpose, Role};

use ports::GATE_PREFIX;
pub(crate) use ports::{Scope, port_at, ports};

pub(crate) const OWNERS: Set = Set {
    name: "owners",
    key: &[Mark, Mark],
    maps: Maps::Nothing,
};
const MASQUERADED: Set = Set {
    name: "masqueraded",
    key: &[Address],
    maps: Maps::ToVerdict,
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

const MASQUERADE_PREFIX: &str = "masq_from_";
const HAIRPIN_PREFIX: &str = "hairpin_";

pub(crate) fn sets(purpose: Purpose) -> &'static [Set] {
    match purpose {
        Purpose::Ports => &ports::SETS,
        Purpose::Forward => &[],
        Purpose::Masquerade => &[MASQUERADED],
        Purpose::SourceFilter => &[FILTERED_PORTS, PORT_MACS],
    }
}

pub(crate) fn tables(purpose: Purpose) -> Vec<Table> {
    match purpose {
        Purpose::Ports | Purpose::Masquerade => Family::BOTH.map(Table::ours).into(),
        Purpose::SourceFilter => vec![Table::OUR_BRIDGE],
        // An accept in a table of ours could not override a drop in iptables.
        Purpose::Forward => Vec::new(),
    }
}

/// Whether a chain is for one subnet or one list of conditions, of which there can be any number.
pub(crate) fn goes_with_its_last_user(chain: &str) -> bool {
    [MASQUERADE_PREFIX, HAIRPIN_PREFIX, GATE_PREFIX]
        .iter()
        .any(|prefix| chain.starts_with(prefix))
}

/// A chain name that `nft` can read back: it takes no colons.
fn name_for(prefix: &str, subnet: IpNetwork) -> String {
    format!("{prefix}{subnet}").replace([':', '/'], "_")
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

pub(crate) fn localhost(family: Family) -> IpNetwork {
    family.pick(
        subnet_of(network(Ipv4Addr::LOCALHOST, 8)),
        network(Ipv6Addr::LOCALHOST, 128),
    )
}

pub(crate) fn masquerade(family: Family, addresses: &[IpNetwork], excluded: &[IpNetwork]) -> Share {
    let (mut chains, mut elements) = (Vec::new(), Vec::new());
    let keep_source = |comment, destinations: IpNetwork| {
        let mut rule = Rule::new(comment);
        if destinations.prefix() > 0 {
            rule = rule.when(Match::within(Field::Destination(family), destinations));
        }
        rule.verdict(Verdict::Return)
    };
    for &address in addresses {
        let mut name = name_for(MASQUERADE_PREFIX, subnet_of(address));
        if !excluded.is_empty() {
            // Containers of one subnet share a chain only if they exclude the same.
            let list = Vec::from_iter(excluded.iter().map(IpNetwork::to_string));
            name = format!("{name}_but_{}", digest(list.join(" "), 12));
        }
        let mut rules = vec![
            keep_source("keep the source within the subnet", address),
            keep_source("keep the source of multicast", multicast(family)),
        ];
        let exclude = |&subnet| keep_source("keep the source towards an excluded subnet", subnet);
        rules.extend(excluded.iter().map(exclude));
        rules.push(Rule::new("masquerade the rest").then(Step::Masquerade));
        elements.push(Element {
            set: MASQUERADED,
            key: octets(address.ip()),
            value: Value::Jump(name.clone()),
            role: Role::Masquerade(address.ip()),
        });
        chains.push(Chain::new(name, rules));
    }
    // Just after iptables' own NAT, as the reference appends its rules to the operator's.
    let hook = Hook::nat(NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC + 1);
    let dispatch =
        Rule::new("traffic from containers").dispatch(&[Field::Source(family)], MASQUERADED);
    chains.push(Chain::hooked("masq_postrouting", hook, vec![dispatch]));
    Share {
        table: Table::ours(family),
        chains,
        elements,
    }
}

pub(crate) fn source_filter(port: &str, mac: Mac) -> Share {
    let mut name = port.as_bytes().to_vec();
    name.resize(libc::IFNAMSIZ, 0);
    let rule = Rule::new("frames with another's MAC")
        .if_listed(&[Field::InputName], FILTERED_PORTS)
        .unless_listed(&[Field::InputName, Field::SourceMac], PORT_MACS)
        .verdict(Verdict::Drop);
    let hook = Hook::filter(libc::NF_BR_PRE_ROUTING, libc::NF_BR_PRI_NAT_DST_BRIDGED);
    let element = |set, key, role| Element {
        set,
        key,
        value: Value::None,
        role,
    };
    Share {
        table: Table::OUR_BRIDGE,
        chains: vec![Chain::hooked("source_filter", hook, vec![rule])],
        elements: vec![
            element(
                PORT_MACS,
                concatenate(&[&name, &mac.0]),
                Role::AllowedMac(mac),
            ),
            element(FILTERED_PORTS, name, Role::FilteredLink(port.into())),
        ],
    }
}
