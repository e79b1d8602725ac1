//! The reference plugins' rules.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use cni::{AttachmentId, Key};
use ipnetwork::IpNetwork;
use kernel::Family;

use super::rule::MULTIPORT_LIMIT;
use super::{Rule, Target, Test, Tool};
pub(crate) use crate::chain_name::FORWARD;
use crate::nft::layout::{localhost, multicast};
use crate::{
    ChainName, Forwarding, HostPort, IngressPolicy, MasqueradeMark, Passage, PortMappings,
    Protocol, Purpose, Snat,
};

/// The built-in chain that jumps to `CNI-FORWARD`.
pub(super) const BUILT_IN: &str = "FORWARD";
pub(crate) const PORTS: &str = "CNI-HOSTPORT-DNAT";
pub(crate) const PORTS_PREFIX: &str = "CNI-DN-";
/// Holds a marker for each owner and address. Nothing jumps here.
pub(crate) const OWNERS: &str = "HOLDFAST-OWNERS";
/// Is empty, so a packet that goes to it leaves the chain it was in. Unlike a RETURN, that is known
/// for ours even if `nft` has saved the rule without its comment.
pub(crate) const BYPASS: &str = "HOLDFAST-BYPASS";
const SET_MARK: &str = "CNI-HOSTPORT-SETMARK";
const MASQUERADE_MARKED: &str = "CNI-HOSTPORT-MASQ";
pub(super) const STAGE_1: &str = "CNI-ISOLATION-STAGE-1";
const STAGE_2: &str = "CNI-ISOLATION-STAGE-2";
/// Starts the comment of a rule that the reference does not have.
pub(crate) const OUR_COMMENT: &str = "holdfast:";

/// Where a missing shared rule goes.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    First,
    Last,
    /// First, but for a jump to this chain, and in a repair for the operator's drops.
    Behind(&'static str),
}

/// An attachment's rules in one table, and the shared ones that lead to them.
pub(crate) struct Share {
    pub tool: Tool,
    pub table: &'static str,
    pub shared: Vec<(Place, Rule)>,
    /// Those of the attachment's own chain come first.
    pub own: Vec<Rule>,
    /// For each port on a single address, a jump that goes first where another's wildcard would
    /// take it.
    pub overrides: Vec<(HostPort, Rule)>,
    /// The addresses that `own` is about.
    pub addresses: Vec<IpAddr>,
    /// Somebody else's chain that `own` jumps to.
    pub needs: Option<ChainName>,
}

impl Share {
    fn new(tool: Tool, table: &'static str) -> Self {
        Self {
            tool,
            table,
            shared: Vec::new(),
            own: Vec::new(),
            overrides: Vec::new(),
            addresses: Vec::new(),
            needs: None,
        }
    }

    /// Takes in the ports of a further entry of the list.
    pub fn absorb(&mut self, mut other: Self) {
        (other.shared).retain(|(_, rule)| !self.shared.iter().any(|(_, known)| known == rule));
        self.shared.extend(other.shared);
        self.own.extend(other.own);
        self.own.sort_by_key(|rule| rule.chain == PORTS);
        self.overrides.extend(other.overrides);
        self.addresses.extend(other.addresses);
        self.addresses.dedup();
        self.needs = self.needs.take().or(other.needs);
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

pub(crate) fn masquerade(
    tool: Tool,
    id: &AttachmentId,
    addresses: &[IpNetwork],
    excluded: &[IpNetwork],
) -> Share {
    let (chain, comment) = (chain_named("CNI-", &id.key()), comment("", id));
    let rule = |chain| Rule::new(chain).commented(&comment);
    let mut own = Vec::new();
    for &subnet in addresses.iter().chain(excluded) {
        let keep_source = rule(&chain)
            .when(Test::Destination(subnet))
            .then(Target::Accept);
        if !own.contains(&keep_source) {
            own.push(keep_source);
        }
    }
    let to_multicast = Test::Destination(multicast(tool.family));
    own.push(rule(&chain).unless(to_multicast).then(Target::Masquerade));
    let addresses: Vec<_> = addresses.iter().map(|address| address.ip()).collect();
    let jump = |&address: &IpAddr| {
        rule("POSTROUTING")
            .when(Test::Source(address.into()))
            .jump(&chain)
    };
    own.extend(addresses.iter().map(jump));
    Share {
        own,
        addresses,
        ..Share::new(tool, "nat")
    }
}

/// With no `routes`, as when every `hostIP` is of the other family, the chain is empty. The
/// reference's CHECK looks for it all the same.
pub(crate) fn ports(
    tool: Tool,
    id: &AttachmentId,
    port_mappings: &PortMappings,
    target: IpNetwork,
    routes: &[(HostPort, SocketAddr)],
) -> Share {
    let chain = chain_named(PORTS_PREFIX, &id.key());
    let mut nat = shared_for_ports(tool, port_mappings);
    nat.addresses.push(target.ip());
    // The first match wins, so a port on one address must come before the same on all.
    let (wildcards, specific): (Vec<_>, Vec<_>) = routes
        .iter()
        .copied()
        .partition(|(port, _)| port.is_wildcard());
    for &(port, to) in specific.iter().chain(&wildcards) {
        nat.own
            .extend(rules_for_port(&chain, port_mappings, target, port, to));
    }
    if let MasqueradeMark::Chain(external) = &port_mappings.mark
        && nat.own.iter().any(|rule| rule.jumps_to() == Some(external))
    {
        nat.needs = Some(external.clone());
    }

    let conditions = port_mappings.conditions(tool.family);
    let jump = |protocol: Protocol, ports: &[u16]| {
        let mut rule = Rule::new(PORTS)
            .when(Test::Protocol(protocol))
            .when(Test::Ports(ports.into()));
        if !conditions.is_empty() {
            rule = rule.when(Test::Other(conditions.into()));
        }
        rule.jump(&chain)
    };
    for (_, protocol) in Protocol::NAMES {
        let mappings = port_mappings
            .mappings
            .iter()
            .filter(|mapping| mapping.protocol == protocol);
        let ports: Vec<_> = mappings.map(|mapping| mapping.host_port).collect();
        let jumps = (ports.chunks(MULTIPORT_LIMIT)).map(|ports| jump(protocol, ports));
        nat.own
            .extend(jumps.map(|jump| jump.commented(comment("dnat ", id))));
    }
    nat.overrides.extend(specific.iter().map(|&(port, _)| {
        let comment = format!("{OUR_COMMENT} {} before a wildcard", port.address);
        let jump = jump(port.protocol, &[port.port]).when(Test::Destination(port.address.into()));
        (port, jump.commented(comment))
    }));
    nat
}

fn for_port(chain: &str, port: HostPort) -> Rule {
    let rule = Rule::new(chain)
        .when(Test::Protocol(port.protocol))
        .when(Test::Port(port.port));
    match port.is_wildcard() {
        true => rule,
        false => rule.when(Test::Destination(port.address.into())),
    }
}

/// The rule that shuts a port to the network, if it is on localhost. A neighbour can address a
/// packet to 127.0.0.1, and DNAT comes before the kernel's check.
pub(crate) fn localhost_only(chain: &str, port: HostPort) -> Option<Rule> {
    localhost(Family::V4).contains(port.address).then(|| {
        for_port(chain, port)
            .unless(Test::FromHost)
            .commented(format!(
                "{OUR_COMMENT} a port on localhost is for the host alone"
            ))
            .then(Target::Return)
    })
}

/// Leaves a port on one address to another back end.
pub(crate) fn bypass(port: HostPort) -> Rule {
    for_port(PORTS, port)
        .commented(format!("{OUR_COMMENT} another back end has this address"))
        .then(Target::Goto(BYPASS.into()))
}

pub(crate) fn bypassed_port(rule: &Rule, family: Family) -> Option<HostPort> {
    match &rule.target {
        Target::Goto(chain) if chain == BYPASS => rule.host_port(family),
        _ => None,
    }
}

pub(crate) fn is_our_addition(rule: &Rule) -> bool {
    rule.comment.starts_with(OUR_COMMENT)
}

fn rules_for_port(
    chain: &str,
    port_mappings: &PortMappings,
    target: IpNetwork,
    port: HostPort,
    to: SocketAddr,
) -> Vec<Rule> {
    let mut rules = Vec::from_iter(localhost_only(chain, port));
    let mark_chain = match &port_mappings.mark {
        MasqueradeMark::Bit(_) => SET_MARK,
        MasqueradeMark::Chain(external) => external,
    };
    let masqueraded = match (port_mappings.snat, port.family()) {
        (Snat::Never, _) => vec![],
        (Snat::Always, family) => vec![family.everything()],
        (Snat::Hairpin, Family::V4) => vec![target, IpAddr::from(Ipv4Addr::LOCALHOST).into()],
        (Snat::Hairpin, Family::V6) => vec![target],
    };
    let mark = |sources| {
        for_port(chain, port)
            .when(Test::Source(sources))
            .jump(mark_chain)
    };
    rules.extend(masqueraded.into_iter().map(mark));
    rules.push(for_port(chain, port).then(Target::Dnat(to)));
    rules
}

fn shared_for_ports(tool: Tool, port_mappings: &PortMappings) -> Share {
    let mut nat = Share::new(tool, "nat");
    let entry = |hook| (Place::Last, Rule::new(hook).when(Test::ToHost).jump(PORTS));
    nat.shared.extend(["PREROUTING", "OUTPUT"].map(entry));
    if tool.family == Family::V6 {
        let rule = Rule::new(PORTS)
            .when(Test::Destination(localhost(tool.family)))
            .commented(format!("{OUR_COMMENT} ::1 cannot leave the host"));
        nat.shared.push((Place::First, rule.then(Target::Return)));
    }
    if let (Snat::Hairpin | Snat::Always, &MasqueradeMark::Bit(bit)) =
        (port_mappings.snat, &port_mappings.mark)
    {
        let mark = 1_u32.rotate_left(bit.into());
        let set = Rule::new(SET_MARK).commented("CNI portfwd masquerade mark");
        let marked = Rule::new(MASQUERADE_MARKED).when(Test::Mark(mark));
        let jump = Rule::new("POSTROUTING").commented("CNI portfwd requiring masquerade");
        nat.shared.extend([
            (Place::Last, set.then(Target::Mark(mark))),
            (Place::Last, marked.then(Target::Masquerade)),
            (Place::First, jump.jump(MASQUERADE_MARKED)),
        ]);
    }
    nat
}

/// The rule by which Nomad lets new connections in to its bridge.
pub(crate) fn admin_accept(admin_chain: &str, bridge: &str, subnet: IpNetwork) -> Rule {
    Rule::new(admin_chain)
        .when(Test::Destination(subnet))
        .when(Test::Output(bridge.into()))
        .then(Target::Accept)
}

pub(crate) fn accepts_for(address: IpAddr) -> [Rule; 2] {
    let accept = || Rule::new(FORWARD).then(Target::Accept);
    [
        accept()
            .when(Test::Destination(address.into()))
            .when(Test::Established),
        accept().when(Test::Source(address.into())),
    ]
}

/// Lets in the connections that DNAT has led to these ports of a container, and no others.
fn admissions(address: IpAddr, ports: &BTreeSet<(IpAddr, Protocol, u16)>) -> Vec<Rule> {
    let mut rules = Vec::new();
    for (_, protocol) in Protocol::NAMES {
        let numbers = ports.range((address, protocol, 0)..=(address, protocol, u16::MAX));
        let numbers = Vec::from_iter(numbers.map(|&(_, _, port)| port));
        rules.extend(numbers.chunks(MULTIPORT_LIMIT).map(|ports| {
            Rule::new(FORWARD)
                .when(Test::Destination(address.into()))
                .when(Test::Protocol(protocol))
                .when(Test::Ports(ports.into()))
                .when(Test::Redirected)
                .then(Target::Accept)
        }));
    }
    rules
}

/// It takes no notice of the ports, which `nft` rewords when it saves a ruleset.
pub(crate) fn is_an_admission(rule: &Rule) -> bool {
    rule.target == Target::Accept && rule.tests().any(|test| *test == Test::Redirected)
}

/// Whether it is one of the rules that let the traffic of `address` pass.
pub(crate) fn is_an_accept_for(rule: &Rule, address: IpAddr) -> bool {
    accepts_for(address).contains(rule)
        || (is_an_admission(rule) && rule.subject() == Some(address))
}

pub(crate) fn forward(
    family: Family,
    forwarding: &Forwarding,
    passage: &Passage,
    addresses: &[IpAddr],
    admitted: &BTreeSet<(IpAddr, Protocol, u16)>,
) -> Share {
    let flavour = passage.flavour;
    let mut filter = Share::new(Tool { flavour, family }, "filter");
    if forwarding.zone.is_none() {
        let admin: &str = &forwarding.admin_chain;
        let to_ours = Rule::new("FORWARD").commented("CNI firewall plugin rules");
        let to_admin = Rule::new(FORWARD).commented("CNI firewall plugin admin overrides");
        filter.shared = vec![
            // Ahead of the isolation rules, our accepts would undo them.
            (Place::Behind(STAGE_1), to_ours.jump(FORWARD)),
            (Place::First, to_admin.jump(admin)),
        ];
        filter.own = addresses.iter().copied().flat_map(accepts_for).collect();
        for &address in addresses {
            filter.own.extend(admissions(address, admitted));
        }
        filter.addresses = addresses.into();
    }
    if let Some(bridge) = &forwarding.bridge {
        let subnets = passage
            .admin_accepts
            .iter()
            .filter(|subnet| family.has(subnet.ip()));
        let accept = |&subnet| {
            (
                Place::Last,
                admin_accept(&forwarding.admin_chain, bridge, subnet),
            )
        };
        filter.shared.extend(subnets.map(accept));
        filter.shared.extend(isolation(forwarding.policy, bridge));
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
    let comment = |policy| format!("CNI firewall plugin rules (ingressPolicy: {policy})");
    let common = |chain| Rule::new(chain).commented(comment("same-bridge|isolated"));
    let from_bridge = || {
        Rule::new(STAGE_1)
            .when(Test::Input(bridge.into()))
            .commented(comment(name))
    };
    let to_bridge = || Test::Output(bridge.into());
    let mut rules = vec![
        (
            Place::First,
            common(STAGE_2).when(to_bridge()).then(Target::Drop),
        ),
        (Place::Last, common(STAGE_2).then(Target::Return)),
        (
            Place::First,
            from_bridge().unless(to_bridge()).jump(STAGE_2),
        ),
        (Place::Last, common(STAGE_1).then(Target::Return)),
        (Place::First, common("FORWARD").jump(STAGE_1)),
    ];
    if policy == IngressPolicy::Isolated {
        rules.push((
            Place::First,
            from_bridge().when(to_bridge()).then(Target::Drop),
        ));
    }
    rules
}
