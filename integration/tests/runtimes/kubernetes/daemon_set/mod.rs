//! The manifests in `packaging/kubernetes`, applied as they are shipped.

mod steps;

use anyhow::ensure;
use holdfast_integration::{CNI_PATH, Flavour, SETTINGS_FILE, need, tools};
use serde_json::json;

use self::steps::{
    apply, assert_damage_is_healed, assert_has_our_plugins, assert_metrics_are_for_the_node_alone,
    assert_old_and_new_pods_are_known, assert_the_reference_leaves_nothing, holdfast_in_pod,
    load_image, plugin_files,
};
use super::lists::PodNetwork;
use super::traffic::{all_paths, assert_no_gap, direct_paths, wait_until_open};
use crate::rig::eventually;
use crate::rig::kubernetes::{Cluster, PodSpec};

const NETWORK: PodNetwork = PodNetwork::Containerd;
const DAEMON_SET: &str = "--namespace kube-system daemonset/holdfast";

#[test]
fn one_apply_takes_running_pods_over_and_another_gives_them_back() {
    // The first node has all that is hard on a pod: iptables-legacy, and files of another user's.
    let cluster = need!(Cluster::start(Flavour::Legacy, |node| {
        node.write_list(&NETWORK.list(node).then(json!({"type": "firewall"})));
        if node.number == 1 {
            node.host().write(SETTINGS_FILE, r#"backend = "iptables""#);
            node.host().sh(&format!(
                "cd {CNI_PATH}
                 for name in bridge portmap; do cp --remove-destination $(readlink $name) $name; done
                 chown --no-dereference 1000:1000 . *
                 chmod 750 ."
            ));
        }
    }));
    let former_files = cluster.nodes.each_ref().map(plugin_files);
    load_image(&cluster);
    let mut pods = cluster.start_pods(&PodSpec::pair("old", 1));

    assert_no_gap(&all_paths(&cluster, NETWORK, &pods), || {
        apply(&cluster, "holdfast.yaml");
    });
    pods.extend(cluster.start_pods(&PodSpec::pair("new", 2)));
    cluster.nodes.iter().for_each(assert_has_our_plugins);
    assert_old_and_new_pods_are_known(&cluster);

    assert_damage_is_healed(&cluster, &pods);
    for node in &cluster.nodes {
        assert_metrics_are_for_the_node_alone(&cluster, node);
        let report = holdfast_in_pod(&cluster, node, "doctor");
        assert_eq!(report, "2 attachments checked: no problems\n");
    }
    let settings = holdfast_in_pod(&cluster, &cluster.nodes[0], "config");
    assert!(settings.contains(r#""iptables""#), "{settings}");
    let port = pods[0].spec.host_port();
    let steps = holdfast_in_pod(&cluster, &cluster.nodes[0], &format!("why {port}"));
    assert!(steps.contains("redirected to"), "{steps}");

    assert_no_gap(&direct_paths(&cluster, NETWORK, &pods), || {
        apply(&cluster, "uninstall.yaml");
    });
    assert_eq!(cluster.nodes.each_ref().map(plugin_files), former_files);
    assert_the_reference_leaves_nothing(&cluster, pods);
}

#[test]
fn pods_of_foreign_plugins_are_taken_over_and_given_back_too() {
    let cluster = need!(Cluster::start(Flavour::Nft, |node| match node.number {
        1 => PodNetwork::K3s.install(node),
        _ => PodNetwork::Calico.install(node),
    }));
    load_image(&cluster);
    // The same paths are open on both networks.
    let network = PodNetwork::K3s;
    let mut pods = cluster.start_pods(&PodSpec::pair("old", 1));

    assert_no_gap(&all_paths(&cluster, network, &pods), || {
        apply(&cluster, "holdfast.yaml");
    });
    pods.extend(cluster.start_pods(&PodSpec::pair("new", 2)));
    assert_old_and_new_pods_are_known(&cluster);

    assert_no_gap(&all_paths(&cluster, network, &pods), || {
        apply(&cluster, "uninstall.yaml");
    });
    assert_the_reference_leaves_nothing(&cluster, pods);
}

#[test]
fn the_daemon_set_serves_a_new_node_through_an_update_and_a_reboot_and_is_not_needed_after() {
    let reference = need!(tools::reference_plugins());
    let mut cluster = need!(Cluster::start(Flavour::Nft, |_| ()));
    let former_files = cluster.nodes.each_ref().map(plugin_files);
    load_image(&cluster);
    let control = &cluster.control;
    control.kubectl("taint node node2 dedicated=database:NoExecute");

    apply(&cluster, "holdfast.yaml");
    cluster.nodes.iter().for_each(assert_has_our_plugins);
    let states = control.kubectl("get nodes");
    assert_eq!(states.matches("NotReady").count(), 2, "{states}");

    control.kubectl("taint node node2 dedicated-");
    for node in &cluster.nodes {
        let tuning = reference.join("tuning").display().to_string();
        node.host()
            .sh(&format!("ln -s {tuning} {CNI_PATH}/foreign"));
        let foreign = json!({"type": "foreign", "sysctl": {"net.core.somaxconn": "77"}});
        node.write_list(&NETWORK.list(node).then(foreign).inside_checkpoint());
    }
    let specs = PodSpec::pair("web", 1);
    let pods = cluster.start_pods(&specs);

    // Another project's installer has been at work. The update makes up for that too.
    for node in &cluster.nodes {
        node.host().install_plugins(&reference, &["static"]);
    }
    assert_no_gap(&all_paths(&cluster, NETWORK, &pods), || {
        // With so long a grace period, the new pods will go in time only if `watch` heeds SIGTERM.
        let change =
            json!({"spec": {"template": {"spec": {"terminationGracePeriodSeconds": 3600}}}});
        control.kubectl(&format!("patch {DAEMON_SET} --patch '{change}'"));
        control.kubectl_patiently(&format!("rollout status {DAEMON_SET}"));
    });
    cluster.nodes.iter().for_each(assert_has_our_plugins);

    drop(pods);
    cluster.reboot_nodes();
    let mut pods = cluster.enter_pods(&specs);
    for pod in &pods {
        pod.set_sysctl("core/somaxconn", "1");
    }
    assert_damage_is_healed(&cluster, &pods);
    for pod in &pods {
        eventually("the foreign plugin to be run again", || {
            ensure!(pod.sysctl("core/somaxconn") == "77", "it has not been");
            Ok(())
        });
    }

    assert_no_gap(&direct_paths(&cluster, NETWORK, &pods), || {
        let delete = format!("delete {DAEMON_SET} --cascade=foreground");
        cluster.control.kubectl_patiently(&delete);
    });
    pods.extend(cluster.start_pods(&PodSpec::pair("later", 2)));
    wait_until_open(&direct_paths(&cluster, NETWORK, &pods));
    cluster.delete_pods(pods);
    for node in &cluster.nodes {
        node.machine.wait_until_clean();
        node.host().sh(&format!("exec rm {CNI_PATH}/foreign"));
    }

    apply(&cluster, "uninstall.yaml");
    assert_eq!(cluster.nodes.each_ref().map(plugin_files), former_files);
}
