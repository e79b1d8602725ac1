//! A cluster's life on each pod network, from the reference plugins to its last pod's end.

use std::net::IpAddr;

use holdfast_integration::{SETTINGS_FILE, need};

use super::lists::PodNetwork;
use super::traffic::{
    OUTSIDE_PORT, all_paths, assert_limited_as_annotated, assert_no_gap, direct_paths,
    wait_until_open,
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
    let t = std::time::Instant::now();
    let mut cluster = need!(Cluster::start(|node| network.install(node)));
    dbg!(t.elapsed());
    cluster.control.host.serve(OUTSIDE_PORT);
    // These take the first addresses, so that the others cannot get theirs back by counting.
    let first = cluster.start_pods(&PodSpec::pair("first", 1));
    let mut pods = cluster.start_pods(&PodSpec::pair("old", 2));
    dbg!(t.elapsed());

    assert_no_gap(&all_paths(&cluster, network, &pods), || swap(&cluster));
    dbg!(t.elapsed());
    pods.extend(cluster.start_pods(&PodSpec::pair("new", 3)));
    cluster.delete_pods(first);
    assert_all_works(&cluster, network, &pods);
    dbg!(t.elapsed());

    assert_flush_is_healed(&cluster, network, &pods);
    dbg!(t.elapsed());

    let before = addresses(&pods);
    let pods = reboot(&mut cluster, network, pods);
    dbg!(t.elapsed());
    assert_eq!(addresses(&pods), before);
    assert_all_works(&cluster, network, &pods);
    dbg!(t.elapsed());

    cluster.delete_pods(pods);
    for node in &cluster.nodes {
        node.machine.wait_until_clean();
    }
    dbg!(t.elapsed());
}

fn swap(cluster: &Cluster) {
    for node in &cluster.nodes {
        node.host().write(SETTINGS_FILE, STICKY);
        node.host().install_ours();
        eprintln!("{}", node.system().sh("exec holdfast adopt"));
    }
}

fn assert_all_works(cluster: &Cluster, network: PodNetwork, pods: &[Pod]) {
    wait_until_open(&all_paths(cluster, network, pods));
    assert_limited_as_annotated(cluster, pods);
    for node in &cluster.nodes {
        let report = node.system().sh("exec holdfast doctor");
        eprintln!("{report}");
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

fn addresses(pods: &[Pod]) -> Vec<(String, Vec<IpAddr>)> {
    let of = |pod: &Pod| (pod.spec.name.clone(), pod.addresses("eth0"));
    pods.iter().map(of).collect()
}
