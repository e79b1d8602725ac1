//! Podman has no daemon, and never sends CHECK. It binds each published port itself, after ADD.

use std::fs;

use holdfast_integration::{HOST_V4, Host, Protocol, need};
use serde_json::Value;

use crate::rig::podman::Podman;
use crate::rig::workload::{Task, probe, wait_for_task};

const PORT: u16 = 18080;

#[track_caller]
fn assert_healthy(podman: &Podman) {
    let report = podman.holdfast("doctor");
    assert!(report.contains("no problems"), "{report}");
}

#[track_caller]
fn assert_removal_leaves_nothing(podman: &Podman) {
    podman.podman("rm --all --force");
    podman.machine.host.assert_clean();
}

/// For a task with no `eth0`, whose page is no longer JSON.
#[track_caller]
fn assert_still_answers(host: &Host, task: &Task) {
    let page = host.outside().http_get((HOST_V4, PORT)).unwrap();
    assert!(page.contains(&task.process), "{page}");
    let masqueraded = format!(r#""seen_outside_as": "{HOST_V4}""#);
    assert!(page.contains(&masqueraded), "{page}");
}

/// With no rule for the port, a client reaches the socket that conmon holds and never accepts from.
#[track_caller]
fn assert_port_ends_at_the_host(host: &Host) {
    const LISTENING: &str = "0A";
    let client = host.outside().connect(Protocol::Tcp, (HOST_V4, PORT));
    let _client = client.expect("a connection to conmon's socket");
    let sockets = host.enter(|| fs::read_to_string("/proc/thread-self/net/tcp").unwrap());
    let is_the_other_end = |line: &str| {
        let columns = Vec::from_iter(line.split_whitespace());
        columns[1].ends_with(&format!(":{PORT:04X}")) && columns[3] != LISTENING
    };
    assert!(sockets.lines().any(is_the_other_end), "{sockets}");
}

#[test]
fn a_container_is_known_by_its_name_and_leaves_nothing_when_it_exits() {
    let podman = need!(Podman::new());
    let task = podman.run("web", PORT, "");

    let listing: Value = serde_json::from_str(&podman.holdfast("ls --json")).unwrap();
    assert_eq!(listing[0]["workload"], "web", "{listing}");
    assert!(
        podman
            .holdfast("show web")
            .contains(&task.address.to_string())
    );
    assert_healthy(&podman);

    // The DEL then comes from the Podman that conmon starts.
    podman.podman("kill --signal TERM web");
    podman.machine.wait_until_clean();
}

#[test]
fn a_second_run_on_a_taken_port_leaves_it_with_the_first_container() {
    let podman = need!(Podman::new());
    let first = podman.run("first", PORT, "");

    let refusal = podman.try_run("second", PORT, "").unwrap_err().to_string();

    assert!(refusal.contains("address already in use"), "{refusal}");
    let log = podman.holdfast("log");
    assert!(log.contains("displace"), "no ADD asked for the port: {log}");
    let log = podman.holdfast("log first");
    assert!(!log.contains("displace"), "it lost the port: {log}");
    assert_eq!(probe(&podman.machine.host, PORT).unwrap(), first);
    assert_healthy(&podman);
    assert_removal_leaves_nothing(&podman);
}

#[test]
fn a_port_stays_with_its_container_as_networks_are_connected_and_disconnected() {
    let podman = need!(Podman::new());
    let host = &podman.machine.host;
    podman.podman("network create back");
    let task = podman.run("web", PORT, "");

    podman.podman("network connect back web");
    assert_eq!(probe(host, PORT).unwrap(), task);
    assert_healthy(&podman);

    // The network that held the port goes.
    podman.podman("network disconnect podman web");
    assert_still_answers(host, &task);
    assert_healthy(&podman);

    podman.podman("network connect podman web");
    let reconnected = probe(host, PORT).unwrap();
    assert_eq!(reconnected.process, task.process);

    // The network that only stood by goes.
    podman.podman("network disconnect podman web");
    assert_still_answers(host, &task);
    assert_removal_leaves_nothing(&podman);
}

#[test]
fn a_flushed_firewall_is_healed_by_network_reload_or_by_watch() {
    let podman = need!(Podman::new());
    let host = &podman.machine.host;
    podman.podman("network create --ipv6 dual");
    let before = podman.run("web", PORT, "--network dual");

    host.flush_firewall();
    assert_port_ends_at_the_host(host);
    podman.podman("network reload web");
    assert_eq!(probe(host, PORT).unwrap(), before);
    assert_healthy(&podman);

    host.flush_firewall();
    podman.machine.start_watch();
    // A probe that came too early would wait at conmon's socket until it timed out.
    let system = podman.machine.system();
    system.wait_for_log("watch", &["repaired"]);
    assert_eq!(wait_for_task(host, PORT), before);
    assert_removal_leaves_nothing(&podman);
}

#[test]
fn a_container_starts_again_at_its_address_after_a_reboot() {
    let mut podman = need!(Podman::new());
    // So that the address to come back is not simply the first of the range.
    let fixed = podman.run("fixed", PORT + 1, "");
    let before = podman.run("web", PORT, "");
    podman.run("dropped", PORT + 2, "");

    podman.reboot();
    podman.podman("start web");

    let host = &podman.machine.host;
    let after = wait_for_task(host, PORT);
    after.assert_succeeds(&before);

    // Podman has forgotten that these had a network, and sends no DEL.
    podman.podman("rm fixed dropped");
    assert_eq!(host.leases().len(), 3);
    let heir = podman.run("heir", PORT + 1, &format!("--ip {}", fixed.address));
    assert_eq!(heir.address, fixed.address);
    podman.holdfast("gc");
    assert_eq!(probe(host, PORT).unwrap(), after);
    assert_removal_leaves_nothing(&podman);
}

#[test]
fn doctor_passes_the_lists_that_podman_writes() {
    let podman = need!(Podman::new());
    for options in [
        "--ipv6 dual",
        "--internal internal",
        "--opt isolate=true --opt mtu=1400 isolated",
        "--ipam-driver none unaddressed",
        "--driver macvlan --opt parent=eth0 --subnet 192.0.2.0/24 lan",
        "--driver macvlan --opt parent=eth0 --ipam-driver dhcp leased",
    ] {
        podman.podman(&format!("network create {options}"));
    }
    let report = podman.machine.system().sh("holdfast doctor || true");
    assert!(report.contains("/run/cni/dhcp.sock"), "{report}");
    podman.machine.start_dhcp_daemon();
    assert_healthy(&podman);
}

#[test]
fn doctor_and_adopt_go_by_the_plugins_that_podman_finds() {
    let podman = need!(Podman::as_packaged());
    let host = &podman.machine.host;
    podman.podman("network create --driver macvlan --opt parent=eth0 lan");
    let before = podman.run("web", PORT, "");

    // Ours are in /opt/cni/bin, so no DEL would reach them.
    let report = podman.holdfast("doctor");
    for plugin in ["/usr/lib/cni/bridge", "/usr/lib/cni/macvlan"] {
        assert!(report.contains(plugin), "{report}");
    }
    podman.holdfast("adopt");
    assert!(host.journals().is_empty(), "it was adopted");

    podman.install_ours_in_usr_local();
    // With no subnet, the network `lan` uses DHCP.
    podman.machine.start_dhcp_daemon();
    podman.machine.system().sh("rm /opt/cni/bin");
    podman.holdfast("adopt");
    assert_healthy(&podman);
    assert_eq!(probe(host, PORT).unwrap(), before);

    host.flush_firewall();
    podman.holdfast("repair web");
    assert_eq!(probe(host, PORT).unwrap(), before);
    assert_removal_leaves_nothing(&podman);
}

#[test]
fn why_follows_the_network_that_holds_an_adopted_containers_port() {
    let podman = need!(Podman::as_packaged());
    podman.podman("network create back");
    let task = podman.run("web", PORT, "");
    podman.podman("network connect back web");
    podman.install_ours_in_usr_local();
    podman.holdfast("adopt");

    for target in [&PORT.to_string(), "web"] {
        let report = podman.holdfast(&format!("why {target}"));
        let way = format!("{PORT}/tcp -> {}:", task.address);
        assert!(report.contains(&way), "{report}");
    }
    assert_eq!(probe(&podman.machine.host, PORT).unwrap(), task);
    assert_removal_leaves_nothing(&podman);
}

#[test]
fn a_running_container_goes_back_to_the_distributions_plugins() {
    let podman = need!(Podman::as_packaged());
    let host = &podman.machine.host;
    podman.install_ours_in_usr_local();
    let before = podman.run("web", PORT, "");
    assert_eq!(host.journals().len(), 1);

    podman.holdfast("uninstall --to /usr/local/libexec/cni --files-only");
    podman.holdfast("hand-back --cni-path /usr/lib/cni");

    assert_eq!(probe(host, PORT).unwrap(), before);
    assert_removal_leaves_nothing(&podman);
}
