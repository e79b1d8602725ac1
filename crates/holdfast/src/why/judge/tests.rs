//! Made-up reports, as the kernel would send them, and the steps that come of them.

use kernel::conntrack::Occupancy;
use kernel::{Family, Listener, Process, Transport};
use ops::probe::{TCP_ACK, TCP_RST, TCP_SYN};
use ops::trace::Edge::{End, Start};
use ops::trace::Hook::{Forward, Input, Output, Postrouting, Prerouting};
use ops::trace::{
    Action, Checkpoint, Description, Edge, Event, Hook, Outcome, Packet, Place, Site, Syntax,
};

use super::{Inbound, Sender};
use crate::why::facts::{HostFacts, WayFacts};
use crate::why::journey::Journey;
use crate::why::report::{Kind, Stage, Trail};
use crate::why::target::Port;
use crate::why::testing::{BRIDGE, SERVER, UPLINK, claim, container, hop, host};
use crate::why::ways::{Claim, Way};

const CLIENT: &str = "203.0.113.9:4000";
const DIALLED: &str = "192.0.2.1:8080";

/// One packet's reports.
struct Reports {
    id: u32,
    packet: Packet,
    events: Vec<Event>,
}

impl Reports {
    fn enter(id: u32, hook: Hook, from: &str, to: &str, tcp_flags: u8) -> Self {
        let packet = Packet {
            transport: Transport::Tcp,
            source: from.parse().unwrap(),
            destination: to.parse().unwrap(),
            tcp_flags,
            input: Some(UPLINK),
            output: None,
        };
        let events = Vec::new();
        Self { id, packet, events }.at(hook, Start)
    }

    fn report(mut self, site: Site, outcome: Outcome) -> Self {
        let (id, packet) = (self.id, Some(self.packet));
        self.events.push(Event {
            id,
            site,
            outcome,
            packet,
        });
        self
    }

    fn at(self, hook: Hook, edge: Edge) -> Self {
        self.report(Site::Checkpoint(Checkpoint { hook, edge }), Outcome::Accept)
    }

    fn meets(self, place: Place, outcome: Outcome) -> Self {
        self.report(Site::Ruleset(place), outcome)
    }

    fn sent_to(mut self, to: &str) -> Self {
        self.packet.destination = to.parse().unwrap();
        self.at(Prerouting, End)
    }

    fn leaves(mut self, link: u32, from: &str) -> Self {
        self.packet.output = Some(link);
        self.packet.source = from.parse().unwrap();
        self.at(Postrouting, End)
    }
}

fn place(table: &str, chain: &str, handle: Option<u64>) -> Place {
    Place {
        family: 2,
        table: table.into(),
        chain: chain.into(),
        handle,
    }
}

fn syn() -> Reports {
    Reports::enter(1, Prerouting, CLIENT, DIALLED, TCP_SYN)
}

fn listener(address: &str) -> Listener {
    Listener {
        address: address.parse().unwrap(),
        is_dual_stack: false,
        inode: 1,
    }
}

struct Scene {
    host: HostFacts,
    claim: Claim,
    facts: WayFacts,
    sender: Sender,
    on_host: Vec<Event>,
    inside: Vec<Event>,
    rules: Vec<(Place, Description)>,
    has_gaps: bool,
}

impl Scene {
    /// The container answers with these flags, and the client sees the answer come from `source`.
    fn answered(flags: u8, source: &str) -> Self {
        let there = syn().sent_to(SERVER).leaves(BRIDGE, CLIENT);
        let arrival = Reports::enter(1, Prerouting, CLIENT, SERVER, TCP_SYN).at(Input, End);
        let answer = Reports::enter(2, Output, SERVER, CLIENT, flags).leaves(2, SERVER);
        let back = Reports::enter(2, Prerouting, SERVER, CLIENT, flags).leaves(UPLINK, source);
        Self {
            inside: [arrival.events, answer.events].concat(),
            on_host: [there.events, back.events].concat(),
            ..Self::of(syn())
        }
    }

    fn healthy() -> Self {
        Self::answered(TCP_SYN | TCP_ACK, DIALLED)
    }

    fn of(reports: Reports) -> Self {
        Self {
            host: host(),
            claim: claim("web", "0.0.0.0"),
            facts: WayFacts {
                route: Some(hop(BRIDGE, "10.1.0.0/24")),
                listeners: Some(vec![listener("0.0.0.0:80")]),
                host_listeners: Vec::new(),
            },
            sender: Sender::Probe,
            on_host: reports.events,
            inside: Vec::new(),
            rules: Vec::new(),
            has_gaps: false,
        }
    }

    fn but(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn judge(self) -> Trail {
        let port = Port {
            address: None,
            number: 8080,
            protocol: None,
        };
        let way = &Way::to_port(port, &[self.claim], &self.host)[0];
        let journey = Journey {
            sees_inside: true,
            has_gaps: self.has_gaps,
            rules: self.rules.into_iter().collect(),
            ..Journey::inbound(CLIENT.parse().unwrap(), &self.on_host, &self.inside)
        };
        let inbound = Inbound {
            host: &self.host,
            container: &container(),
            way,
            facts: self.facts,
        };
        let mut trail = Trail::new(way);
        trail.walk(|trail| inbound.before(trail, self.sender));
        trail.walk(|trail| inbound.after(trail, self.sender, Some(&journey)));
        trail
    }

    #[track_caller]
    fn fails(self, kind: Kind, words: &str) -> Option<String> {
        let failure = self.judge().failure.expect("a failure");
        assert!(
            failure.kind == kind && failure.cause.contains(words),
            "{failure:#?}"
        );
        failure.command
    }
}

#[test]
fn a_healthy_way_passes_every_step_in_order() {
    use Stage::*;
    let trail = Scene::healthy().judge();
    let stages = Vec::from_iter(trail.steps.iter().map(|one| one.step));
    assert_eq!(
        stages,
        [
            Container, Port, Route, Forwarding, Packet, Nat, Firewall, Listener, Reply, Mtu
        ]
    );
    assert!(trail.is_clear());
}

#[test]
fn a_drop_is_named_in_its_owners_terms_and_accepted_just_ahead_of_it() {
    let rule = place("filter", "ADMIN", Some(17));
    let dropped = || {
        Scene::of(
            syn()
                .sent_to(SERVER)
                .at(Forward, Start)
                .meets(rule.clone(), Outcome::Drop),
        )
    };
    let command = dropped().fails(
        Kind::Drop,
        "handle 17 in chain ADMIN, in nftables table ip filter",
    );
    assert_eq!(
        command.unwrap(),
        "nft insert rule ip filter ADMIN position 17 ip daddr 10.1.0.2 tcp dport 80 accept"
    );

    let syntax = Syntax::Iptables {
        command: "iptables".into(),
        number: Some(3),
    };
    let description = Description {
        action: Action::Reject,
        syntax,
        text: None,
    };
    let scene = dropped().but(|scene| scene.rules.push((rule.clone(), description)));
    let command = scene.fails(
        Kind::Reject,
        "rule 3 in chain ADMIN, in table filter of iptables",
    );
    assert_eq!(
        command.unwrap(),
        "iptables -I ADMIN 3 -d 10.1.0.2 -p tcp --dport 80 -j ACCEPT"
    );
}

#[test]
fn a_name_that_a_shell_would_act_on_gets_no_command() {
    let reports = syn()
        .sent_to(SERVER)
        .meets(place("t", "$(reboot)", None), Outcome::Drop);
    assert_eq!(Scene::of(reports).fails(Kind::Drop, "policy"), None);
}

#[test]
fn another_packets_drop_is_not_ours_even_if_it_gets_the_same_id() {
    let dropped = |id| {
        let reports = Reports::enter(id, Prerouting, "198.51.100.1:1", DIALLED, TCP_SYN);
        reports
            .meets(place("filter", "FORWARD", None), Outcome::Drop)
            .events
    };
    let scene = Scene::healthy().but(|scene| {
        scene.on_host.splice(1..1, dropped(9));
        scene.on_host.splice(0..0, dropped(1));
        scene.on_host.extend(dropped(1));
    });
    assert!(scene.judge().is_clear());
}

#[test]
fn only_a_nat_rule_is_blamed_for_a_redirect() {
    let rule = place("mangle", "PREROUTING", Some(4));
    let redirected = || {
        Scene::of(
            syn()
                .meets(rule.clone(), Outcome::Accept)
                .sent_to("172.17.0.2:80"),
        )
    };
    redirected().fails(Kind::ForeignDnat, "a rule that sends no report");
    let description = Description {
        action: Action::Redirect,
        ..Description::default()
    };
    let scene = redirected().but(|scene| scene.rules.push((rule.clone(), description)));
    scene.fails(Kind::ForeignDnat, "handle 4");
}

#[test]
fn silence_is_put_down_to_iptables_legacy_only_where_that_is_in_use() {
    let lost = || Scene::of(syn().sent_to(SERVER).at(Forward, Start));
    lost().fails(Kind::Lost, "during forward");
    (lost().but(|scene| scene.host.legacy.push(Family::V4))).fails(Kind::Drop, "iptables-legacy");
    let trail = lost().but(|scene| scene.has_gaps = true).judge();
    assert!(
        trail.is_clear() && trail.unseen[0].contains("lost"),
        "{trail:#?}"
    );
}

#[test]
fn conditions_excuse_a_probe_and_not_a_client() {
    let unredirected = || Scene::of(syn().sent_to(DIALLED).at(Input, End));
    unredirected().fails(Kind::NotRedirected, DIALLED);
    let gated = || unredirected().but(|scene| scene.claim.has_conditions = true);
    assert!(gated().judge().is_clear());
    gated()
        .but(|scene| scene.sender = Sender::Client)
        .fails(Kind::NotRedirected, DIALLED);
}

#[test]
fn a_reset_is_explained_by_the_containers_sockets() {
    let refused = |address| {
        Scene::answered(TCP_RST | TCP_ACK, DIALLED)
            .but(|scene| scene.facts.listeners = Some(vec![listener(address)]))
    };
    refused("127.0.0.1:80").fails(Kind::LoopbackOnly, "127.0.0.1:80");
    refused("0.0.0.0:81").fails(Kind::NotListening, SERVER);
    refused("[::]:80").fails(Kind::NotListening, SERVER);
    refused("0.0.0.0:80").fails(Kind::NotListening, "refuses");
}

#[test]
fn an_answer_that_is_not_translated_back_is_no_answer() {
    Scene::answered(TCP_SYN | TCP_ACK, SERVER)
        .fails(Kind::Lost, "the client expects 192.0.2.1:8080");
}

#[test]
fn a_runtimes_placeholder_is_no_hidden_process() {
    let beside = |name: &str| {
        let holder = Some(Process {
            id: 7,
            name: name.into(),
        });
        Scene::healthy().but(|scene| {
            scene
                .facts
                .host_listeners
                .push((listener("0.0.0.0:8080"), holder))
        })
    };
    beside("nginx").fails(Kind::HiddenProcess, "nginx (pid 7)");
    assert!(beside("conmon").judge().is_clear());
}

#[test]
fn conntrack_is_full_from_just_under_its_limit() {
    let with = |flows, limit| {
        Scene::healthy().but(|scene| scene.host.conntrack = Some(Occupancy { flows, limit }))
    };
    with(995, 1000).fails(Kind::Conntrack, "995 of 1000");
    assert!(with(900, 1000).judge().is_clear());
    assert!(with(900, 0).judge().is_clear());
}
