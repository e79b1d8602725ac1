//! `holdfast why`: follows a connection, and stops at the first step that fails.
//!
//! `survey` and `follow` ask the kernel. `ways`, `journey` and `judge` decide, and are pure.

mod drops;
mod facts;
mod follow;
mod journey;
mod judge;
mod report;
mod survey;
mod target;
#[cfg(test)]
mod testing;
mod ways;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use engine::Host;
use kernel::{Family, Transport};

pub use self::drops::drops;
use self::facts::HostFacts;
use self::follow::Prober;
use self::judge::{Inbound, Outbound, Sender};
use self::report::{Report, Trail};
use self::survey::Container;
pub use self::target::{Destination, Target};
use self::target::{Port, transport_of};
use self::ways::{Claim, Way};
use crate::cli::Why;
use crate::inventory::Inventory;
use crate::output;

pub fn run(options: &Why) -> Result<ExitCode> {
    let report = Report::of(trails(options)?);
    let text = match options.json {
        true => output::json(&report)?,
        false => report.page(),
    };
    output::print(&text)?;
    Ok(output::exit_code(report.clear))
}

fn trails(options: &Why) -> Result<Vec<Trail>> {
    let host = &crate::open_host()?;
    let mut inventory = Inventory::take(host)?.with_warnings();
    let (facts, claims) = (survey::host(host)?, Claim::all(&inventory));
    let mut ways = Vec::new();
    match &options.target {
        Target::Port(port) => {
            ways = Way::to_port(*port, &claims, &facts);
            if ways.is_empty() {
                return Ok(vec![unpublished(*port, &claims)?]);
            }
            (inventory.attachments).retain(|one| ways.iter().any(|way| way.claim.id == *one.id()));
        }
        Target::Container(selector) => {
            inventory = inventory.narrowed(Some(selector))?;
            // A job's earlier allocations are no news while it has a running one.
            if inventory.running().next().is_some() {
                (inventory.attachments).retain(|one| one.standing.should_work());
            }
            for attachment in &inventory.attachments {
                ways.extend(Way::to_attachment(attachment.id(), &claims, &facts));
            }
        }
    }
    let mut subjects = Vec::new();
    for attachment in &inventory.attachments {
        let container = Container::survey(host, &inventory, attachment)?;
        let mut own: Vec<_> = ways
            .extract_if(.., |way| way.claim.id == *attachment.id())
            .collect();
        if let Target::Container(_) = options.target {
            leave_out_idle_twins(&mut own, &container)?;
        }
        subjects.push(Subject {
            id: attachment.id().container.clone(),
            container,
            ways: own,
            has_claims: claims.iter().any(|claim| claim.id == *attachment.id()),
        });
    }
    let inquiry = Inquiry {
        host,
        facts,
        subjects,
    };
    match (options.outbound, options.wait) {
        (Some(destination), _) => inquiry.outbound(destination),
        (None, Some(seconds)) => inquiry.wait(Duration::from_secs(seconds.into())),
        (None, None) => inquiry.probe(),
    }
}

fn unpublished(port: Port, claims: &[Claim]) -> Result<Trail> {
    let transport = port.protocol.map_or(Some(Transport::Tcp), transport_of);
    let listeners = transport.map(|one| survey::host_listeners(one, port.number));
    let listeners = listeners.transpose()?.unwrap_or_default();
    let mut trail = Trail::new(port);
    trail.walk(|_| Err(judge::unpublished(port, claims, &listeners)));
    Ok(trail)
}

/// Nomad publishes every port on both TCP and UDP, and most tasks serve only one of the two.
fn leave_out_idle_twins(ways: &mut Vec<Way>, container: &Container) -> Result<()> {
    let (tcp, udp) = (
        container.listeners(Transport::Tcp)?,
        container.listeners(Transport::Udp)?,
    );
    let is_served = |way: &Way| {
        let listeners = match transport_of(way.protocol()) {
            Some(Transport::Tcp) => &tcp,
            Some(Transport::Udp) => &udp,
            None => &None,
        };
        (listeners.iter().flatten()).any(|one| one.address.port() == way.claim.server.port())
    };
    let served: Vec<_> = (ways.iter().filter(|way| is_served(way)))
        .map(|way| (way.dialled, way.claim.server))
        .collect();
    ways.retain(|way| is_served(way) || !served.contains(&(way.dialled, way.claim.server)));
    Ok(())
}

/// One attachment, and those of its ways that were asked about.
struct Subject {
    /// The container's.
    id: String,
    container: Container,
    ways: Vec<Way>,
    has_claims: bool,
}

fn why_no_ways(has_claims: bool) -> &'static str {
    match has_claims {
        true => "another interface of the container holds its ports",
        false => "it publishes no port",
    }
}

struct Inquiry<'a> {
    host: &'a Host,
    facts: HostFacts,
    subjects: Vec<Subject>,
}

impl Inquiry<'_> {
    fn inbound<'a>(&'a self, subject: &'a Subject, way: &'a Way) -> Result<Inbound<'a>> {
        Ok(Inbound {
            host: &self.facts,
            container: &subject.container.facts,
            facts: survey::way(self.host, &subject.container, way)?,
            way,
        })
    }

    fn probe(&self) -> Result<Vec<Trail>> {
        let (mut prober, mut trails) = (Prober::new(self.host), Vec::new());
        for subject in &self.subjects {
            if subject.ways.is_empty() {
                let reason = why_no_ways(subject.has_claims);
                trails.push(judge::without_ports(&subject.container.facts, reason));
            }
            for way in &subject.ways {
                if !trails.iter().all(Trail::is_clear) {
                    return Ok(trails);
                }
                let (inbound, mut trail) = (self.inbound(subject, way)?, Trail::new(way));
                trail.walk(|trail| inbound.before(trail, Sender::Probe));
                if trail.is_clear() {
                    let journey =
                        unless_unseen(prober.inbound(way, Some(&subject.container)), &mut trail);
                    trail.walk(|trail| inbound.after(trail, Sender::Probe, journey.as_ref()));
                }
                trails.push(trail);
            }
            if !trails.iter().all(Trail::is_clear) {
                break;
            }
        }
        Ok(trails)
    }

    fn wait(&self, limit: Duration) -> Result<Vec<Trail>> {
        let (mut open, mut watched) = (Vec::new(), Vec::new());
        for subject in &self.subjects {
            for way in &subject.ways {
                let (inbound, mut trail) = (self.inbound(subject, way)?, Trail::new(way));
                trail.walk(|trail| inbound.before(trail, Sender::Client));
                if !trail.is_clear() {
                    return Ok(vec![trail]);
                }
                open.push((subject, way, trail));
                watched.push((way, &subject.container));
            }
        }
        if open.is_empty() {
            let reason = why_no_ways(self.subjects.iter().any(|one| one.has_claims));
            anyhow::bail!("there is no client to wait for: {reason}");
        }
        let (place, journey) = follow::next_client(self.host, &watched, limit)?.unzip();
        let mut trails = Vec::new();
        if let Some((subject, way, mut trail)) = open.into_iter().nth(place.unwrap_or_default()) {
            // The container's sockets may have changed during the wait.
            let inbound = self.inbound(subject, way)?;
            trail.walk(|trail| match &journey {
                Some(journey) => inbound.after(trail, Sender::Client, Some(journey)),
                None => Err(judge::no_client(limit)),
            });
            trails.push(trail);
        }
        Ok(trails)
    }

    fn outbound(&self, destination: Destination) -> Result<Vec<Trail>> {
        let mut trails = Vec::new();
        for subject in self.senders(destination)? {
            let trail = self.way_out(&subject.container, destination)?;
            let is_clear = trail.is_clear();
            trails.push(trail);
            if !is_clear {
                break;
            }
        }
        Ok(trails)
    }

    /// For each container, the attachment that its routes choose, or else any.
    fn senders(&self, destination: Destination) -> Result<Vec<&Subject>> {
        let mut ranked = Vec::new();
        for subject in &self.subjects {
            let Container {
                namespace,
                interface,
                ..
            } = &subject.container;
            let mut is_chosen = false;
            if let (Some(namespace), Some(interface)) = (namespace, interface) {
                let link = namespace.route_socket().way_to(destination.address.ip())?;
                is_chosen = link == Some(interface.index);
            }
            ranked.push((subject, is_chosen));
        }
        ranked.sort_by_key(|&(subject, is_chosen)| (&subject.id, !is_chosen));
        ranked.dedup_by_key(|(subject, _)| &subject.id);
        Ok(ranked.into_iter().map(|(subject, _)| subject).collect())
    }

    fn way_out(&self, container: &Container, destination: Destination) -> Result<Trail> {
        let (socket, to) = (&self.host.socket, destination.address.ip());
        let mut trail = Trail::new(format_args!("{} -> {destination}", container.facts.title));
        trail.walk(|trail| judge::container(trail, &container.facts));
        let (Some(namespace), true) = (&container.namespace, trail.is_clear()) else {
            if trail.is_clear() {
                trail.cannot_see("the way out: the container's namespace is not at its path");
            }
            return Ok(trail);
        };
        let mut addresses = container.addresses.iter().copied();
        let source = addresses.find(|&address| Family::of(to).has(address));
        let mut outbound = Outbound {
            host: &self.facts,
            container: &container.facts,
            destination,
            source,
            first_hop: None,
            route_back: None,
            route_out: socket.next_hop(to, None)?,
        };
        if let Some(source) = source {
            outbound.first_hop = namespace.route_socket().next_hop(to, Some(source))?;
            outbound.route_back = socket.next_hop(source, None)?;
        }
        trail.walk(|trail| outbound.before(trail));
        if let (Some(source), true) = (source, trail.is_clear()) {
            let sent = follow::outbound(
                self.host,
                namespace,
                source,
                destination,
                outbound.link_to_host(),
            );
            if let Some(journey) = unless_unseen(sent, &mut trail) {
                trail.walk(|trail| outbound.after(trail, &journey));
            }
        }
        Ok(trail)
    }
}

/// Without a probe, the other steps still have something to say.
fn unless_unseen<T>(outcome: Result<T>, trail: &mut Trail) -> Option<T> {
    let unseen = |error: &anyhow::Error| {
        trail.cannot_see(format!(
            "any firewall rule, since no packet was traced: {error:#}"
        ));
    };
    outcome.inspect_err(unseen).ok()
}
