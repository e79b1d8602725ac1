//! The last release's records say all that this one needs, through an upgrade and a reboot.

use std::fs;
use std::process::Command;

use holdfast_integration::subjects::Subject;
use holdfast_integration::*;
use serde_json::{Value, json};

for_each_subject!(a_container_is_repaired_from_its_old_record_and_survives_a_reboot);

/// What the container has, without the indexes that a new link changes.
fn inside(web: &Workload) -> Value {
    let container = &web.container;
    let eth0 = container.link("eth0").expect("an eth0");
    let routes = container.sh("ip -4 route; ip -6 route");
    let mut routes: Vec<_> = routes.lines().collect();
    routes.sort_unstable();
    json!({
        "mac": eth0["address"],
        "mtu": eth0["mtu"],
        "addresses": container.addresses("eth0"),
        "routes": routes,
        "somaxconn": container.sysctl("core/somaxconn"),
    })
}

/// How the host's end is set up, if it is a port of a bridge.
fn bridge_port(host: &Host, web: &Workload) -> Option<Value> {
    let port = host.link(web.result().host_veth())?;
    let bridge = host.link(port["master"].as_str()?)?;
    let flags = &port["linkinfo"]["info_slave_data"];
    Some(json!({
        "bridge": [bridge["ifname"], bridge["promiscuity"]],
        "gateways": host.addresses(bridge["ifname"].as_str()?),
        "port": [port["address"], port["mtu"], flags["hairpin"], flags["isolated"]],
        "vlans": host.sh(&format!("exec bridge vlan show dev {}", port["ifname"])),
    }))
}

fn rules(host: &Host) -> (Vec<NftChain>, Vec<String>, Vec<String>) {
    let mut iptables = host.iptables_rules();
    iptables.sort();
    (host.our_chains(), host.leftovers().nftables, iptables)
}

fn a_container_is_repaired_from_its_old_record_and_survives_a_reboot(subject: Subject) {
    let mut host = need!(subject.host_options().start());
    need!(host.install_last_release());
    let firewalld = need!(subject.prepare(&host));
    if !subject.suits_the_kernel(&host) {
        host.install_ours();
        let _container = host.container("web");
        let refusal = host.add(&mut subject.attachment()).unwrap_err();
        return refusal.assert_mentions(&["CONFIG_BRIDGE_VLAN_FILTERING"]);
    }
    // A new lease would not be the old one by chance.
    let earlier = Attachment::new(&subject.attachment().network, "earlier");
    host.del(&host.launch(earlier).kill()).unwrap();
    let web = host.launch(subject.attachment());
    let before = (inside(&web), bridge_port(&host, &web));

    host.install_ours();
    host.check_only(&web.attachment).unwrap();
    Subject::assert_published(&host, &web);

    if let Some(firewalld) = &firewalld {
        firewalld.reload();
    } else {
        host.flush_firewall();
        need!(subject.prepare(&host));
    }
    if before.1.is_some() {
        web.container.sh("exec ip link delete eth0");
    }
    assert_repair_does_what_add_would(&host, &web, subject);
    assert_eq!((inside(&web), bridge_port(&host, &web)), before);

    drop(firewalld);
    host.reboot();
    let _firewalld = need!(subject.prepare(&host));
    let web = host.launch(web.attachment);
    let mut after = (inside(&web), bridge_port(&host, &web));
    if !subject.keeps_its_mac() {
        after.0["mac"] = before.0["mac"].clone();
    }
    assert_eq!(after, before, "after a reboot");
    Subject::assert_published(&host, &web);
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

/// The command has only the old record, and ADD has the list. They must come to the same rules.
#[track_caller]
fn assert_repair_does_what_add_would(host: &Host, web: &Workload, subject: Subject) {
    host.sh("exec holdfast repair");
    Subject::assert_published(host, web);
    host.check_only(&web.attachment).unwrap();
    let repaired = rules(host);
    if subject == Subject::ForeignInterface {
        // `ptp` cannot be run twice.
        let portmap = host.call("portmap", Verb::Add, &web.attachment);
        host.run(&portmap).unwrap();
    } else {
        host.attach(web.attachment.clone());
    }
    assert_eq!(rules(host), repaired);
}

#[test]
fn a_pod_of_the_last_release_leaves_its_addresses_to_its_successor() {
    let mut host = need!(Host::new());
    need!(host.install_last_release());
    let old = host.launch(Subject::CheckpointLast.attachment()).attachment;
    host.install_ours();
    host.reboot();

    let mut successor = old.without_prev_result();
    successor.id = "successor".to_owned();
    let successor = host.launch(successor);

    assert_eq!(successor.result().addresses(), old.added().addresses());
}

#[test]
fn a_port_that_was_taken_under_the_last_release_stays_with_the_newer_container() {
    let host = need!(Host::new());
    need!(host.install_last_release());
    let launch = |id| host.launch(Attachment::nomad(id).port(8080, SERVED_PORT));
    let [elder, usurper] = ["elder", "usurper"].map(launch);
    host.install_ours();
    host.flush_firewall();

    let error = host.check_and_repair(&elder.attachment).unwrap_err();
    host.check_and_repair(&usurper.attachment).unwrap();

    error.assert_mentions(&["8080", "usurper"]);
    host.assert_works(&usurper);
}

#[test]
fn a_macvlan_of_the_last_release_is_not_taken_for_dead() {
    let host = need!(Host::new());
    need!(host.install_last_release());
    let range = json!({"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100"});
    let ipam = json!({"type": "host-local", "ranges": [[range]]});
    let macvlan = json!({"type": "macvlan", "master": "eth0", "ipam": ipam});
    let network = Network::new("lan", "1.0.0", [macvlan]).inside_checkpoint();
    let web = host.launch(Attachment::new(&network, "web"));
    let kept = host.leftovers();
    host.install_ours();

    host.sh("holdfast gc; holdfast repair; holdfast gc");

    assert_eq!(host.leftovers(), kept);
    let server = (web.result().ipv4(), SERVED_PORT);
    host.outside().assert_reaches(server, "web");
    host.check_only(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

/// Returns the programs that the ADD ran.
fn cycle_inside_checkpoint(host: &Host) -> String {
    let container = host.container("web");
    container.serve(SERVED_PORT);
    let traced = |call: &Call| {
        let mut strace = Command::new(format!("{BIN_DIR}/strace"));
        strace.args(["-f", "-e", "trace=execve", "-o", "/run/trace"]);
        call.output_under(strace)
    };
    let mut attachment = Subject::CheckpointAround.attachment();
    host.add_with(&mut attachment, traced).unwrap();

    let web = Workload {
        attachment,
        container,
    };
    Subject::assert_published(host, &web);
    host.check_only(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
    host.read("/run/trace")
}

#[test]
fn checkpoint_works_while_it_is_the_only_file_that_has_been_replaced() {
    let host = need!(Host::new());
    host.add_tool(&need!(tools::STRACE.get()));
    let mut others = product::PLUGINS.to_vec();
    others.retain(|&name| name != "checkpoint");
    host.install_plugins(&need!(tools::last_release()), &others);

    cycle_inside_checkpoint(&host);
}

#[test]
fn checkpoint_executes_a_plugin_of_a_later_release() {
    const NOTE_NAME: &[u8] = b"Holdfast\0\0\0\0";
    let host = need!(Host::new());
    host.add_tool(&need!(tools::STRACE.get()));
    let later = tempfile::tempdir().unwrap();
    let path = later.path().join("bridge");
    fs::copy(product::directory().join("bridge"), &path).unwrap();
    let mut program = fs::read(&path).unwrap();
    let note = (program.windows(NOTE_NAME.len())).position(|bytes| bytes == NOTE_NAME);
    program[note.unwrap() + NOTE_NAME.len()] = b'9';
    fs::write(&path, program).unwrap();
    host.install_plugins(later.path(), &["bridge"]);

    let trace = cycle_inside_checkpoint(&host);

    let ran = |name| trace.contains(&format!("{CNI_PATH}/{name}"));
    assert!(ran("bridge") && !ran("portmap"), "{trace}");
}
