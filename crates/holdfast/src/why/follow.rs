//! Sends a probe, or waits for a client, and gathers the kernel's reports about it.
//!
//! Nothing here outlasts the process: see [`Tracer`] and [`Throwaway`].

use std::collections::btree_map::{BTreeMap, Entry};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use engine::Host;
use kernel::{Family, Namespace, Transport, conntrack};
use ops::Throwaway;
use ops::probe::{Probe, Token};
use ops::trace::{Event, Fence, Site, Tracer};

use super::journey::{End, Journey, Leg};
use super::survey::Container;
use super::target::{Destination, transport_of};
use super::ways::Way;
use crate::output;

/// A packet takes microseconds, unless it waits for a second try at ARP or neighbour discovery.
const PATIENCE: Duration = Duration::from_millis(2500);

/// The host's tracer and the container's.
struct Tracers {
    host: Tracer,
    container: Option<Tracer>,
}

type Reading = fn(SocketAddr, &[Event], &[Event]) -> Journey;

impl Tracers {
    fn read(&mut self, client: SocketAddr, reading: Reading) -> Result<Journey> {
        let inside = self.container.as_mut().map(Tracer::events).transpose()?;
        let journey = reading(client, self.host.events()?, inside.unwrap_or_default());
        Ok(Journey {
            sees_inside: self.container.is_some(),
            has_gaps: self
                .container
                .iter()
                .chain([&self.host])
                .any(Tracer::has_gaps),
            ..journey
        })
    }

    fn until(
        &mut self,
        client: SocketAddr,
        reading: Reading,
        is_over: impl Fn(&Journey) -> bool,
    ) -> Result<Journey> {
        deadline::poll(PATIENCE, || {
            (self.read(client, reading)).map(|journey| journey.is_stopped() || is_over(&journey))
        })?;
        // The two namespaces are not read at one instant, so the other may have had more to say.
        self.read(client, reading)
    }

    /// Until the answer has left the host, or none can come.
    fn until_answered(&mut self, client: SocketAddr, server: SocketAddr) -> Result<Journey> {
        self.until(client, Journey::inbound, |journey| {
            has_ended(&journey.reply_on_host) || went_astray(journey, server)
        })
    }
}

fn has_ended(leg: &Option<Leg>) -> bool {
    leg.as_ref().is_some_and(|leg| !leg.is_open())
}

fn went_astray(journey: &Journey, server: SocketAddr) -> bool {
    let mut on_host = journey.on_host.iter();
    on_host.any(|leg| !leg.is_open() && leg.last.destination != server)
}

fn with_rules(host: &Host, mut journey: Journey) -> Result<Journey> {
    let legs = journey.on_host.iter().chain(&journey.reply_on_host);
    for place in legs.flat_map(Leg::places) {
        // Our own DNAT needs no name, and naming a rule runs a program.
        let was_answered = journey.reply_on_host.is_some();
        if !was_answered || journey.is_stopped() {
            journey.rules.insert(
                place.clone(),
                ops::trace::describe(host.netfilter()?, place)?,
            );
        }
    }
    Ok(journey)
}

/// Sends probes to this host's ports.
pub struct Prober<'a> {
    host: &'a Host,
    neighbours: BTreeMap<Family, Throwaway<'a>>,
}

impl<'a> Prober<'a> {
    pub fn new(host: &'a Host) -> Self {
        let neighbours = BTreeMap::new();
        Self { host, neighbours }
    }

    fn neighbour(&mut self, family: Family) -> Result<&Throwaway<'a>> {
        Ok(match self.neighbours.entry(family) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(Throwaway::create(&self.host.socket, family)?),
        })
    }

    /// The probe leaves the host only for the container, and only by the container's own link. With no
    /// container, it ends at the host's edge.
    pub fn inbound(&mut self, way: &Way, container: Option<&Container>) -> Result<Journey> {
        let transport = transport_of(way.protocol()).context("only TCP and UDP can be probed")?;
        let dialled = way
            .dialled
            .context("the host has no address that leads there")?;
        let (host, family, server) = (self.host, way.family(), way.claim.server);
        let token = Token::random(transport);
        // Where it cannot be stopped in the container, it does not go there.
        let far_side = container.and_then(|one| one.namespace.as_ref().zip(one.facts.host_link));
        let mut fence = Fence {
            exit: far_side.map(|(_, link)| (server, link)),
            ..Fence::default()
        };
        let probe = if dialled.ip().is_loopback() {
            Probe::open(token, dialled.ip(), dialled)?
        } else {
            let neighbour = self.neighbour(family)?;
            fence.neighbour = Some((neighbour.address, neighbour.link.index));
            (neighbour.namespace).enter(|| Probe::open(token, neighbour.address, dialled))?
        };
        // The kernel answers a SYN by itself. A datagram would go to the application.
        let inner_fence = Fence {
            delivers: transport == Transport::Tcp,
            ..Fence::default()
        };
        let namespace = far_side.map(|(namespace, _)| namespace);
        let trace_inside =
            |one: &Namespace| one.enter(|| Tracer::of_probe(family, token, &inner_fence));
        let mut tracers = Tracers {
            host: Tracer::of_probe(family, token, &fence)?,
            container: namespace.map(trace_inside).transpose()?,
        };

        probe.send()?;
        let journey = there_and_back(&probe, &mut tracers, namespace, server, transport);
        conntrack::forget_one(transport, probe.source, dialled)?;
        drop(tracers);
        with_rules(host, journey?)
    }
}

fn there_and_back(
    probe: &Probe,
    tracers: &mut Tracers,
    namespace: Option<&Namespace>,
    server: SocketAddr,
    transport: Transport,
) -> Result<Journey> {
    let client = probe.source;
    let Some(namespace) = namespace else {
        return tracers.until(client, Journey::inbound, |journey| {
            has_ended(&journey.on_host)
        });
    };
    let mut journey = tracers.until(client, Journey::inbound, |journey| {
        has_ended(&journey.inside)
            || has_ended(&journey.reply_on_host)
            || went_astray(journey, server)
    })?;
    let Some(arrival) = journey.inside.clone() else {
        return Ok(journey);
    };
    if arrival.end == End::Delivered {
        if transport == Transport::Udp {
            namespace.enter(|| probe.answer(server, arrival.first.source))?;
        }
        journey = tracers.until_answered(client, server)?;
        probe.reset()?;
    }
    namespace.enter(|| conntrack::forget_one(transport, arrival.first.source, server))?;
    Ok(journey)
}

/// Sends a probe from the container. It is dropped at the host's edge, or at the container's if its
/// way does not lead `through_host`. So it is never entered in the host's conntrack.
pub fn outbound(
    host: &Host,
    namespace: &Namespace,
    source: IpAddr,
    destination: Destination,
    through_host: Option<u32>,
) -> Result<Journey> {
    let Destination { address, transport } = destination;
    let (family, token) = (Family::of(source), Token::random(transport));
    let inner_fence = Fence {
        exit: through_host.map(|link| (address, link)),
        ..Fence::default()
    };
    let mut tracers = Tracers {
        host: Tracer::of_probe(family, token, &Fence::default())?,
        container: Some(namespace.enter(|| Tracer::of_probe(family, token, &inner_fence))?),
    };
    let probe = namespace.enter(|| Probe::open(token, source, address))?;
    probe.send()?;
    let journey = tracers.until(probe.source, Journey::outbound, |journey| {
        let stays_inside = through_host.is_none() && has_ended(&journey.inside);
        let mut inside = journey.inside.iter();
        stays_inside
            || has_ended(&journey.on_host)
            || inside.any(|leg| !leg.is_open() && leg.last.destination != address)
    });
    namespace.enter(|| conntrack::forget_one(transport, probe.source, address))?;
    drop(tracers);
    with_rules(host, journey?)
}

/// Traces the first client of any of these ways, and returns its place among them. `None` if none
/// came in time.
pub fn next_client(
    host: &Host,
    ways: &[(&Way, &Container)],
    limit: Duration,
) -> Result<Option<(usize, Journey)>> {
    // Each tracer's table is one more for every packet on the host to pass.
    const MOST_WAYS: usize = 16;
    if ways.len() > MOST_WAYS {
        bail!(
            "cannot wait on {} ports at once: name one of them",
            ways.len()
        );
    }
    let mut all = Vec::new();
    for (place, &(way, container)) in ways.iter().enumerate() {
        let Some(transport) = transport_of(way.protocol()) else {
            continue;
        };
        let (port, server) = (
            SocketAddr::new(way.asked, way.claim.port.port),
            way.claim.server,
        );
        let trace_inside =
            |one: &Namespace| one.enter(|| Tracer::of_clients(transport, server, server));
        // The host's comes second, so that a client that it sees is seen inside too.
        let container = container.namespace.as_ref().map(trace_inside).transpose()?;
        let host = Tracer::of_clients(transport, port, server)?;
        all.push((place, way, transport, Tracers { host, container }));
    }
    if all.is_empty() {
        bail!("cannot wait for a client: only TCP and UDP can be traced");
    }
    output::warn(format_args!(
        "waiting up to {} s for a client",
        limit.as_secs()
    ));
    let mut found = None;
    deadline::poll(limit, || {
        for (place, way, transport, tracers) in &mut all {
            if let Some(client) = first_client(way, *transport, tracers.host.events()?) {
                found = Some((*place, tracers.until_answered(client, way.claim.server)?));
                break;
            }
        }
        Ok::<_, anyhow::Error>(found.is_some())
    })?;
    drop(all);
    let described = found.map(|(place, journey)| Ok((place, with_rules(host, journey)?)));
    described.transpose()
}

fn first_client(way: &Way, transport: Transport, events: &[Event]) -> Option<SocketAddr> {
    events.iter().find_map(|event| {
        let packet = event.packet?;
        let to = packet.destination.ip();
        let is_its_address = match way.asked.is_unspecified() {
            true => way.family().has(to) && !way.taken.contains(&to),
            false => to == way.asked,
        };
        let is_new = matches!(event.site, Site::Checkpoint(one) if one.is_an_entrance());
        let is_its_port =
            (packet.transport, packet.destination.port()) == (transport, way.claim.port.port);
        (is_new && is_its_port && is_its_address && packet.may_open()).then_some(packet.source)
    })
}
