//! A container ID, and what the runtimes know of it from their own calls.

use std::collections::BTreeSet;
use std::time::Instant;

use holdfast_integration::{Attachment, Container, Host, Node, SERVED_PORT};

use crate::lists::{self, List};
use crate::ports::{Claim, Mapping};
use crate::random::Random;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has had no ADD since its last DEL, which succeeded.
    Detached,
    /// ADD succeeded, and nothing has happened since that may take the network away.
    Acknowledged,
    /// Any part of it may be there.
    Uncertain,
}

pub struct Identity {
    pub id: String,
    /// One for each of its networks, as of its latest namespace.
    pub attachments: Vec<Attachment>,
    pub state: State,
    pub sandbox: Option<Sandbox>,
    /// What its latest namespace asks for.
    pub mappings: BTreeSet<Mapping>,
    lists: Vec<List>,
    generation: usize,
    /// What its records may claim. An earlier namespace's mappings stay until an ADD or a DEL
    /// has finished.
    claimed: BTreeSet<Mapping>,
    claimed_from: Instant,
    claimed_until: Instant,
}

pub struct Sandbox {
    pub container: Container,
    /// `None` while it is abandoned.
    server: Option<Node>,
}

impl Identity {
    /// More of them on each list than it has addresses, and one that joins two networks.
    pub fn all() -> Vec<Self> {
        let lists = lists::all();
        let mut identities = Vec::new();
        for list in &lists {
            for number in 0..lists::ADDRESSES + 2 {
                let id = format!("{}{number}", list.network.name());
                identities.push(Self::new(id, vec![list.clone()]));
            }
        }
        let ipv4 = lists.iter().filter(|list| !lists::has_ipv6(&list.network));
        identities.push(Self::new("both".into(), ipv4.take(2).cloned().collect()));
        identities
    }

    pub fn new(id: String, lists: Vec<List>) -> Self {
        let mut identity = Self {
            id,
            attachments: Vec::new(),
            state: State::Detached,
            sandbox: None,
            mappings: BTreeSet::new(),
            lists,
            generation: 0,
            claimed: BTreeSet::new(),
            claimed_from: Instant::now(),
            claimed_until: Instant::now(),
        };
        identity.attachments = identity.attachments_in("");
        identity
    }

    /// The name with which its latest namespace answers, and no earlier one did.
    pub fn name(&self) -> String {
        format!("{}.{}", self.id, self.generation)
    }

    /// Gives it a namespace if it has none, with new mappings, and starts its server.
    pub fn start(&mut self, host: &Host, random: &mut Random) {
        if self.sandbox.is_none() {
            self.generation += 1;
            // Some runtimes use a path again.
            let container = host.container(&random.pick(&[self.id.clone(), self.name()]));
            if (self.lists.iter()).any(|list| lists::has_plugin(&list.network, "portmap")) {
                self.mappings = Mapping::draw(random);
            }
            self.attachments = self.attachments_in(&container.path());
            let server = None;
            self.sandbox = Some(Sandbox { container, server });
        }
        let name = self.name();
        let Sandbox { container, server } = self.sandbox.as_mut().expect("a namespace");
        server.get_or_insert_with(|| {
            let node = host.node_at(&name, container.path());
            let node = node.expect("opening a namespace");
            node.serve(SERVED_PORT);
            node
        });
    }

    /// Most are, so that most ports have one rightful holder.
    fn is_scheduled(&self) -> bool {
        !self.id.ends_with('4')
    }

    fn attachments_in(&self, netns: &str) -> Vec<Attachment> {
        let attachment = |(number, list): (usize, &List)| {
            let mut attachment = (list.attach)(&list.network, &self.id);
            for &Mapping { port, host_ip } in &self.mappings {
                let host_ip = host_ip.map(|ip| ip.to_string()).unwrap_or_default();
                attachment = attachment.port_on(host_ip, port, SERVED_PORT);
            }
            if self.is_scheduled() {
                attachment = attachment.scheduled();
            }
            attachment.ifname(&format!("eth{number}")).in_netns(netns)
        };
        self.lists.iter().enumerate().map(attachment).collect()
    }

    /// Ends its namespace, if it has one.
    pub fn destroy(&mut self) {
        self.abandon();
        if let Some(sandbox) = self.sandbox.take() {
            sandbox.container.destroy();
        }
    }

    /// Stops its server, and leaves the namespace mounted.
    pub fn abandon(&mut self) {
        self.doubt();
        if let Some(sandbox) = &mut self.sandbox {
            sandbox.server = None;
        }
    }

    /// Notes that something may have been taken from it, rightly.
    pub fn doubt(&mut self) {
        if self.state == State::Acknowledged {
            self.state = State::Uncertain;
        }
    }

    pub fn note_add(&mut self, start: Instant) {
        self.state = State::Acknowledged;
        self.claimed = self.mappings.clone();
        self.claimed_from = start;
        self.claimed_until = Instant::now();
    }

    /// An ADD that fails or is killed takes nothing from a container that works.
    pub fn note_unfinished_add(&mut self) {
        if self.state != State::Acknowledged {
            self.state = State::Uncertain;
            // It may have revived an earlier namespace's claims.
            self.claimed_until = Instant::now();
        }
    }

    /// Notes that an unfinished ADD got as far as the ports, and may have made or renewed claims.
    pub fn note_possible_claims(&mut self) {
        self.claimed.extend(&self.mappings);
        self.claimed_until = Instant::now();
    }

    pub fn note_del(&mut self) {
        self.state = State::Detached;
        self.claimed.clear();
    }

    pub fn claims(&self) -> Vec<Claim> {
        if self.sandbox.is_none() {
            return Vec::new();
        }
        let claim = |&mapping| Claim {
            server: self.name(),
            mapping,
            has_ipv6: self.lists.iter().any(|list| lists::has_ipv6(&list.network)),
            is_scheduled: self.is_scheduled(),
            earliest: self.claimed_from,
            latest: self.claimed_until,
            is_certain: self.state == State::Acknowledged,
        };
        self.claimed.iter().map(claim).collect()
    }
}
