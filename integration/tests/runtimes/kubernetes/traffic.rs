//! What must get through in a cluster, over TCP and UDP.

use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};
use holdfast_integration::{LOCALHOST, Node, Protocol};
use serde_json::Value;

use super::lists::PodNetwork;
use crate::rig::eventually;
use crate::rig::kubernetes::{CONTROL_PLANE_V4, Cluster, OUTSIDE_PORT, POD_PORT, Pod};

/// A client, an address, and who should answer there.
pub struct Path<'a> {
    client: &'a Node,
    address: SocketAddr,
    server: &'a Node,
    /// The client's address as the server sees it, where that is promised.
    seen_as: Option<IpAddr>,
}

impl<'a> Path<'a> {
    fn new(client: &'a Node, address: impl Into<SocketAddr>, server: &'a Node) -> Self {
        Self {
            client,
            address: address.into(),
            server,
            seen_as: None,
        }
    }

    fn seen_as(mut self, address: IpAddr) -> Self {
        self.seen_as = Some(address);
        self
    }

    fn wait_until_open(&self) {
        let what = format!("{} to reach {}", self.client.name(), self.address);
        for protocol in Protocol::BOTH {
            eventually(&what, || {
                let answer = self.client.ask_briefly(protocol, self.address);
                let answer = answer.with_context(|| format!("{protocol:?}"))?;
                ensure!(answer.server == self.server.name(), "{answer:?}");
                ensure!(
                    self.seen_as.is_none_or(|it| it == answer.peer),
                    "{answer:?}"
                );
                Ok(())
            });
        }
    }
}

/// Pod to pod, host ports and the way out: all that needs nothing of kube-proxy.
pub fn direct_paths<'a>(
    cluster: &'a Cluster,
    network: PodNetwork,
    pods: &'a [Pod],
) -> Vec<Path<'a>> {
    let outside: &Node = &cluster.control.host;
    let mut paths = Vec::new();
    for pod in pods {
        let (node, port) = (cluster.node_of(&pod.spec), pod.spec.host_port());
        paths.extend([
            Path::new(outside, (node.address(), port), pod).seen_as(CONTROL_PLANE_V4),
            Path::new(node.host(), (node.address(), port), pod),
            Path::new(node.host(), (LOCALHOST, port), pod),
            Path::new(pod, (CONTROL_PLANE_V4, OUTSIDE_PORT), outside).seen_as(node.address()),
        ]);
        for client in pods.iter().filter(|other| other.address != pod.address) {
            let source = if client.spec.node == pod.spec.node || network.routes_between_nodes() {
                client.address
            } else {
                cluster.node_of(&client.spec).address()
            };
            paths.push(Path::new(client, (pod.address, POD_PORT), pod).seen_as(source));
        }
    }
    paths
}

/// Each pod's Service from every pod and node, and its node port on every node.
pub fn service_paths<'a>(
    cluster: &'a Cluster,
    network: PodNetwork,
    pods: &'a [Pod],
) -> Vec<Path<'a>> {
    let mut paths = Vec::new();
    for pod in pods {
        let service = pod.spec.service();
        for node in &cluster.nodes {
            let node_port = (node.address(), pod.spec.node_port());
            paths.push(Path::new(&cluster.control.host, node_port, pod));
            paths.push(Path::new(node.host(), service, pod));
        }
        for client in pods {
            if client.address != pod.address || network.has_hairpin() {
                paths.push(Path::new(client, service, pod));
            }
        }
    }
    paths
}

pub fn all_paths<'a>(cluster: &'a Cluster, network: PodNetwork, pods: &'a [Pod]) -> Vec<Path<'a>> {
    let mut paths = direct_paths(cluster, network, pods);
    paths.extend(service_paths(cluster, network, pods));
    paths
}

pub fn wait_until_open(paths: &[Path]) {
    paths.iter().for_each(Path::wait_until_open);
}

/// Asks along every path, again and again until `change` is over. No question may go unanswered.
pub fn assert_no_gap(paths: &[Path], change: impl FnOnce()) {
    const PAUSE: Duration = Duration::from_millis(50);
    wait_until_open(paths);
    let ask_all = || {
        for path in paths {
            path.client.assert_reaches(path.address, path.server.name());
        }
    };
    thread::scope(|scope| {
        // Dropped also if `change` panics.
        let (_under_way, end) = mpsc::channel::<()>();
        scope.spawn(move || {
            while end.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                ask_all();
            }
            ask_all();
        });
        change();
    });
}

/// containerd asks for a burst of 500 MB, so timing a transfer would show nothing.
pub fn assert_limited_as_annotated(cluster: &Cluster, pods: &[Pod]) {
    for pod in pods {
        let host = cluster.node_of(&pod.spec).host();
        let tc = |arguments: String| -> Vec<Value> {
            serde_json::from_str(&host.sh(&format!("exec tc -json {arguments}"))).unwrap()
        };
        let rate_of = |link: &str| {
            let queues = tc(format!("qdisc show dev {link}"));
            let bucket = queues.iter().find(|queue| queue["kind"] == "tbf")?;
            Some(bucket["options"]["rate"].as_u64()? * 8)
        };
        let peer = &pod.link("eth0").unwrap()["link_index"];
        let links = host.ip("link show");
        let veth = links.iter().find(|link| link["ifindex"] == *peer).unwrap();
        let veth = veth["ifname"].as_str().unwrap();
        assert_eq!(rate_of(veth), Some(pod.spec.ingress_rate()), "{veth}");

        let filters = tc(format!("filter show dev {veth} ingress"));
        let mut actions = filters.iter().map(|one| &one["options"]["actions"][0]);
        let ifb = actions.find_map(|action| action["to_dev"].as_str());
        assert_eq!(
            ifb.and_then(rate_of),
            Some(pod.spec.egress_rate()),
            "{veth}"
        );
    }
}
