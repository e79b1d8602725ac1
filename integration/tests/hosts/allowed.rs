//! The only ways in which the two hosts may differ. None covers traffic between bystanders.

use holdfast_integration::{Answer, LOCALHOST};

use crate::addresses::Family;
use crate::compare::Difference;
use crate::state::{Living, State};

pub struct Allowed {
    /// The first cell of its row under "Differences" in `docs/migration.md`.
    pub topic: &'static str,
    explains: fn(&Difference, &State) -> bool,
}

pub const ALL: &[Allowed] = &[
    Allowed {
        topic: "`route_localnet`",
        explains: container_is_kept_from_the_hosts_loopback,
    },
    Allowed {
        topic: "A port published on 127.0.0.1",
        explains: localhost_port_is_closed_to_the_network,
    },
    Allowed {
        topic: "Connections to `[::1]` on a published port",
        explains: ipv6_localhost_is_left_to_the_host,
    },
    Allowed {
        topic: "A reload of only iptables or only nftables",
        explains: |difference, state| {
            port_outlived_a_reload(difference, state)
                || masquerade_outlived_a_reload(difference, state)
        },
    },
];

/// The topic that explains a difference, if one does.
pub fn topic_of(difference: &Difference, state: &State) -> Option<&'static str> {
    let found = ALL.iter().find(|row| (row.explains)(difference, state));
    found.map(|row| row.topic)
}

fn container_is_kept_from_the_hosts_loopback(difference: &Difference, state: &State) -> bool {
    state.container(&difference.probe.from).is_some()
        && difference.probe.to.ip() == LOCALHOST
        && is_from(&difference.reference, "host")
        && difference.holdfast.is_none()
}

/// It is as if never published, so where a reload has taken the guard, the host may answer.
fn localhost_port_is_closed_to_the_network(difference: &Difference, state: &State) -> bool {
    let probe = &difference.probe;
    probe.from != "host"
        && probe.to.ip() == LOCALHOST
        && state.is_published_on_localhost(probe.to.port())
        && (difference.holdfast.is_none() || is_from(&difference.holdfast, "host"))
}

fn ipv6_localhost_is_left_to_the_host(difference: &Difference, state: &State) -> bool {
    let to = difference.probe.to;
    to.ip() == Family::V6.localhost()
        && state.publisher(to).is_some()
        && difference.reference.is_none()
        && is_from(&difference.holdfast, "host")
}

/// The port leads to its container on one host, and on the other is as if never published.
fn port_outlived_a_reload(difference: &Difference, state: &State) -> bool {
    let Some(container) = state.publisher(difference.probe.to) else {
        return false;
    };
    let Some(Sides { kept, lost }) = sides(difference, state, container) else {
        return false;
    };
    // A firewall may stop the redirected packet, or the one for the host's own listener.
    (kept.is_none() || is_from(kept, &container.workload.name))
        && (lost.is_none() || is_from(lost, "host"))
}

/// A server beyond the container's subnet sees the host's address on one host. On the other it
/// sees the container's, or its answer does not find the way back.
fn masquerade_outlived_a_reload(difference: &Difference, state: &State) -> bool {
    let Some(container) = state.container(&difference.probe.from) else {
        return false;
    };
    let Some(Sides {
        kept: Some(kept),
        lost,
    }) = sides(difference, state, container)
    else {
        return false;
    };
    let network = container.workload.network;
    let own_address = container.workload.address(Family::of(kept.peer));
    let server = state.container(&kept.server);
    let is_unmasqueraded = |lost: &Answer| lost.server == kept.server && lost.peer == own_address;
    network.ip_masq
        && server.is_none_or(|server| server.workload.network != network)
        && kept.peer != own_address
        && lost.as_ref().is_none_or(is_unmasqueraded)
}

/// The answers on the host that kept a container's NAT, and on the one that lost it.
struct Sides<'a> {
    kept: &'a Option<Answer>,
    lost: &'a Option<Answer>,
}

/// The reference's NAT is in iptables, and so is Holdfast's unless it is set to nftables.
fn sides<'a>(difference: &'a Difference, state: &State, container: &Living) -> Option<Sides<'a>> {
    if !state.scenario.nftables_backend {
        return None;
    }
    let (kept, lost) = match (container.lost_iptables, container.lost_nftables) {
        (true, false) => (&difference.holdfast, &difference.reference),
        (false, true) => (&difference.reference, &difference.holdfast),
        _ => return None,
    };
    Some(Sides { kept, lost })
}

fn is_from(answer: &Option<Answer>, server: &str) -> bool {
    answer
        .as_ref()
        .is_some_and(|answer| answer.server == server)
}
