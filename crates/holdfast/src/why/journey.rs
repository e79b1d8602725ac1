//! From the kernel's reports to what became of one connection. Pure.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;

use ops::trace::{Checkpoint, Description, Edge, Event, Hook, Outcome, Packet, Place, Site};

/// One packet's way through one namespace.
#[derive(Clone, Debug)]
pub struct Leg {
    /// As it was at its first checkpoint, and at its last.
    pub first: Packet,
    pub last: Packet,
    pub reached: Checkpoint,
    /// The rule that accepted it just before its destination changed.
    pub redirected_by: Option<Place>,
    /// Every chain that it met.
    pub chains: HashSet<String>,
    pub end: End,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    /// It passed every rule on the way to a socket.
    Delivered,
    /// It passed every rule on the way out, by the link with this index.
    Left(u32),
    Dropped(Place),
    /// A rule handed it on, and it has not come back.
    Taken(Place),
    /// It went no further, and nothing said why.
    Lost,
}

impl Leg {
    /// Of the first packet that `is_meant`.
    fn find(events: &[Event], is_meant: impl Fn(&Packet) -> bool) -> Option<Self> {
        let (mut leg, mut ids) = (None::<Self>, HashSet::new());
        let mut accepted_by = None;
        for event in events {
            if event.packet.as_ref().is_some_and(&is_meant) {
                ids.insert(event.id);
            } else if !ids.contains(&event.id) {
                continue;
            }
            let Some(leg) = &mut leg else {
                leg = Self::begin(event);
                continue;
            };
            if let Site::Checkpoint(checkpoint) = event.site
                && checkpoint.is_an_entrance()
                && (checkpoint != leg.reached || leg.end != End::Lost)
            {
                // This is the sender's next packet, or the same one on its second way through.
                break;
            }
            if let Some(packet) = event.packet {
                if packet.destination != leg.first.destination && leg.redirected_by.is_none() {
                    leg.redirected_by = accepted_by.clone();
                }
                accepted_by = None;
            }
            if let (Site::Ruleset(place), Outcome::Accept) = (&event.site, event.outcome)
                && place.handle.is_some()
                && leg.last.destination == leg.first.destination
            {
                accepted_by = Some(place.clone());
            }
            leg.note(event);
        }
        leg
    }

    fn begin(event: &Event) -> Option<Self> {
        let (&Site::Checkpoint(reached), Some(packet)) = (&event.site, event.packet) else {
            return None;
        };
        reached.is_an_entrance().then(|| Self {
            first: packet,
            last: packet,
            reached,
            redirected_by: None,
            chains: HashSet::new(),
            end: End::Lost,
        })
    }

    fn note(&mut self, event: &Event) {
        match &event.site {
            // The fence's drop is no finding: the packet has met every other rule by then.
            Site::Checkpoint(checkpoint) => {
                self.reached = *checkpoint;
                self.last = event.packet.unwrap_or(self.last);
                self.end = match (checkpoint.hook, checkpoint.edge, self.last.output) {
                    (Hook::Input, Edge::End, _) => End::Delivered,
                    (Hook::Postrouting, Edge::End, Some(link)) => End::Left(link),
                    _ => End::Lost,
                };
            }
            Site::Ruleset(place) => {
                self.chains.insert(place.chain.clone());
                match event.outcome {
                    Outcome::Drop => self.end = End::Dropped(place.clone()),
                    Outcome::Taken => self.end = End::Taken(place.clone()),
                    Outcome::Accept | Outcome::Continue => {}
                }
            }
        }
    }

    /// Whether its destination can no longer change.
    pub fn is_past_dnat(&self) -> bool {
        !self.reached.is_an_entrance()
    }

    /// The rules that a judgement may have to name.
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        let stop = match &self.end {
            End::Dropped(place) | End::Taken(place) => Some(place),
            End::Delivered | End::Left(_) | End::Lost => None,
        };
        stop.into_iter().chain(&self.redirected_by)
    }

    /// Whether more may yet be heard of it.
    pub fn is_open(&self) -> bool {
        matches!(self.end, End::Lost | End::Taken(_))
    }
}

/// A connection's first packet and its answer, on the host and in the container.
#[derive(Clone, Debug, Default)]
pub struct Journey {
    pub on_host: Option<Leg>,
    pub inside: Option<Leg>,
    pub reply_inside: Option<Leg>,
    pub reply_on_host: Option<Leg>,
    /// Whether the container's namespace was traced too.
    pub sees_inside: bool,
    /// Whether some reports were lost.
    pub has_gaps: bool,
    /// The host's rules that its legs name.
    pub rules: BTreeMap<Place, Description>,
}

impl Journey {
    /// From `client` to a container.
    pub fn inbound(client: SocketAddr, host: &[Event], container: &[Event]) -> Self {
        let on_host = Leg::find(host, |one| one.source == client && one.may_open());
        let seen_as = on_host.as_ref().map_or(client, |leg| leg.last.source);
        Self {
            on_host,
            inside: Leg::find(container, |one| one.source == seen_as && one.may_open()),
            reply_inside: Leg::find(container, |one| one.destination == seen_as),
            reply_on_host: Leg::find(host, |one| [client, seen_as].contains(&one.destination)),
            ..Self::default()
        }
    }

    /// From `client`, which is in a container.
    pub fn outbound(client: SocketAddr, host: &[Event], container: &[Event]) -> Self {
        let inside = Leg::find(container, |one| one.source == client);
        let seen_as = inside.as_ref().map_or(client, |leg| leg.last.source);
        Self {
            inside,
            on_host: Leg::find(host, |one| one.source == seen_as),
            ..Self::default()
        }
    }

    pub fn is_stopped(&self) -> bool {
        let legs = [
            &self.on_host,
            &self.inside,
            &self.reply_inside,
            &self.reply_on_host,
        ];
        (legs.into_iter().flatten()).any(|leg| matches!(leg.end, End::Dropped(_)))
    }
}
