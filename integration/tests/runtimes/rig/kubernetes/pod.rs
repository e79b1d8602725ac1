//! Pods, each with a host port, rate limits and a Service of its own.
//!
//! A pod's own process only waits. The test serves and asks from inside its network namespace.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use holdfast_integration::{CACHE_DIR, Node};
use serde_json::{Value, json};

use super::{Cluster, KubeNode};
use crate::rig::eventually;
use crate::rig::workload::PAUSE_IMAGE;

pub const POD_PORT: u16 = 8080;

#[derive(Clone, Debug)]
pub struct PodSpec {
    pub name: String,
    /// Its node's place in [`Cluster::nodes`].
    pub node: usize,
    /// Sets its ports, its Service's address and its rates apart from every other pod's.
    number: u8,
}

impl PodSpec {
    /// One on each node. Each pair needs its own `number`.
    pub fn pair(name: &str, number: u8) -> [Self; 2] {
        [0, 1].map(|node: u8| Self {
            name: format!("{name}-{}", node + 1),
            node: node.into(),
            number: 10 * number + node + 1,
        })
    }

    pub fn host_port(&self) -> u16 {
        18000 + u16::from(self.number)
    }

    pub fn node_port(&self) -> u16 {
        30000 + u16::from(self.number)
    }

    pub fn service(&self) -> (IpAddr, u16) {
        (Ipv4Addr::new(10, 96, 1, self.number).into(), 80)
    }

    /// In bits a second.
    pub fn ingress_rate(&self) -> u64 {
        8_000_000 * u64::from(self.number)
    }

    pub fn egress_rate(&self) -> u64 {
        2 * self.ingress_rate()
    }

    fn objects(&self, node: &KubeNode) -> [Value; 2] {
        let (name, (cluster_ip, service_port)) = (&self.name, self.service());
        let host_ports = ["TCP", "UDP"].map(|protocol| {
            json!({"protocol": protocol, "containerPort": POD_PORT, "hostPort": self.host_port()})
        });
        let service_ports = ["TCP", "UDP"].map(|protocol| {
            json!({
                "name": protocol.to_lowercase(),
                "protocol": protocol,
                "port": service_port,
                "targetPort": POD_PORT,
                "nodePort": self.node_port(),
            })
        });
        let annotations = json!({
            "kubernetes.io/ingress-bandwidth": self.ingress_rate().to_string(),
            "kubernetes.io/egress-bandwidth": self.egress_rate().to_string(),
        });
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"pod": name}, "annotations": annotations},
            "spec": {
                "nodeName": node.name(),
                "dnsPolicy": "Default",
                "terminationGracePeriodSeconds": 1,
                "containers": [{
                    "name": "pause",
                    "image": PAUSE_IMAGE,
                    "imagePullPolicy": "Never",
                    "ports": host_ports,
                }],
            },
        });
        let service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name},
            "spec": {
                "type": "NodePort",
                "clusterIP": cluster_ip,
                "selector": {"pod": name},
                "ports": service_ports,
            },
        });
        [pod, service]
    }
}

/// A running pod, which answers on [`POD_PORT`]. It is also a [`Node`].
pub struct Pod {
    pub spec: PodSpec,
    pub address: IpAddr,
    namespace: Node,
}

impl Deref for Pod {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.namespace
    }
}

impl Cluster {
    pub fn node_of(&self, pod: &PodSpec) -> &KubeNode {
        &self.nodes[pod.node]
    }

    pub fn start_pods(&self, specs: &[PodSpec]) -> Vec<Pod> {
        let objects = specs
            .iter()
            .flat_map(|spec| spec.objects(self.node_of(spec)));
        self.control.create(&Vec::from_iter(objects));
        let names = names(specs.iter());
        self.control
            .kubectl_patiently(&format!("wait --for condition=Ready pod {names}"));
        self.enter_pods(specs)
    }

    /// Waits until each has a network in this boot. The API would tell of the last one for a while.
    pub fn enter_pods(&self, specs: &[PodSpec]) -> Vec<Pod> {
        let enter = |spec: &PodSpec| {
            let what = format!("the network of {}", spec.name);
            eventually(&what, || enter(self.node_of(spec), spec))
        };
        specs.iter().map(enter).collect()
    }

    pub fn delete_pods(&self, pods: Vec<Pod>) {
        let names = names(pods.iter().map(|pod| &pod.spec));
        drop(pods);
        self.control
            .kubectl_patiently(&format!("delete pod,service {names}"));
    }
}

fn names<'a>(specs: impl Iterator<Item = &'a PodSpec>) -> String {
    Vec::from_iter(specs.map(|spec| &*spec.name)).join(" ")
}

/// Finds the pod's namespace in the runtime's cache of results, which it enters once ADD is over.
fn enter(node: &KubeNode, spec: &PodSpec) -> Result<Pod> {
    let host = node.host();
    let read = |file| serde_json::from_slice(&host.enter(|| std::fs::read(&file)).ok()?).ok();
    let is_its_own = |call: &Value| {
        let mut arguments = call["cniArgs"].as_array().into_iter().flatten();
        call["ifName"] == "eth0"
            && arguments.any(|pair| *pair == json!(["K8S_POD_NAME", spec.name]))
    };
    let open = |call: Value| {
        let mut interfaces = call["result"]["interfaces"].as_array()?.iter();
        let sandbox = interfaces.find_map(|interface| interface["sandbox"].as_str())?;
        // From outside the system, the link /var/run would lead to another /run.
        let path = node.system().path(sandbox.trim_start_matches("/var"));
        host.node_at(&spec.name, path).ok()
    };
    let calls = host.files(CACHE_DIR).into_iter().filter_map(read);
    let namespace = calls.filter(is_its_own).find_map(open);
    let namespace = namespace.context("no cached result has a namespace that exists")?;
    let addresses = namespace.addresses("eth0");
    ensure!(!addresses.is_empty(), "it has no address");
    namespace.serve(POD_PORT);
    Ok(Pod {
        spec: spec.clone(),
        address: addresses[0],
        namespace,
    })
}
