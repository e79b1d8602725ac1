//! Who asks whom: every node tries every destination, over TCP and UDP.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use holdfast_integration::{LOCALHOST, Protocol};

use crate::addresses::{DOCKER_PORT, Family, INTERNET, SERVED_PORT, SERVICES, UPLINK};
use crate::parts::Part;
use crate::state::State;

#[derive(Clone, Debug)]
pub struct Probe {
    /// The name of the node that asks.
    pub from: String,
    pub to: SocketAddr,
    pub protocol: Protocol,
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {} ({:?})", self.from, self.to, self.protocol)
    }
}

/// The probes of one node are next to each other.
pub fn all(state: &State) -> Vec<Probe> {
    let mut probes = Vec::new();
    for (from, families) in clients(state) {
        let destinations = families.iter().flat_map(|&f| destinations(state, from, f));
        for to in destinations {
            probes.extend(Protocol::BOTH.map(|protocol| Probe {
                from: from.to_owned(),
                to,
                protocol,
            }));
        }
    }
    probes
}

fn clients<'a>(state: &State<'a>) -> Vec<(&'a str, &'static [Family])> {
    let bystanders = state.scenario.bystanders().into_iter().map(|b| b.name);
    let others = ["host", "outside"].into_iter().chain(bystanders);
    let workloads = state.living.iter().map(|living| living.workload);
    others
        .map(|name| (name, state.scenario.families()))
        .chain(workloads.map(|workload| (&*workload.name, workload.network.families())))
        .collect()
}

fn destinations(state: &State, from: &str, family: Family) -> BTreeSet<SocketAddr> {
    let scenario = state.scenario;
    let host = UPLINK.host(family);

    let mut servers = vec![host, UPLINK.neighbour(family), INTERNET.neighbour(family)];
    for bystander in scenario.bystanders() {
        servers.push(bystander.subnet.neighbour(family));
    }
    for living in &state.living {
        servers.extend(living.workload.addresses());
    }
    if scenario.has(Part::KubeProxy) {
        servers.push(SERVICES.neighbour(family));
    }
    servers.push(LOCALHOST);
    let mut all = BTreeSet::from_iter(servers.into_iter().map(|ip| (ip, SERVED_PORT).into()));

    if scenario.has(Part::Docker) {
        all.insert((host, DOCKER_PORT).into());
    }
    let gateway = scenario.networks[0].subnet.host(family);
    for &port in &state.used_ports {
        all.extend([host, gateway].map(|ip| SocketAddr::new(ip, port)));
        if from == "host" || state.is_published_on_localhost(port) {
            all.insert((family.localhost(), port).into());
        }
    }
    all.retain(|to| Family::of(to.ip()) == family);
    all
}
