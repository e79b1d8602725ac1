//! The steps from a client to a container's published port, and back.

use std::net::SocketAddr;

use kernel::{LOOPBACK_INDEX, Transport};
use ops::trace::Hook;

use super::sockets;
use super::stop::{self, Heading};
use crate::output;
use crate::why::facts::{ContainerFacts, HostFacts, WayFacts};
use crate::why::journey::{End, Journey, Leg};
use crate::why::report::{Failure, Judgement, Kind, Stage, Trail};
use crate::why::ways::Way;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    Probe,
    /// A real one.
    Client,
}

/// Whether a packet could be followed on to the next step.
#[derive(PartialEq, Eq)]
enum Sight {
    Kept,
    Lost,
}

pub struct Inbound<'a> {
    pub host: &'a HostFacts,
    pub container: &'a ContainerFacts,
    pub way: &'a Way,
    pub facts: WayFacts,
}

impl Inbound<'_> {
    /// The steps that need no packet.
    pub fn before(&self, trail: &mut Trail, sender: Sender) -> Judgement {
        let (host, way) = (self.host, self.way);
        super::container(trail, self.container)?;
        self.port(trail)?;
        if let Some(link) = self.container.host_link {
            let (address, route) = (way.claim.server.ip(), self.facts.route.as_ref());
            super::route_to_container(trail, host, self.container, link, address, route)?;
        }
        // A real client shows by which link it comes.
        if let (Some(uplink), Sender::Probe) = (self.uplink(), sender) {
            let links = Vec::from_iter([uplink].into_iter().chain(self.container.host_link));
            super::forwarding(trail, host, way.family(), &links)?;
        }
        super::conntrack(trail, host)
    }

    /// The steps that follow the packet, if one was traced, and those that no small packet shows.
    pub fn after(&self, trail: &mut Trail, sender: Sender, journey: Option<&Journey>) -> Judgement {
        let (mut uplink, mut sight) = (self.uplink(), Sight::Lost);
        if let Some(journey) = journey {
            if let (Sender::Client, Some(leg)) = (sender, &journey.on_host) {
                uplink = leg.first.input;
            }
            sight = self.follow(trail, sender, journey, uplink)?;
        }
        if sight == Sight::Lost {
            self.listener(trail, self.way.claim.server)?;
        }
        sockets::hides_nothing(self.way, &self.facts.host_listeners)?;
        uplink.map_or(Ok(()), |uplink| {
            super::mtu(trail, self.host, self.container, uplink)
        })
    }

    fn uplink(&self) -> Option<u32> {
        self.host.uplink_for(self.way.dialled?.ip())
    }

    fn port(&self, trail: &mut Trail) -> Judgement {
        let (way, port) = (self.way, self.way.claim.port);
        if let Some(holder) = &way.claim.waits_for {
            let cause = format!("its claim to {port} waits, because {holder} holds that port");
            return Err(Failure::new(Stage::Port, Kind::Displaced, cause)
                .fix("stop one of the two, or move it. The port comes back when its holder goes. See both with:")
                .command(format!("holdfast ls --port {}", port.port)));
        }
        if !way.asked.is_unspecified() && !self.host.has_address(way.asked) {
            let (cause, fix) = if port.is_wildcard() {
                (
                    "is no address of this host",
                    "ask about one that is, or leave the address out.".to_owned(),
                )
            } else {
                (
                    "is the port's hostIP, and the host no longer has that address",
                    format!(
                        "give the address back, or {}. Nomad learns addresses when its agent starts.",
                        self.container.how_to_replace
                    ),
                )
            };
            let mut present: Vec<_> = self
                .host
                .public_addresses(way.family())
                .map(|one| one.to_string())
                .collect();
            present.sort();
            present.dedup();
            let present = (!present.is_empty()).then(|| output::at_most(5, &present).join(", "));
            return Err(
                Failure::new(Stage::Port, Kind::HostIp, format!("{} {cause}", way.asked))
                    .details(present.map(|addresses| format!("it has {addresses}")))
                    .fix(fix),
            );
        }
        let waiting = way
            .waiting
            .iter()
            .map(|id| format!("; the claim of {id} waits"));
        trail.pass(
            Stage::Port,
            format!("it holds {port}{}", String::from_iter(waiting)),
        );
        Ok(())
    }

    /// Returns whether the packet was followed as far as the container's sockets.
    fn follow(
        &self,
        trail: &mut Trail,
        sender: Sender,
        journey: &Journey,
        uplink: Option<u32>,
    ) -> Judgement<Sight> {
        let is_whole = journey.is_stopped()
            || journey
                .reply_on_host
                .as_ref()
                .is_some_and(|leg| !leg.is_open());
        let Some(there) = journey
            .on_host
            .as_ref()
            .filter(|_| is_whole || !journey.has_gaps)
        else {
            trail.cannot_see("the packet's way: the kernel's reports of it were lost.");
            return Ok(Sight::Lost);
        };
        self.arrival(trail, sender, there, uplink);
        if self.through_host(trail, sender, journey, there)? == Sight::Lost {
            return Ok(Sight::Lost);
        }
        if !journey.sees_inside && journey.reply_on_host.is_none() {
            trail.cannot_see(
                "the rest of the way: the container has no link on the host, or cannot be entered.",
            );
            return Ok(Sight::Lost);
        }
        if self.at_container(trail, journey)? == Sight::Kept {
            self.reply(trail, sender, journey, there)?;
        }
        Ok(Sight::Kept)
    }

    fn arrival(&self, trail: &mut Trail, sender: Sender, there: &Leg, uplink: Option<u32>) {
        let (client, to) = (there.first.source.ip(), there.first.destination);
        let text = match (sender, uplink.map(|link| self.host.name_of(link))) {
            (Sender::Probe, None) => "a probe from the host itself".into(),
            (Sender::Client, None) => format!("a client on the host itself, for {to}"),
            (Sender::Client, Some(link)) => format!("from {client} for {to}, on {link}"),
            (Sender::Probe, Some(link)) => {
                trail.cannot_see(format!(
                    "rules for {link} alone, or for certain clients. --wait traces a real one."
                ));
                format!("a probe from {client}, a throwaway neighbour")
            }
        };
        trail.pass(Stage::Packet, text);
        if self.host.legacy.contains(&self.way.family()) {
            trail.cannot_see("which rules of iptables-legacy it met, only whether it passed them.");
        }
    }

    fn through_host(
        &self,
        trail: &mut Trail,
        sender: Sender,
        journey: &Journey,
        there: &Leg,
    ) -> Judgement<Sight> {
        let (host, server, sent_to) = (self.host, self.way.claim.server, there.last.destination);
        let rule = stop::redirecting_rule(journey, there);
        // A redirect to the host itself drops what comes by a link with no address, as a probe does.
        let is_redirected = sent_to != there.first.destination || rule.is_some();
        if sent_to == server {
            trail.pass(Stage::Nat, format!("redirected to {server}"));
        } else if is_redirected
            && (there.is_past_dnat()
                || rule
                    .as_ref()
                    .is_some_and(|(place, _)| there.end == End::Dropped((*place).clone())))
        {
            let by = rule.as_ref().map_or(
                "a rule that sends no report, or the flow's entry in conntrack,".into(),
                |(place, description)| stop::name(place, description) + ",",
            );
            let elsewhere = if there.is_past_dnat() {
                sent_to.to_string()
            } else {
                "the host itself".into()
            };
            let cause = format!("{by} sends it to {elsewhere} and not to {server}");
            return Err(Failure::new(Stage::Nat, Kind::ForeignDnat, cause)
                .details(rule.and_then(|(_, description)| description.text))
                .fix("stop whatever else publishes this port and remove its rule, or move to another port."));
        } else if there.is_past_dnat() {
            return self.not_redirected(trail, sender, sent_to);
        }
        stop::on_host(host, journey, there, Heading::In)
            .map_err(|failure| self.with_setting(failure, there))?;
        let link = match there.end {
            End::Left(link) => link,
            _ => LOOPBACK_INDEX,
        };
        if let Some(wanted) = self.container.host_link.filter(|&wanted| wanted != link) {
            let (taken_to, wanted) = (host.name_of(link), host.name_of(wanted));
            let cause =
                format!("a routing rule takes this packet to {taken_to}, and not to {wanted}");
            return Err(super::overlap(cause, server.ip()));
        }
        trail.pass(
            Stage::Firewall,
            format!("the host lets it through to {}", host.name_of(link)),
        );
        Ok(Sight::Kept)
    }

    /// One accept serves one address. The plugin's key serves every container to come.
    fn with_setting(&self, mut failure: Box<Failure>, there: &Leg) -> Box<Failure> {
        let is_policy = matches!(&there.end, End::Dropped(place) if place.handle.is_none() && place.chain == "FORWARD");
        if is_policy && there.reached.hook == Hook::Forward && self.container.has_firewall_plugin {
            failure.fix =
                "set \"allowPublishedPorts\": true on the firewall plugin, for containers \
                           that start from then on. For this one:"
                    .into();
        }
        failure
    }

    fn not_redirected(
        &self,
        trail: &mut Trail,
        sender: Sender,
        to: SocketAddr,
    ) -> Judgement<Sight> {
        let fix = match (self.way.claim.has_conditions, sender) {
            _ if to.is_ipv6() && to.ip().is_loopback() => {
                "use another address: Linux routes nothing from [::1] to another link."
            }
            (true, Sender::Probe) => {
                trail.cannot_see(
                    "the rest of the way: the probe does not meet the port's conditions.",
                );
                return Ok(Sight::Lost);
            }
            (true, Sender::Client) => {
                "see whether portmap's conditions are meant to shut this client out."
            }
            (false, _) => {
                "look for a notrack rule, for an ACCEPT in iptables' nat table, and for an entry in \
                 conntrack that is older than the port."
            }
        };
        let cause = format!("nothing redirected it, so it stays at {to} on the host");
        Err(Failure::new(Stage::Nat, Kind::NotRedirected, cause).fix(fix))
    }

    fn at_container(&self, trail: &mut Trail, journey: &Journey) -> Judgement<Sight> {
        let answer = journey
            .reply_inside
            .as_ref()
            .or(journey.reply_on_host.as_ref());
        let answer = answer
            .map(|leg| leg.first)
            .filter(|one| one.transport == Transport::Tcp);
        let address =
            (journey.inside.as_ref()).map_or(self.way.claim.server, |leg| leg.last.destination);
        if answer.is_some_and(|answer| !answer.is_a_reset()) {
            // An answer is proof, also from a sandbox whose sockets this kernel does not know.
            if self.facts.listeners.is_none() || self.listener(trail, address).is_err() {
                trail.pass(Stage::Listener, "the container accepts the connection");
            }
            return Ok(Sight::Kept);
        }
        match &journey.inside {
            Some(leg) => stop::inside(leg, Heading::In)?,
            None if answer.is_some() => {}
            None => {
                return Err(self.lost_on_the_link(
                    Stage::Firewall,
                    "it left the host, and never reached the container",
                ));
            }
        }
        if journey
            .inside
            .as_ref()
            .is_some_and(|leg| leg.end != End::Delivered)
        {
            trail.cannot_see(format!(
                "the rest of the way: the container passes it on to {address}."
            ));
            return Ok(Sight::Lost);
        }
        self.listener(trail, address)?;
        if answer.is_some() {
            let cause = format!("the container refuses connections to {address}");
            return Err(Failure::new(Stage::Listener, Kind::NotListening, cause)
                .fix("see with `ss -ltn` in the container whether its socket is bound to another link."));
        }
        Ok(Sight::Kept)
    }

    fn listener(&self, trail: &mut Trail, address: SocketAddr) -> Judgement {
        let Some(listeners) = &self.facts.listeners else {
            trail.cannot_see("whether anything listens: the container's sockets cannot be listed.");
            return Ok(());
        };
        let listener = sockets::listener_at(self.way, listeners, address)?;
        trail.pass(
            Stage::Listener,
            format!("the container listens on {}", listener.address),
        );
        Ok(())
    }

    fn reply(
        &self,
        trail: &mut Trail,
        sender: Sender,
        journey: &Journey,
        there: &Leg,
    ) -> Judgement {
        let is_udp = there.first.transport == Transport::Udp;
        let Some(back) = &journey.reply_on_host else {
            return match (&journey.reply_inside, sender) {
                (None, _) if is_udp => {
                    trail.cannot_see("the way back: the container sent no answer.");
                    Ok(())
                }
                // The container's conntrack never saw the datagram that this one answers.
                (Some(leg), Sender::Probe) if is_udp && !matches!(leg.end, End::Left(_)) => {
                    trail.cannot_see("the way back: the container's own firewall stops a made-up answer.");
                    Ok(())
                }
                (None, _) => Err(Failure::new(Stage::Reply, Kind::Lost, "the container sent no answer").fix(
                    "see with `ss -ltn` in the container whether the application has stopped \
                     accepting connections, and with `ip route` whether it has a route to the client.",
                )),
                (Some(leg), _) => stop::inside(leg, Heading::Reply).and_then(|()| {
                    Err(self.lost_on_the_link(Stage::Reply, "the answer left the container, and never reached the host"))
                }),
            };
        };
        stop::on_host(self.host, journey, back, Heading::Reply)?;
        let (dialled, source) = (there.first.destination, back.last.source);
        if source != dialled {
            let cause = format!("the answer comes from {source}, and the client expects {dialled}");
            return Err(Failure::new(Stage::Reply, Kind::Lost, cause).fix(
                "look for a notrack rule or a conntrack zone that covers the container's link.",
            ));
        }
        let text = match (&back.end, there.first.input) {
            (&End::Left(link), Some(input)) if link != input => {
                let link = self.host.name_of(link);
                trail.cannot_see(format!("whether the client can be reached through {link}."));
                format!("the answer leaves by {link}, another link than the client came by")
            }
            _ => format!("the answer goes back, from {dialled}"),
        };
        trail.pass(Stage::Reply, text);
        Ok(())
    }

    fn lost_on_the_link(&self, stage: Stage, cause: &str) -> Box<Failure> {
        super::lost_on_the_link(self.host, self.container, stage, cause)
    }
}
