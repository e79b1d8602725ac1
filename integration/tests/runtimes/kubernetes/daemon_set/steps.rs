//! What an operator does with the DaemonSet, and what should follow.

use anyhow::ensure;
use holdfast_integration::{CNI_PATH, LOCALHOST, Leftovers, Protocol, product, tools};
use serde_json::Value;

use super::{DAEMON_SET, NETWORK};
use crate::kubernetes::traffic::{direct_paths, wait_until_open};
use crate::rig::eventually;
use crate::rig::kubernetes::{Cluster, KubeNode, Pod};

const IMAGE: &str = concat!("localhost/holdfast:", env!("CARGO_PKG_VERSION"));
const METRICS_PORT: u16 = 9810;

pub fn load_image(cluster: &Cluster) {
    cluster.control.start_scheduler();
    for node in &cluster.nodes {
        node.import(&product::image().to_string_lossy(), IMAGE);
    }
}

pub fn apply(cluster: &Cluster, manifest: &str) {
    let file = tools::workspace()
        .join("packaging/kubernetes")
        .join(manifest);
    let control = &cluster.control;
    control.kubectl(&format!("apply --filename {}", file.display()));
    control.kubectl_patiently(&format!("rollout status {DAEMON_SET}"));
    let ready = control.kubectl(&format!(
        "get {DAEMON_SET} -o jsonpath={{.status.numberReady}}"
    ));
    assert_eq!(ready, "2");
}

/// Each name in the plugins' directory, with its owner, its size and where it leads.
pub fn plugin_files(node: &KubeNode) -> String {
    let list = format!(r"find {CNI_PATH} -mindepth 1 -printf '%P %U %s %l\n' | sort");
    node.host().sh(&list)
}

pub fn assert_has_our_plugins(node: &KubeNode) {
    let ours = product::directory().display();
    for name in product::PLUGINS {
        node.host()
            .sh(&format!("exec cmp {ours}/{name} {CNI_PATH}/{name}"));
    }
}

pub fn holdfast_in_pod(cluster: &Cluster, node: &KubeNode, arguments: &str) -> String {
    let pod = cluster.control.kubectl(&format!(
        "get pods --namespace kube-system --field-selector spec.nodeName={} --output name",
        node.name()
    ));
    cluster.control.kubectl(&format!(
        "exec --namespace kube-system {} -- holdfast {arguments}",
        pod.trim()
    ))
}

pub fn assert_old_and_new_pods_are_known(cluster: &Cluster) {
    for node in &cluster.nodes {
        let listing = holdfast_in_pod(cluster, node, "ls --state live --json");
        let attachments: Vec<Value> = serde_json::from_str(&listing).unwrap();
        let mut names = Vec::from_iter(attachments.iter().flat_map(|one| one["workload"].as_str()));
        names.sort();
        assert_eq!(
            names,
            ["new", "old"].map(|age| format!("{age}-{}", node.number))
        );
    }
}

pub fn assert_the_reference_leaves_nothing(cluster: &Cluster, pods: Vec<Pod>) {
    for node in &cluster.nodes {
        node.host().assert_holdfast_has_left();
    }
    cluster.delete_pods(pods);
    for node in &cluster.nodes {
        node.machine.wait_until_clean();
    }
}

/// Takes every rule, and each pod's interface. Only the DaemonSet is there to put them back.
pub fn assert_damage_is_healed(cluster: &Cluster, pods: &[Pod]) {
    let paths = direct_paths(cluster, NETWORK, pods);
    wait_until_open(&paths);
    let rules = |node: &KubeNode| {
        let Leftovers {
            nftables, iptables, ..
        } = node.host().leftovers();
        (nftables, iptables)
    };
    let before = cluster.nodes.each_ref().map(rules);
    for node in &cluster.nodes {
        node.host().flush_firewall();
    }
    wait_until_open(&paths);
    for (node, before) in cluster.nodes.iter().zip(before) {
        eventually("every rule to be back", || {
            let now = rules(node);
            ensure!(now == before, "{now:#?} are not {before:#?}");
            Ok(())
        });
    }
    for pod in pods {
        pod.sh("exec ip link delete eth0");
    }
    wait_until_open(&paths);
}

pub fn assert_metrics_are_for_the_node_alone(cluster: &Cluster, node: &KubeNode) {
    let sample = r#"holdfast_attachments{network="containerd-net",state="live"} 2"#;
    eventually("the metrics to count both pods", || {
        let metrics = node.system().try_sh(&format!(
            "exec busybox wget -q -O - http://{LOCALHOST}:{METRICS_PORT}/metrics"
        ))?;
        ensure!(metrics.contains(sample), "{metrics}");
        Ok(())
    });
    let outside = &cluster.control.host;
    let attempt = outside.connect(Protocol::Tcp, (node.address(), METRICS_PORT));
    assert!(attempt.is_err());
}
