//! From facts and journeys to steps. Pure: nothing here asks the kernel.
//!
//! This file has the steps that both directions share.

mod inbound;
mod outbound;
mod sockets;
mod stop;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use kernel::program::quoted;
use kernel::{Family, Listener, MAIN_TABLE, NextHop, Process};
use model::{Difference, Problem, summarise};

pub use self::inbound::{Inbound, Sender};
pub use self::outbound::Outbound;
use super::facts::{ContainerFacts, HostFacts};
use super::journey::Journey;
use super::report::{Failure, Judgement, Kind, Stage, Trail};
use super::target::Port;
use super::ways::Claim;
use crate::inventory::Standing;

/// Entries come and go by the thousand, so a full table is seldom caught at its very limit.
const FULL_PERCENT: u64 = 99;

pub fn unpublished(
    port: Port,
    claims: &[Claim],
    listeners: &[(Listener, Option<Process>)],
) -> Box<Failure> {
    let running = claims.iter().filter(|claim| claim.is_running);
    let near = running.filter(|one| [one.port.port, one.server.port()].contains(&port.number));
    let near = near.map(|one| format!("{} leads to {}", one.port, one.server));
    let on_host = (listeners.iter()).map(|(one, holder)| sockets::in_words(one, holder.as_ref()));
    let cause = format!("no container in the journal publishes {port}");
    Failure::new(Stage::Port, Kind::NotPublished, cause)
        .details(on_host.chain(near))
        .fix(
            "see `holdfast ls` for the ports that are. If this one should be, give portmap the \
             capability portMappings, and also any checkpoint around it. `holdfast adopt` gives \
             the reference plugins' containers their journals.",
        )
}

/// What dropped or rejected a packet on its way through the host to `server`, if that is known.
pub fn drop_on_host(
    host: &HostFacts,
    journey: &Journey,
    server: SocketAddr,
) -> Option<Box<Failure>> {
    let leg = journey.on_host.as_ref().filter(|_| !journey.has_gaps)?;
    let failure = stop::on_host(host, journey, leg, stop::Heading::In).err()?;
    let is_on_its_way = !leg.is_past_dnat() || leg.last.destination == server;
    (is_on_its_way && matches!(failure.kind, Kind::Drop | Kind::Reject)).then_some(failure)
}

pub fn no_client(limit: Duration) -> Box<Failure> {
    let cause = format!(
        "no client's packet reached this host's firewall in {} s",
        limit.as_secs()
    );
    Failure::new(Stage::Packet, Kind::NoClient, cause).fix(
        "if a client did try, look before the host: at the address that it dials, at routers and \
         cloud firewalls, and at XDP, tc or netdev filters on the uplink.",
    )
}

pub fn without_ports(facts: &ContainerFacts, reason: &str) -> Trail {
    let title = &facts.title;
    let mut trail = Trail::new(title);
    trail.walk(|trail| {
        container(trail, facts)?;
        trail.cannot_see(format!(
            "any packet for {title}: {reason}. --outbound ADDRESS follows one out."
        ));
        Ok(())
    });
    trail
}

/// Whether it runs, and is as its journal says.
pub fn container(trail: &mut Trail, facts: &ContainerFacts) -> Judgement {
    let ContainerFacts {
        title, argument, ..
    } = facts;
    let gone = |how| Failure::new(Stage::Container, Kind::NotRunning, format!("{title} {how}"));
    let history = format!("holdfast log {argument}");
    let differences = match (facts.standing, &facts.differences) {
        (Standing::Dead, _) => {
            let fix = "start it again; the runtime knows why it stopped. Its history:";
            return Err(gone("has gone, and no DEL came").fix(fix).command(history));
        }
        (Standing::Deleting, _) => {
            let fix = "start it again once the runtime has finished. Its history:";
            return Err(gone("is being deleted").fix(fix).command(history));
        }
        (Standing::Busy, _) | (_, None) => {
            return Err(gone("has a plugin at work on it").fix("ask again in a moment."));
        }
        (Standing::Live | Standing::CutOff, Some(differences)) => differences,
    };
    let is_a_change = |one: &&Difference| one.is_inside() && facts.standing == Standing::Live;
    let (changes, differences): (Vec<_>, Vec<_>) = differences.iter().partition(is_a_change);
    if differences.is_empty() {
        let text = match summarise(&changes, "; ").as_str() {
            "" => format!("{title} is as its journal says"),
            changes => format!(
                "{title} has changed inside, which `holdfast repair {argument}` would undo: {changes}"
            ),
        };
        trail.pass(Stage::Container, text);
        return Ok(());
    }
    let repair = match changes.is_empty() {
        true => format!("holdfast repair {argument}"),
        false => "holdfast repair".into(),
    };
    let is_forwarding = |one: &&Difference| one.problem == Problem::ForwardingOff;
    let failure = if differences.iter().all(is_forwarding) {
        Failure::new(
            Stage::Forwarding,
            Kind::Forwarding,
            "forwarding is off for the whole host",
        )
        .fix("see that nothing in /etc/sysctl.d turns it off, and turn it on:")
    } else {
        Failure::new(
            Stage::Container,
            Kind::Broken,
            format!("{title} differs from its journal"),
        )
        .fix("put back what is missing:")
    };
    Err(failure
        .details(differences.iter().map(ToString::to_string))
        .command(repair))
}

/// Whether the host's route to a container's address leads to the container's link.
fn route_to_container(
    trail: &mut Trail,
    host: &HostFacts,
    container: &ContainerFacts,
    link: u32,
    address: IpAddr,
    route: Option<&NextHop>,
) -> Judgement {
    let wanted = host.name_of(link);
    let cause = match route {
        Some(hop) if hop.is_local => format!("{address} is also an address of the host itself"),
        Some(hop) if hop.link == link => {
            trail.pass(
                Stage::Route,
                format!("the host reaches {address} on {wanted}"),
            );
            return Ok(());
        }
        Some(hop) => {
            let table = match hop.table {
                MAIN_TABLE => String::new(),
                table => format!(" in table {table}"),
            };
            let (route, taken_to) = (hop.route, host.name_of(hop.link));
            format!(
                "the route to {route}{table} takes {address} to {taken_to}, and not to {wanted}"
            )
        }
        None => match container.rejections.get(&address) {
            Some(rejection) => format!("for {address}, {rejection}"),
            None => format!("no route leads {address} to {wanted}"),
        },
    };
    Err(overlap(cause, address))
}

fn overlap(cause: String, address: IpAddr) -> Box<Failure> {
    let ip = Family::of(address).pick("ip", "ip -6");
    Failure::new(Stage::Route, Kind::Route, cause)
        .fix("narrow that route, or give the network another subnet. To find it:")
        .command(format!(
            "{ip} rule; {ip} route show table all match {address}"
        ))
}

/// Whether the host forwards what comes in on each of these links.
fn forwards(host: &HostFacts, family: Family, links: &[u32]) -> Judgement {
    let mut links = links.iter().filter_map(|index| host.links.get(index));
    let (scope, sysctl) = match family {
        Family::V6 if host.forwards_ipv6 => return Ok(()),
        Family::V6 => ("the whole host", "net.ipv6.conf.all.forwarding".into()),
        Family::V4 => match links.find(|link| !link.forwards_ipv4) {
            None => return Ok(()),
            Some(_) if !host.links.values().any(|link| link.forwards_ipv4) => {
                ("the whole host", "net.ipv4.ip_forward".into())
            }
            Some(link) => (
                &*link.name,
                format!("net/ipv4/conf/{}/forwarding", link.name),
            ),
        },
    };
    let cause = format!("{family} forwarding is off for {scope}");
    Err(Failure::new(Stage::Forwarding, Kind::Forwarding, cause)
        .fix("turn it on, also in /etc/sysctl.d or the network manager's settings:")
        .command(format!("sysctl -w {}=1", quoted(&sysctl))))
}

fn forwarding(trail: &mut Trail, host: &HostFacts, family: Family, links: &[u32]) -> Judgement {
    forwards(host, family, links)?;
    let mut names: Vec<_> = links.iter().map(|&link| host.name_of(link)).collect();
    names.dedup();
    if !names.is_empty() {
        trail.pass(Stage::Forwarding, format!("on for {}", names.join(" and ")));
    }
    Ok(())
}

fn conntrack(trail: &mut Trail, host: &HostFacts) -> Judgement {
    let Some(table) = host.conntrack.filter(|table| table.limit > 0) else {
        return Ok(());
    };
    let used = format!("{} of {} entries are in use", table.flows, table.limit);
    if table.flows * 100 < table.limit * FULL_PERCENT {
        trail.pass(Stage::Conntrack, used);
        return Ok(());
    }
    let cause = format!("the table is full, so new connections may be dropped: {used}");
    let larger = table.limit.max(table.flows) * 2;
    Err(Failure::new(Stage::Conntrack, Kind::Conntrack, cause)
        .fix("see what fills it with `conntrack -L`, or make it larger:")
        .command(format!("sysctl -w net.netfilter.nf_conntrack_max={larger}")))
}

fn mtu(trail: &mut Trail, host: &HostFacts, container: &ContainerFacts, uplink: u32) -> Judgement {
    let (Some(inner), Some(uplink)) = (container.mtu, host.links.get(&uplink)) else {
        return Ok(());
    };
    let (name, outer) = (&uplink.name, uplink.mtu);
    if inner <= outer {
        trail.pass(
            Stage::Mtu,
            format!("the container's {inner} fits {name}'s {outer}"),
        );
        return Ok(());
    }
    let cause = format!(
        "{name} has an MTU of {outer}, and the container of {inner}: connections open, and large \
         packets hang wherever ICMP is filtered"
    );
    Err(Failure::new(Stage::Mtu, Kind::Mtu, cause).fix(format!(
        "give the network \"mtu\": {outer}, and {}.",
        container.how_to_replace
    )))
}

fn lost_on_the_link(
    host: &HostFacts,
    container: &ContainerFacts,
    stage: Stage,
    cause: &str,
) -> Box<Failure> {
    let link = (container.host_link).map_or("its link".into(), |link| host.name_of(link));
    Failure::new(stage, Kind::Lost, cause).fix(format!(
        "look at the container's routes, at `ip neigh` on both sides, and for ebtables, tc or BPF \
         filters on {link}."
    ))
}
