//! A Kubernetes cluster of two nodes.
//!
//! ```text
//!            control plane, 198.18.0.254: also the nodes' gateway, and their outside client
//!               │                                │
//!   node1, 198.18.0.1: kube-proxy on iptables    node2, 198.18.0.2: kube-proxy on nftables
//! ```
//!
//! With a node in each of kube-proxy's modes, every step of a test runs in both.

mod control_plane;
mod node;
mod pod;

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;

use holdfast_integration::tools::Package;
use holdfast_integration::{Flavour, Missing};

pub use control_plane::{CONTROL_PLANE_V4, ControlPlane, OUTSIDE_PORT};
pub use node::{CLUSTER_RANGE, KubeNode};
pub use pod::{POD_PORT, Pod, PodSpec};

const KUBERNETES: Package = Package::conda(
    &[
        "kubernetes-server=1.34",
        "kubernetes-client=1.34",
        "etcd=3.4",
    ],
    &[
        "etcd",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-proxy",
        "kube-scheduler",
        "kubectl",
        "kubelet",
    ],
)
.never_from_path();

pub struct Cluster {
    pub nodes: [KubeNode; 2],
    pub control: ControlPlane,
    _turn: Turn,
}

impl Cluster {
    /// Nodes start with the reference plugins, and with what `prepare` gives them. Returns once both
    /// have registered. One that has no list stays NotReady. The second node's iptables is iptables-nft.
    pub fn start(first_iptables: Flavour, prepare: impl Fn(&KubeNode)) -> Result<Self, Missing> {
        let turn = Turn::wait();
        let control = ControlPlane::start()?;
        let nodes = [
            KubeNode::new(1, "iptables", first_iptables)?,
            KubeNode::new(2, "nftables", Flavour::Nft)?,
        ];
        nodes.iter().for_each(prepare);
        on_each(&nodes, |node| node.boot(&control));
        control.wait_for_nodes();
        Ok(Self {
            nodes,
            control,
            _turn: turn,
        })
    }

    /// Cuts both nodes' power, and boots them again.
    pub fn reboot_nodes(&mut self) {
        for node in &mut self.nodes {
            node.power_cycle(&self.control);
        }
        on_each(&self.nodes, |node| node.boot(&self.control));
    }
}

fn on_each(nodes: &[KubeNode], work: impl Fn(&KubeNode) + Sync) {
    thread::scope(|scope| {
        for node in nodes {
            scope.spawn(|| work(node));
        }
    });
}

/// The right to run a cluster. Each is a dozen busy daemons, and other tests run beside them.
struct Turn;

const CLUSTERS_AT_ONCE: usize = 2;
static RUNNING: Mutex<usize> = Mutex::new(0);
static ONE_HAS_ENDED: Condvar = Condvar::new();

impl Turn {
    fn wait() -> Self {
        let running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        let running = ONE_HAS_ENDED.wait_while(running, |running| *running >= CLUSTERS_AT_ONCE);
        *running.unwrap_or_else(PoisonError::into_inner) += 1;
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *RUNNING.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
        ONE_HAS_ENDED.notify_one();
    }
}
