//! A cluster's life on each pod network, from the reference plugins to its last pod's end.

use std::net::IpAddr;

use holdfast_integration::{BIN_DIR, Flavour, SETTINGS_FILE, need, product};

use super::lists::PodNetwork;
use super::traffic::{
    all_paths, assert_limited_as_annotated, assert_no_gap, direct_paths, wait_until_open,
};
use crate::rig::kubernetes::{Cluster, Pod, PodSpec};

const STICKY: &str = r#"[networks."*".host-local]
stickyBy = ["K8S_POD_NAMESPACE", "K8S_POD_NAME"]"#;

#[test]
fn pods_on_containerds_list_outlast_a_swap_a_flush_and_a_reboot_and_leave_nothing() {
    live_through(PodNetwork::Containerd);
}

#[test]
fn pods_on_kinds_list_outlast_a_swap_a_flush_and_a_reboot_and_leave_nothing() {
    live_through(PodNetwork::Kind);
}

#[test]
fn pods_on_k3ss_list_outlast_a_swap_a_flush_and_a_reboot_and_leave_nothing() {
    live_through(PodNetwork::K3s);
}

#[test]
fn pods_on_a_list_like_calicos_outlast_a_swap_a_flush_and_a_reboot_and_leave_nothing() {
    live_through(PodNetwork::Calico);
}

fn live_through(network: PodNetwork) {
    let mut cluster = need!(Cluster::start(Flavour::Nft, |node| network.install(node)));
    // These take the first addresses, so that the others cannot get theirs back by counting.
    let first = cluster.start_pods(&PodSpec::pair("first", 1));
    let mut pods = cluster.start_pods(&PodSpec::pair("old", 2));

    assert_no_gap(&all_paths(&cluster, network, &pods), || swap(&cluster));
    pods.extend(cluster.start_pods(&PodSpec::pair("new", 3)));
    cluster.delete_pods(first);
    assert_all_works(&cluster, network, &pods);

    assert_flush_is_healed(&cluster, network, &pods);

    let before = sticky_addresses(network, &pods);
    let pods = reboot(&mut cluster, network, pods);
    assert_eq!(sticky_addresses(network, &pods), before);
    assert_all_works(&cluster, network, &pods);

    cluster.delete_pods(pods);
    for node in &cluster.nodes {
        node.machine.wait_until_clean();
    }
}

fn swap(cluster: &Cluster) {
    let ours = product::directory().display();
    for node in &cluster.nodes {
        node.host().write(SETTINGS_FILE, STICKY);
        let report = node.system().sh(&format!(
            "{ours}/holdfast install; ln -s {ours}/holdfast {BIN_DIR}; holdfast adopt"
        ));
        assert!(report.contains("adopted 2 attachments"), "{report}");
    }
}

fn assert_all_works(cluster: &Cluster, network: PodNetwork, pods: &[Pod]) {
    wait_until_open(&all_paths(cluster, network, pods));
    assert_limited_as_annotated(cluster, pods);
    for node in &cluster.nodes {
        let report = node.system().sh("exec holdfast doctor");
        assert_eq!(report, "2 attachments checked: no problems\n");
    }
}

/// kube-proxy takes its own time to put its rules back, so Services are left out.
fn assert_flush_is_healed(cluster: &Cluster, network: PodNetwork, pods: &[Pod]) {
    let flush = || {
        for node in &cluster.nodes {
            node.host().flush_firewall();
            network.run_agent(node);
        }
    };
    flush();
    for pod in pods {
        let port = (cluster.node_of(&pod.spec).address(), pod.spec.host_port());
        cluster.control.host.assert_unreachable(port);
    }
    for node in &cluster.nodes {
        node.machine.start_watch();
    }
    wait_until_open(&direct_paths(cluster, network, pods));

    // This time `watch` is already running, and has to notice.
    flush();
    wait_until_open(&direct_paths(cluster, network, pods));
}

fn reboot(cluster: &mut Cluster, network: PodNetwork, pods: Vec<Pod>) -> Vec<Pod> {
    let specs = Vec::from_iter(pods.into_iter().map(|pod| pod.spec));
    cluster.reboot_nodes();
    for node in &cluster.nodes {
        network.run_agent(node);
    }
    cluster.enter_pods(&specs)
}

/// Adoption goes by the list, so it knows nothing of the leases that a foreign plugin has taken.
fn sticky_addresses(network: PodNetwork, pods: &[Pod]) -> Vec<(String, Vec<IpAddr>)> {
    let is_sticky = |pod: &&Pod| !(network.has_foreign_plugin() && pod.name().starts_with("old"));
    let of = |pod: &Pod| (pod.spec.name.clone(), pod.addresses("eth0"));
    pods.iter().filter(is_sticky).map(of).collect()
}
