//! The rules of a tracer's table: which packets it traces, and where it stops a probe.

use std::net::{IpAddr, SocketAddr};

use crate::probe::{Signature, TCP_ACK, TCP_FLAGS_AT, TCP_RST, TCP_SYN, Token};
use kernel::{Family, Transport, octets};

use super::{Checkpoint, Edge, Hook};
use netfilter::nft::{Field, Match, Rule, Step, Verdict};

/// Of real traffic, so that tracing a busy port costs the host little.
const PACKETS_A_SECOND: u32 = 200;

/// Where a probe may go. Anywhere else it is dropped, once it has met every other rule, so no NAT
/// and no route can take it to someone who was not meant. By default it goes nowhere.
#[derive(Clone, Debug, Default)]
pub struct Fence {
    /// It may leave for this destination, by the link with this index.
    pub exit: Option<(SocketAddr, u32)>,
    /// It may reach a socket in this namespace.
    pub delivers: bool,
    /// The throwaway neighbour and its link. Nothing for that address may leave by another.
    pub neighbour: Option<(IpAddr, u32)>,
}

fn bytes_at((offset, bytes): Signature) -> Match {
    let length = bytes.len() as u8;
    Match::equal(Field::Transport { offset, length }, &bytes)
}

fn over(transport: Transport, comment: &str) -> Rule {
    Rule::new(comment).when(Match::equal(Field::Protocol, &[transport.number()]))
}

fn to_address(address: IpAddr) -> Match {
    Match::equal(Field::Destination(Family::of(address)), &octets(address))
}

fn to_port(port: u16) -> Match {
    Match::equal(Field::DestinationPort, &port.to_be_bytes())
}

fn leaves_by(link: u32) -> Match {
    Match::equal(Field::OutputIndex, &link.to_ne_bytes())
}

pub(super) fn for_probe(checkpoint: Checkpoint, token: Token, fence: &Fence) -> Vec<Rule> {
    let probe = || over(token.transport, "the probe").when(bytes_at(token.in_probe()));
    let mut rules = Vec::new();
    match (checkpoint.hook, checkpoint.edge) {
        _ if checkpoint.is_an_entrance() => {
            let answer = over(token.transport, "its answer").when(bytes_at(token.in_answer()));
            rules.extend([probe(), answer].map(|rule| rule.then(Step::Trace)));
        }
        (Hook::Input, Edge::End) if !fence.delivers => rules.push(probe().verdict(Verdict::Drop)),
        (Hook::Postrouting, Edge::End) => {
            rules.extend(fence.exit.map(|(to, link)| {
                let is_meant = probe().when(to_address(to.ip())).when(to_port(to.port()));
                is_meant.when(leaves_by(link)).verdict(Verdict::Accept)
            }));
            rules.push(probe().verdict(Verdict::Drop));
            rules.extend(fence.neighbour.map(|(address, link)| {
                let astray = Rule::new("astray").when(to_address(address));
                astray.when(!leaves_by(link)).verdict(Verdict::Drop)
            }));
        }
        _ => {}
    }
    rules
}

pub(super) fn for_clients(
    checkpoint: Checkpoint,
    transport: Transport,
    port: SocketAddr,
    server: SocketAddr,
) -> Vec<Rule> {
    if !checkpoint.is_an_entrance() {
        return Vec::new();
    }
    let is_for_us = match port.ip().is_unspecified() {
        true => Match::is_local(Field::DestinationType),
        false => to_address(port.ip()),
    };
    let mut client = (over(transport, "a client").when(to_port(port.port()))).when(is_for_us);
    let source = Field::Source(Family::of(server.ip()));
    let mut answer = over(transport, "an answer")
        .when(bytes_at((0, server.port().to_be_bytes().into())))
        .when(Match::equal(source, &octets(server.ip())));
    if transport == Transport::Tcp {
        let opens = bytes_at((TCP_FLAGS_AT, vec![TCP_SYN]));
        answer = answer.when(Match::has_any(opens.field, &[TCP_SYN | TCP_RST]));
        let mask = vec![TCP_SYN | TCP_ACK];
        client = client.when(Match { mask, ..opens });
    }
    let traced = |rule: Rule| rule.then(Step::Limit(PACKETS_A_SECOND)).then(Step::Trace);
    [client, answer].map(traced).into()
}
