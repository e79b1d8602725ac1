//! The steps from a container to the host's edge.

use std::net::IpAddr;

use kernel::{Family, NextHop};

use super::stop::{self, Heading};
use crate::why::facts::{ContainerFacts, HostFacts};
use crate::why::journey::{End, Journey, Leg};
use crate::why::report::{Failure, Judgement, Kind, Stage, Trail};
use crate::why::target::Destination;

pub struct Outbound<'a> {
    pub host: &'a HostFacts,
    pub container: &'a ContainerFacts,
    pub destination: Destination,
    /// The container's address in the destination's family.
    pub source: Option<IpAddr>,
    /// The container's route to the destination.
    pub first_hop: Option<NextHop>,
    /// The host's routes to the container, and to the destination.
    pub route_back: Option<NextHop>,
    pub route_out: Option<NextHop>,
}

impl Outbound<'_> {
    fn address(&self) -> IpAddr {
        self.destination.address.ip()
    }

    /// The container's link that takes the packet to the host, if the host is its next hop.
    pub fn link_to_host(&self) -> Option<u32> {
        let hop = self.first_hop.as_ref()?;
        let next = hop.gateway.unwrap_or(self.address());
        (self.container.host_link.is_some() && self.host.has_address(next)).then_some(hop.link)
    }

    /// The steps that need no packet.
    pub fn before(&self, trail: &mut Trail) -> Judgement {
        let (to, family) = (self.address(), Family::of(self.address()));
        let no_route =
            |cause: String, fix: String| Failure::new(Stage::Route, Kind::Route, cause).fix(fix);
        let Some(source) = self.source else {
            let fix = format!(
                "give the network an {family} range, and {}.",
                self.container.how_to_replace
            );
            return Err(no_route(
                format!("the container has no {family} address"),
                fix,
            ));
        };
        let Some(hop) = &self.first_hop else {
            let fix = format!(
                "add {} to the routes of the network's ipam.",
                family.everything()
            );
            return Err(no_route(format!("the container has no route to {to}"), fix));
        };
        let way = hop
            .gateway
            .map_or("on its own link".into(), |gateway| format!("via {gateway}"));
        trail.pass(Stage::Route, format!("the container reaches {to} {way}"));
        let (Some(link), Some(_)) = (self.container.host_link, self.link_to_host()) else {
            return Ok(());
        };
        super::route_to_container(
            trail,
            self.host,
            self.container,
            link,
            source,
            self.route_back.as_ref(),
        )?;
        if !self.host.has_address(to) {
            // The answer needs it on the link by which it comes.
            let uplink = self.route_out.as_ref().map(|hop| hop.link);
            let links = Vec::from_iter([link].into_iter().chain(uplink));
            super::forwarding(trail, self.host, family, &links)?;
        }
        super::conntrack(trail, self.host)
    }

    pub fn after(&self, trail: &mut Trail, journey: &Journey) -> Judgement {
        let is_whole =
            journey.is_stopped() || journey.on_host.as_ref().is_some_and(|leg| !leg.is_open());
        let Some(inside) = journey
            .inside
            .as_ref()
            .filter(|_| is_whole || !journey.has_gaps)
        else {
            trail.cannot_see("the packet's way: the kernel's reports of it were lost.");
            return Ok(());
        };
        stop::inside(inside, Heading::Out)?;
        if inside.last.destination != self.destination.address {
            let to = inside.last.destination;
            trail.cannot_see(format!(
                "the rest of the way: the container's own rules redirect it to {to}."
            ));
            return Ok(());
        }
        trail.pass(Stage::Packet, "a probe leaves the container");
        if self.link_to_host().is_none() {
            trail.cannot_see(
                "the rest of the way: the host does not route it, so the probe ends here.",
            );
            return Ok(());
        }
        let Some(leg) = &journey.on_host else {
            let cause = "it left the container, and never reached the host";
            return Err(super::lost_on_the_link(
                self.host,
                self.container,
                Stage::Firewall,
                cause,
            ));
        };
        self.through_host(trail, journey, leg)
    }

    fn through_host(&self, trail: &mut Trail, journey: &Journey, leg: &Leg) -> Judgement {
        let (host, to) = (self.host, leg.last.destination);
        if host.legacy.contains(&Family::of(to.ip())) {
            trail.cannot_see("which rules of iptables-legacy it met, only whether it passed them.");
        }
        if to != self.destination.address {
            let rule = stop::redirecting_rule(journey, leg);
            let by =
                rule.map(|(place, description)| format!(" by {}", stop::name(place, &description)));
            trail.pass(
                Stage::Nat,
                format!("redirected to {to}{}", by.unwrap_or_default()),
            );
        } else if leg.end == End::Lost && leg.is_past_dnat() && self.route_out.is_none() {
            let cause = format!("the host has no route to {}", to.ip());
            return Err(Failure::new(Stage::Route, Kind::Route, cause)
                .fix("give the host one, and remove any that rejects it."));
        }
        // With br_netfilter, a packet that is redirected to the bridge that it came from stays a frame.
        if leg.end == End::Lost && Some(to.ip()) == self.source && self.container.lacks_hairpin {
            let setting = match self.container.is_nomads {
                true => "bridge_network_hairpin_mode = true in the client block of Nomad's agent",
                false => "\"hairpinMode\": true on the bridge plugin",
            };
            let cause = "it leads back to the container itself, and hairpin mode is off on its port of the bridge";
            return Err(
                Failure::new(Stage::Route, Kind::Hairpin, cause).fix(format!(
                    "set {setting}, and {}.",
                    self.container.how_to_replace
                )),
            );
        }
        stop::on_host(host, journey, leg, Heading::Out)?;
        let End::Left(link) = leg.end else {
            trail.pass(Stage::Firewall, "the host lets it in");
            trail.cannot_see("whether anything on the host answers: the probe ends here.");
            return Ok(());
        };
        let (name, source) = (host.name_of(link), leg.last.source.ip());
        trail.pass(
            Stage::Firewall,
            format!("the host lets it through to {name}"),
        );
        if source == leg.first.source.ip() {
            trail.pass(
                Stage::Nat,
                format!("not masqueraded: the far side needs a route to {source}"),
            );
        } else {
            trail.pass(Stage::Nat, format!("it leaves as {source}"));
        }
        trail.cannot_see(format!(
            "anything beyond {name}, or the answer: the probe ends there."
        ));
        super::mtu(trail, host, self.container, link)
    }
}
