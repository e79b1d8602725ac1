//! An attachment as `ls` and `show` print it. Scripts rely on this JSON, so it
//! has types of its own, and the journal's format is free to change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use kernel::Family;
use model::Record;
use serde::Serialize;

use crate::inventory::{Attachment, Standing};
use crate::output;

#[derive(Serialize)]
pub struct Summary {
    pub network: String,
    pub container: String,
    pub interface: String,
    pub state: Standing,
    /// Nomad's job or Kubernetes' pod.
    pub workload: Option<String>,
    /// Its group in that job.
    pub group: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<Port>,
    pub netns: String,
    pub added: String,
}

#[derive(Serialize)]
pub struct Port {
    pub protocol: String,
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub container_port: u16,
    /// Whether a newer attachment has taken it.
    pub displaced: bool,
}

impl Summary {
    pub fn of(attachment: &Attachment) -> Self {
        let record = &attachment.record;
        Self {
            network: record.id.network.clone(),
            container: record.id.container.clone(),
            interface: record.id.ifname.clone(),
            state: attachment.standing,
            workload: workload(record),
            group: record.group().map(String::from),
            addresses: record.addresses(),
            ports: ports(attachment),
            netns: record.placement.sandbox.clone(),
            added: output::timestamp(record.placement.added.unix_seconds),
        }
    }
}

/// `namespace/name`, or just the name in the default namespace.
pub fn workload(record: &Record) -> Option<String> {
    record.placement.workload_name()
}

fn ports(attachment: &Attachment) -> Vec<Port> {
    let lost: BTreeSet<_> = attachment.waits.values().flatten().collect();
    let ports = attachment.record.ports();
    let mappings = ports.iter().flat_map(|ports| &ports.mappings);
    mappings
        .map(|mapping| Port {
            protocol: mapping.protocol.to_string(),
            host_ip: mapping.host_ip,
            host_port: mapping.host_port,
            container_port: mapping.container_port,
            displaced: (Family::BOTH.into_iter())
                .filter_map(|family| mapping.host_port_in(family))
                .any(|port| lost.contains(&port)),
        })
        .collect()
}

/// Words such as `8080->80/tcp+udp`, in the order of the host's ports.
pub fn port_words<'a>(ports: impl IntoIterator<Item = &'a Port>) -> Vec<String> {
    let mut protocols: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for port in ports {
        let route = (
            port.host_port,
            port.host_ip,
            port.container_port,
            port.displaced,
        );
        protocols.entry(route).or_default().insert(&*port.protocol);
    }
    let word = |((from, host_ip, to, displaced), protocols): ((u16, Option<IpAddr>, _, _), _)| {
        let from = host_ip.map_or(from.to_string(), |ip| SocketAddr::new(ip, from).to_string());
        let note = if displaced { " (displaced)" } else { "" };
        format!("{from}->{to}/{}{note}", Vec::from_iter(protocols).join("+"))
    };
    protocols.into_iter().map(word).collect()
}

pub fn list(items: &[impl ToString]) -> String {
    let words: Vec<_> = items.iter().map(ToString::to_string).collect();
    if words.is_empty() {
        "-".into()
    } else {
        words.join(", ")
    }
}
