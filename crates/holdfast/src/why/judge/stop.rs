//! Putting into words what stopped a packet, and what would let it pass.

use kernel::Family;
use ops::trace::{Action, Description, Edge, Hook, Packet, Place, Syntax};

use crate::why::facts::HostFacts;
use crate::why::journey::{End, Journey, Leg};
use crate::why::report::{Failure, Judgement, Kind, Stage};
use crate::why::target::protocol_of;

/// Which of a packet's ends is the container's, and so belongs in a rule that accepts it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heading {
    In,
    Reply,
    Out,
}

impl Heading {
    fn stage(self) -> Stage {
        match self {
            Self::Reply => Stage::Reply,
            Self::In | Self::Out => Stage::Firewall,
        }
    }
}

/// Such as "rule 3 of chain FORWARD in iptables' table filter".
pub fn name(place: &Place, description: &Description) -> String {
    let Place { table, chain, .. } = place;
    let (rule, table) = match &description.syntax {
        Syntax::Iptables { command, number } => (
            number.map(|number| format!("rule {number}")),
            format!("table {table} of {command}"),
        ),
        Syntax::Nft => (
            place
                .handle
                .map(|handle| format!("the rule with handle {handle}")),
            format!("nftables table {} {table}", place.family_name()),
        ),
    };
    match rule {
        Some(rule) => format!("{rule} in chain {chain}, in {table}"),
        None => format!("the policy of chain {chain}, in {table}"),
    }
}

pub fn description(journey: &Journey, place: &Place) -> Description {
    journey.rules.get(place).cloned().unwrap_or_default()
}

/// The rule that changed a packet's destination, if it is known to be one that does that.
pub fn redirecting_rule<'a>(journey: &Journey, leg: &'a Leg) -> Option<(&'a Place, Description)> {
    let mut described = leg
        .places()
        .map(|place| (place, description(journey, place)));
    described.find(|(_, description)| description.action == Action::Redirect)
}

/// Fails unless the packet passed the whole of the host's firewall.
pub fn on_host(host: &HostFacts, journey: &Journey, leg: &Leg, heading: Heading) -> Judgement {
    let stage = heading.stage();
    let place = match &leg.end {
        End::Delivered | End::Left(_) => return Ok(()),
        End::Lost => return Err(unreported(host, leg, heading)),
        End::Dropped(place) | End::Taken(place) => place,
    };
    let description = description(journey, place);
    let rule = name(place, &description);
    let (kind, cause) = match (&leg.end, description.action) {
        (End::Taken(_), _) => (
            Kind::Lost,
            format!("handed on, and not seen again, by {rule}"),
        ),
        (_, Action::Reject) => (Kind::Reject, format!("rejected by {rule}")),
        _ => (Kind::Drop, format!("dropped by {rule}")),
    };
    let failure = Failure::new(stage, kind, cause).details(description.text.clone());
    // firewalld 2 owns its table, so the kernel refuses anybody else's rule there.
    if place.table == "firewalld" {
        return Err(match place.chain.ends_with("_dnat") {
            true => failure
                .fix("firewalld has StrictForwardPorts=yes, and rejects a published port that it has \
                      not been told of. Set that to no in /etc/firewalld/firewalld.conf, or allow this one:")
                .command(forward_port_command(leg)),
            false => failure
                .fix("unless that is meant, allow it with firewall-cmd. To find the zone or policy:")
                .command("firewall-cmd --list-all-zones; firewall-cmd --list-all-policies".to_owned()),
        });
    }
    let is_ufw = leg.chains.iter().any(|chain| chain.starts_with("ufw"));
    let is_a_default = place.handle.is_none() || place.chain.contains("-reject-");
    if is_ufw
        && is_a_default
        && place.table == "filter"
        && leg.reached.hook == Hook::Forward
        && heading != Heading::Reply
    {
        return Err(failure
            .fix("ufw denies routed traffic that it has no rule for. Allow this:")
            .command(ufw_command(&leg.last, heading)));
    }
    Err(failure
        .fix("unless that is meant, accept it there, and in the saved ruleset too:")
        .command(accept_command(
            place,
            &description.syntax,
            &leg.last,
            heading,
        )))
}

/// The same for the container's own firewall, whose rules our programs do not list.
pub fn inside(leg: &Leg, heading: Heading) -> Judgement {
    let (kind, cause) = match &leg.end {
        End::Delivered | End::Left(_) => return Ok(()),
        End::Dropped(place) | End::Taken(place) => {
            let rule = name(place, &Description::default());
            (
                Kind::Drop,
                format!("stopped inside the container by {rule}"),
            )
        }
        End::Lost => {
            let hook = leg.reached.hook;
            (
                Kind::Lost,
                format!("last seen inside the container, at {hook}; no rule reported it"),
            )
        }
    };
    Err(Failure::new(heading.stage(), kind, cause).fix(
        "look at the container's own firewall, with `nft -a list ruleset` and \
         `iptables-legacy-save` in its namespace.",
    ))
}

fn unreported(host: &HostFacts, leg: &Leg, heading: Heading) -> Box<Failure> {
    let (hook, family) = (leg.reached.hook, Family::of(leg.last.source.ip()));
    let lost = |cause: String| Failure::new(heading.stage(), Kind::Lost, cause);
    match leg.reached.edge {
        Edge::Start if host.legacy.contains(&family) => {
            let program = family.pick("iptables-legacy", "ip6tables-legacy");
            let chain = hook.to_string().to_uppercase();
            let cause = format!(
                "stopped in {chain} by no rule of nftables. That leaves {program}, which does not \
                 say by which rule"
            );
            let failure = Failure::new(heading.stage(), Kind::Drop, cause);
            let find = format!("find the rule whose counter rises, with `{program}-save -c`");
            match hook {
                Hook::Prerouting | Hook::Postrouting => failure.fix(find + "."),
                Hook::Input | Hook::Forward | Hook::Output => failure
                    .fix(find + ". If it is in the table filter, this accepts the packet first:")
                    .command(format!(
                        "{program} -I {chain} {}",
                        iptables_accept(&leg.last, heading)
                    )),
            }
        }
        Edge::Start => lost(format!("lost during {hook}, and no rule reported it"))
            .fix("look at `conntrack -S` and the kernel's log, and at any IPVS or BPF programs."),
        Edge::End => {
            let link = leg.first.input.filter(|_| hook == Hook::Prerouting);
            if let Err(failure) = super::forwards(host, family, link.as_slice())
                && link.is_some()
                && !host.has_address(leg.last.destination.ip())
            {
                return failure;
            }
            let (from, to) = (leg.last.source.ip(), leg.last.destination.ip());
            lost(format!(
                "it passed {hook}, and the kernel did not route it from {from} to {to}"
            ))
            .fix("look at `ip rule`, at the sysctl rp_filter, and at any IPsec policy.")
        }
    }
}

fn iptables_accept(packet: &Packet, heading: Heading) -> String {
    let (from, to) = (packet.source, packet.destination);
    let protocol = protocol_of(packet.transport);
    match heading {
        Heading::In => format!(
            "-d {} -p {protocol} --dport {} -j ACCEPT",
            to.ip(),
            to.port()
        ),
        Heading::Reply => format!(
            "-s {} -p {protocol} --sport {} -j ACCEPT",
            from.ip(),
            from.port()
        ),
        Heading::Out => {
            format!(
                "-s {} -d {} -p {protocol} --dport {} -j ACCEPT",
                from.ip(),
                to.ip(),
                to.port()
            )
        }
    }
}

fn nft_accept(packet: &Packet, heading: Heading) -> String {
    let (from, to) = (packet.source, packet.destination);
    let (ip, protocol) = (
        Family::of(to.ip()).pick("ip", "ip6"),
        protocol_of(packet.transport),
    );
    let to_port = format!(
        "{ip} daddr {} {protocol} dport {} accept",
        to.ip(),
        to.port()
    );
    match heading {
        Heading::In => to_port,
        Heading::Reply => format!(
            "{ip} saddr {} {protocol} sport {} accept",
            from.ip(),
            from.port()
        ),
        Heading::Out => format!("{ip} saddr {} {to_port}", from.ip()),
    }
}

fn forward_port_command(leg: &Leg) -> String {
    let (port, to) = (leg.first.destination.port(), leg.last.destination);
    let (protocol, address, to_port) = (protocol_of(leg.last.transport), to.ip(), to.port());
    match Family::of(address) {
        Family::V4 => format!(
            "firewall-cmd --add-forward-port=port={port}:proto={protocol}:toport={to_port}:toaddr={address}"
        ),
        Family::V6 => format!(
            "firewall-cmd --add-rich-rule 'rule family=ipv6 forward-port port={port} \
             protocol={protocol} to-port={to_port} to-addr={address}'"
        ),
    }
}

fn ufw_command(packet: &Packet, heading: Heading) -> String {
    let (to, protocol) = (packet.destination, protocol_of(packet.transport));
    let from = match heading {
        Heading::Out => format!(" from {}", packet.source.ip()),
        Heading::In | Heading::Reply => String::new(),
    };
    format!(
        "ufw route allow proto {protocol}{from} to {} port {}",
        to.ip(),
        to.port()
    )
}

/// The accept goes just ahead of what stopped the packet, so every earlier rule keeps its say.
fn accept_command(
    place: &Place,
    syntax: &Syntax,
    packet: &Packet,
    heading: Heading,
) -> Option<String> {
    let Place { table, chain, .. } = place;
    place.has_plain_names().then(|| match syntax {
        Syntax::Iptables { command, number } => {
            let table = if table == "filter" {
                String::new()
            } else {
                format!(" -t {table}")
            };
            let position = number.map_or(format!("-A {chain}"), |number| {
                format!("-I {chain} {number}")
            });
            format!(
                "{command}{table} {position} {}",
                iptables_accept(packet, heading)
            )
        }
        Syntax::Nft => {
            let chain = format!("{} {table} {chain}", place.family_name());
            let position = (place.handle).map_or(format!("add rule {chain}"), |handle| {
                format!("insert rule {chain} position {handle}")
            });
            format!("nft {position} {}", nft_accept(packet, heading))
        }
    })
}
