//! The reference plugins' rules, in the words and order that `iptables-save` gives them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use cni::{AttachmentId, Key};
use ipnetwork::IpNetwork;
use kernel::Family;

use super::{Rule, Tool};
use crate::nft::layout::multicast;
use crate::{
    Admission, HostPort, IngressPolicy, MasqueradeMark, Passage, Protocol, Publication, Purpose,
    Snat,
};

pub(crate) const PORTS: &str = "CNI-HOSTPORT-DNAT";
pub(crate) const PORTS_PREFIX: &str = "CNI-DN-";
pub(crate) const FORWARD: &str = "CNI-FORWARD";
/// Holds a stake for each owner and address. Nothing jumps here.
pub(crate) const STAKES: &str = "HOLDFAST-OWNERS";
const SET_MARK: &str = "CNI-HOSTPORT-SETMARK";
const MASQUERADE_MARKED: &str = "CNI-HOSTPORT-MASQ";
const STAGE_1: &str = "CNI-ISOLATION-STAGE-1";
const STAGE_2: &str = "CNI-ISOLATION-STAGE-2";
/// Starts the comment of a shared rule that the reference does not have.
pub(crate) const OUR_COMMENT: &str = "holdfast:";

/// Where a missing shared rule goes.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    First,
    Last,
    /// First, but for a jump to this chain.
    Behind(&'static str),
}

/// An attachment's rules in one table, and the shared ones that lead to them.
pub(crate) struct Share {
    pub tool: Tool,
    pub table: &'static str,
    /// Chains that are jumped to and may be empty.
    pub chains: Vec<String>,
    pub shared: Vec<(Place, Rule)>,
    /// Those of the attachment's own chain come first.
    pub own: Vec<Rule>,
    /// For each port on a single address, a jump that goes first where another's wildcard would
    /// take it.
    pub overrides: Vec<(HostPort, Rule)>,
    /// The addresses that `own` is about.
    pub addresses: Vec<IpAddr>,
    /// Whether the jumps carry conditions, which iptables may reword.
    pub conditional: bool,
}

impl Share {
    fn new(tool: Tool, table: &'static str) -> Self {
        Self {
            tool,
            table,
            chains: Vec::new(),
            shared: Vec::new(),
            own: Vec::new(),
            overrides: Vec::new(),
            addresses: Vec::new(),
            conditional: false,
        }
    }
}

/// The table of a purpose, and the shared chain where an attachment's rules of it start.
pub(crate) fn entry_of(purpose: Purpose) -> Option<(&'static str, &'static str)> {
    match purpose {
        Purpose::Ports => Some(("nat", PORTS)),
        Purpose::Masquerade => Some(("nat", "POSTROUTING")),
        Purpose::Forward => Some(("filter", FORWARD)),
        Purpose::SourceFilter => None,
    }
}

/// A container's chain: a prefix and as much of the digest as fits in 28 characters.
pub(crate) fn chain_named(prefix: &str, key: &Key) -> String {
    prefix
        .chars()
        .chain(key.reference_digest().chars())
        .take(28)
        .collect()
}

pub(crate) fn own_chain(purpose: Purpose, key: &Key) -> Option<String> {
    match purpose {
        Purpose::Ports => Some(chain_named(PORTS_PREFIX, key)),
        Purpose::Masquerade => Some(chain_named("CNI-", key)),
        Purpose::Forward | Purpose::SourceFilter => None,
    }
}

fn comment(prefix: &str, id: &AttachmentId) -> String {
    const LONGEST: usize = 255;
    let whole = format!("{prefix}name: \"{}\" id: \"{}\"", id.network, id.container);
    if whole.len() <= LONGEST {
        whole
    } else {
        whole
            .chars()
            .take(LONGEST - 3)
            .chain("...".chars())
            .collect()
    }
}

fn bit_and_mask(bit: u8) -> String {
    format!("{0:#x}/{0:#x}", 1_u32.rotate_left(bit.into()))
}

pub(crate) fn masquerade(tool: Tool, id: &AttachmentId, addresses: &[IpNetwork]) -> Share {
    let (chain, comment) = (chain_named("CNI-", &id.key()), comment("", id));
    let mut own = Vec::new();
    for &address in addresses {
        let within_subnet = Rule::new(&chain)
            .matching("-d", address)
            .commented(&comment)
            .to("ACCEPT");
        if !own.contains(&within_subnet) {
            own.push(within_subnet);
        }
    }
    own.push(
        Rule::new(&chain)
            .says("!")
            .matching("-d", multicast(tool.family))
            .commented(&comment)
            .to("MASQUERADE"),
    );
    let addresses: Vec<_> = addresses.iter().map(|address| address.ip()).collect();
    own.extend(addresses.iter().map(|&address| {
        Rule::new("POSTROUTING")
            .matching("-s", address)
            .commented(&comment)
            .to(&chain)
    }));
    Share {
        own,
        addresses,
        ..Share::new(tool, "nat")
    }
}

pub(crate) fn ports(
    tool: Tool,
    id: &AttachmentId,
    publication: &Publication,
    target: IpNetwork,
    routes: &[(HostPort, SocketAddr)],
) -> Vec<Share> {
    let chain = chain_named(PORTS_PREFIX, &id.key());
    let mut nat = shared_for_ports(tool, publication);
    let mark_chain = match &publication.mark {
        MasqueradeMark::Bit(_) => SET_MARK,
        MasqueradeMark::Chain(external) => external,
    };
    let masqueraded = match (publication.snat, tool.family) {
        (Snat::Never, _) => vec![],
        (Snat::Always, family) => vec![family.everything()],
        (Snat::Hairpin, Family::V4) => vec![target, IpAddr::from(Ipv4Addr::LOCALHOST).into()],
        (Snat::Hairpin, Family::V6) => vec![target],
    };
    // The first match wins, so a port on one address must come before the same on all.
    let (wildcards, specific): (Vec<_>, Vec<_>) =
        routes.iter().partition(|(port, _)| port.is_wildcard());
    for &&(port, to) in specific.iter().chain(&wildcards) {
        let from = |sources: IpNetwork| {
            let destination = if port.is_wildcard() {
                tool.family.everything()
            } else {
                port.address.into()
            };
            let rule = Rule::new(&chain)
                .matching("-s", sources)
                .matching("-d", destination);
            rule.with("-p", port.protocol)
                .with("-m", port.protocol)
                .with("--dport", port.port)
        };
        nat.own.extend(
            masqueraded
                .iter()
                .map(|&sources| from(sources).to(mark_chain)),
        );
        nat.own.push(
            from(tool.family.everything())
                .to("DNAT")
                .with("--to-destination", to),
        );
    }

    let (conditions, comment) = (publication.conditions(tool.family), comment("dnat ", id));
    let jump = |start: Rule, protocol: Protocol, comment: &str, ports: String| {
        let rule = start
            .with("-p", protocol)
            .commented(comment)
            .says("-m multiport")
            .with("--dports", ports);
        rule.with_words(conditions.iter().map(String::as_str))
            .to(&chain)
    };
    for (_, protocol) in Protocol::NAMES {
        let mappings = publication
            .mappings
            .iter()
            .filter(|mapping| mapping.protocol == protocol);
        let ports: Vec<_> = mappings
            .map(|mapping| mapping.host_port.to_string())
            .collect();
        // The multiport match holds fifteen.
        nat.own.extend(
            ports
                .chunks(15)
                .map(|ports| jump(Rule::new(PORTS), protocol, &comment, ports.join(","))),
        );
    }
    nat.overrides.extend(specific.iter().map(|&&(port, _)| {
        let comment = format!("{OUR_COMMENT} {} before a wildcard", port.address);
        (
            port,
            jump(
                Rule::new(PORTS).matching("-d", port.address),
                port.protocol,
                &comment,
                port.port.to_string(),
            ),
        )
    }));
    nat.conditional = !conditions.is_empty();
    nat.addresses.push(target.ip());
    [nat]
        .into_iter()
        .chain((tool.family == Family::V4).then(|| localhost_guard(tool)))
        .collect()
}

fn shared_for_ports(tool: Tool, publication: &Publication) -> Share {
    let mut nat = Share::new(tool, "nat");
    nat.chains.push(PORTS.into());
    nat.shared.extend(["PREROUTING", "OUTPUT"].map(|hook| {
        (
            Place::Last,
            Rule::new(hook)
                .says("-m addrtype --dst-type LOCAL")
                .to(PORTS),
        )
    }));
    if tool.family == Family::V6 {
        let rule = Rule::new(PORTS).matching("-d", IpAddr::from(Ipv6Addr::LOCALHOST));
        nat.shared.push((
            Place::First,
            rule.commented(format!("{OUR_COMMENT} ::1 cannot leave the host"))
                .to("RETURN"),
        ));
    }
    if let (Snat::Hairpin | Snat::Always, &MasqueradeMark::Bit(bit)) =
        (publication.snat, &publication.mark)
    {
        let mark = bit_and_mask(bit);
        nat.shared.extend([
            (
                Place::Last,
                Rule::new(SET_MARK)
                    .commented("CNI portfwd masquerade mark")
                    .to("MARK")
                    .with("--set-xmark", &mark),
            ),
            (
                Place::Last,
                Rule::new(MASQUERADE_MARKED)
                    .says("-m mark")
                    .with("--mark", &mark)
                    .to("MASQUERADE"),
            ),
            (
                Place::First,
                Rule::new("POSTROUTING")
                    .commented("CNI portfwd requiring masquerade")
                    .to(MASQUERADE_MARKED),
            ),
        ]);
    }
    nat
}

/// route_localnet lifts the kernel's own check. Before NAT, no honest packet has these addresses.
fn localhost_guard(tool: Tool) -> Share {
    let guard = |end, comment| {
        let rule = Rule::new("PREROUTING")
            .with(end, "127.0.0.0/8")
            .says("! -i lo");
        (
            Place::First,
            rule.commented(format!("{OUR_COMMENT} {comment}"))
                .to("DROP"),
        )
    };
    let shared = vec![
        guard("-s", "only the host is localhost"),
        guard("-d", "only the host reaches localhost"),
    ];
    Share {
        shared,
        ..Share::new(tool, "raw")
    }
}

/// The rule by which Nomad lets new connections in to its bridge.
pub(crate) fn admin_accept(admin_chain: &str, bridge: &str, subnet: IpNetwork) -> Rule {
    Rule::new(admin_chain)
        .matching("-d", subnet)
        .with("-o", bridge)
        .to("ACCEPT")
}

pub(crate) fn accepts_for(address: IpAddr) -> [Rule; 2] {
    [
        Rule::new(FORWARD)
            .matching("-d", address)
            .says("-m conntrack --ctstate RELATED,ESTABLISHED")
            .to("ACCEPT"),
        Rule::new(FORWARD).matching("-s", address).to("ACCEPT"),
    ]
}

pub(crate) fn forward(
    family: Family,
    admission: &Admission,
    passage: &Passage,
    addresses: &[IpAddr],
) -> Share {
    let mut filter = Share::new(
        Tool {
            flavour: passage.flavour,
            family,
        },
        "filter",
    );
    if admission.zone.is_none() {
        let admin: &str = &admission.admin_chain;
        filter.chains = vec![FORWARD.into(), admin.into()];
        filter.shared = vec![
            // Ahead of the isolation rules, our accepts would undo them.
            (
                Place::Behind(STAGE_1),
                Rule::new("FORWARD")
                    .commented("CNI firewall plugin rules")
                    .to(FORWARD),
            ),
            (
                Place::First,
                Rule::new(FORWARD)
                    .commented("CNI firewall plugin admin overrides")
                    .to(admin),
            ),
        ];
        if let Some(bit) = passage.mark_bit {
            let rule = Rule::new(FORWARD)
                .says("-m mark")
                .with("--mark", bit_and_mask(bit));
            filter.shared.push((
                Place::Last,
                rule.commented(format!("{OUR_COMMENT} container traffic"))
                    .to("ACCEPT"),
            ));
        } else {
            filter.own = addresses.iter().copied().flat_map(accepts_for).collect();
            filter.addresses = addresses.into();
        }
    }
    if let Some(bridge) = &admission.bridge {
        let subnets = passage
            .admin_accepts
            .iter()
            .filter(|subnet| family.has(subnet.ip()));
        filter.shared.extend(subnets.map(|&subnet| {
            (
                Place::Last,
                admin_accept(&admission.admin_chain, bridge, subnet),
            )
        }));
        filter.shared.extend(isolation(admission.policy, bridge));
    }
    filter
}

/// Traffic from one such bridge to another is dropped, and with `isolated` also that within one.
fn isolation(policy: IngressPolicy, bridge: &str) -> Vec<(Place, Rule)> {
    let name = match policy {
        IngressPolicy::Open => return Vec::new(),
        IngressPolicy::SameBridge => "same-bridge",
        IngressPolicy::Isolated => "isolated",
    };
    let [own, common] = [name, "same-bridge|isolated"]
        .map(|name| format!("CNI firewall plugin rules (ingressPolicy: {name})"));
    let from_bridge = Rule::new(STAGE_1).with("-i", bridge);
    let mut rules = vec![
        (
            Place::First,
            Rule::new(STAGE_2)
                .with("-o", bridge)
                .commented(&common)
                .to("DROP"),
        ),
        (
            Place::Last,
            Rule::new(STAGE_2).commented(&common).to("RETURN"),
        ),
        (
            Place::First,
            from_bridge
                .clone()
                .says("!")
                .with("-o", bridge)
                .commented(&own)
                .to(STAGE_2),
        ),
        (
            Place::Last,
            Rule::new(STAGE_1).commented(&common).to("RETURN"),
        ),
        (
            Place::First,
            Rule::new("FORWARD").commented(&common).to(STAGE_1),
        ),
    ];
    if policy == IngressPolicy::Isolated {
        rules.push((
            Place::First,
            from_bridge.with("-o", bridge).commented(&own).to("DROP"),
        ));
    }
    rules
}
