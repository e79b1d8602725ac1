//! containerd never sends CHECK, and sends DEL without the namespace.

use holdfast_integration::{Network, need};
use serde_json::json;

use crate::rig::containerd::Containerd;
use crate::rig::workload::{self, assert_silent, probe, wait_for_task};

const PORT: u16 = 18080;

fn example() -> Network {
    Network::example("containerd")
}

/// `ctr` has no option for ports, but passes on what the list itself says.
fn example_with_a_port() -> Network {
    let mapping = json!({"hostPort": PORT, "containerPort": workload::PORT, "protocol": "tcp"});
    example().set("portmap", "runtimeConfig.portMappings", json!([mapping]))
}

#[test]
fn a_container_that_exits_under_ctr_leaves_nothing() {
    let containerd = need!(Containerd::new(&example_with_a_port()));
    let host = &containerd.machine.host;
    for _ in 0..2 {
        containerd.run_container("web");
        wait_for_task(host, PORT);
        containerd.end_container("web");
        host.assert_clean();
    }
}

#[test]
fn ctr_gives_the_same_name_its_address_back_after_a_reboot() {
    let mut containerd = need!(Containerd::new(&example_with_a_port()));
    // So that the address to come back is not simply the first of the range.
    containerd.run_container("earlier");
    wait_for_task(&containerd.machine.host, PORT);
    containerd.end_container("earlier");
    containerd.run_container("web");
    let before = wait_for_task(&containerd.machine.host, PORT);

    containerd.reboot();
    containerd.ctr("containers delete web");
    containerd.run_container("web");

    let host = &containerd.machine.host;
    wait_for_task(host, PORT).assert_succeeds(&before);
    containerd.end_container("web");
    host.assert_clean();
}

#[test]
fn a_pod_outlives_a_containerd_restart_and_leaves_nothing() {
    let containerd = need!(Containerd::new(&example()));
    let host = &containerd.machine.host;
    let pod = containerd.run_pod("web", 0, PORT);
    let before = wait_for_task(host, PORT);

    containerd.restart();

    assert_eq!(probe(host, PORT).unwrap(), before);
    containerd.remove_pod(&pod);
    host.assert_clean();
}

#[test]
fn a_pod_comes_back_to_its_address_after_a_reboot_and_ignores_the_late_del() {
    let keys = json!(["K8S_POD_NAMESPACE", "K8S_POD_NAME"]);
    let network = example().set("bridge", "ipam.stickyBy", keys);
    let mut containerd = need!(Containerd::new(&network));
    let old = containerd.run_pod("web", 0, PORT);
    let before = wait_for_task(&containerd.machine.host, PORT);

    containerd.reboot();
    let new = containerd.run_pod("web", 1, PORT);

    let host = &containerd.machine.host;
    let after = wait_for_task(host, PORT);
    assert_eq!(after.address, before.address);
    containerd.remove_pod(&old);
    assert_eq!(probe(host, PORT).unwrap(), after);
    containerd.remove_pod(&new);
    host.assert_clean();
}

#[test]
fn watch_heals_a_pod_after_a_firewall_flush() {
    let containerd = need!(Containerd::new(&example()));
    let host = &containerd.machine.host;
    let pod = containerd.run_pod("web", 0, PORT);
    let before = wait_for_task(host, PORT);

    host.flush_firewall();
    assert_silent(host, PORT);
    containerd.machine.start_watch();
    assert_eq!(wait_for_task(host, PORT), before);

    // This time it is already running, and has to notice.
    host.flush_firewall();
    assert_eq!(wait_for_task(host, PORT), before);

    containerd.remove_pod(&pod);
    host.assert_clean();
}
