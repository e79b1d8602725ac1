//! The host's own problems, and that the command suggested for each mends it.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

#[test]
fn a_host_with_no_containers_is_healthy() {
    let host = need!(Host::new());
    let report = holdfast(&host, &format!("doctor --config {CONFIG_DIR}"));
    assert_eq!(report, "0 attachments checked: no problems\n");
}

#[test]
fn a_finding_has_its_differences_its_cause_and_its_fix() {
    let host = need!(Host::new());
    let _web = host.launch(Attachment::nomad("web").port(8080, 80));
    host.flush_firewall();
    let report = refusal(&host, &format!("doctor --config {CONFIG_DIR}"));
    assert_mentions(
        &report,
        &[
            "error: nomad/web/eth0 (web) is broken",
            "cause: the firewall",
            "holdfast repair web",
            "1 error",
        ],
    );
}

#[test]
fn a_displaced_port_is_a_warning() {
    let host = need!(Host::new());
    let (old, new) = (launch(&host, "old", 8080), launch(&host, "new", 8080));
    let diagnosis = Diagnosis::of(&host);
    assert_mentions(
        &diagnosis.only("warning displaced").to_string(),
        &["net/old/eth0", "8080", "net/new/eth0"],
    );
    assert!(!format!("{diagnosis:?}").contains("--force"));
    host.del(&old.attachment).unwrap();
    assert_healthy(&host);
    host.assert_works(&new);
}

#[test]
fn the_dead_and_the_half_deleted_are_warnings() {
    let host = need!(Host::new());
    launch(&host, "gone", 9090).kill();
    Diagnosis::of(&host).follow(&host, "warning dead");
    let web = launch(&host, "web", 8080);
    host.run(&host.call("portmap", Verb::Del, &web.attachment))
        .unwrap();
    Diagnosis::of(&host).follow(&host, "warning half-deleted");
    assert_healthy(&host);
    host.assert_clean();
}

#[test]
fn a_namespace_with_no_process_is_a_warning_only_where_processes_can_be_seen() {
    let host = need!(Host::new());
    let [_idle, busy] = ["idle", "busy"].map(|id| {
        let container = host.container(id);
        host.attach(Attachment::new(&ipv4(), id));
        container
    });
    let _listening = launch(&host, "web", 8080);
    let doctor = format!("holdfast doctor --config {CONFIG_DIR}");

    let mut task = busy.command("sleep").arg("600").spawn().unwrap();
    let on_host = host.try_sh(&doctor).stdout;
    let in_a_pod = host.try_sh(&without_host_pid(&doctor)).stdout;
    task.kill().and_then(|()| task.wait()).unwrap();

    let [on_host, in_a_pod] = [on_host, in_a_pod].map(|text| String::from_utf8(text).unwrap());
    assert_mentions(&on_host, &["net/idle/eth0 has no process", "1 warning"]);
    assert_mentions(&in_a_pod, &["no problems"]);
}

#[test]
fn a_range_is_a_warning_when_nearly_full_and_an_error_when_the_living_fill_it() {
    let host = need!(Host::new());
    let range =
        json!([[{"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.10", "rangeEnd": "10.1.0.19"}]]);
    let network = ipv4().set("bridge", "ipam.ranges", range);
    let launch = |number| host.launch(Attachment::new(&network, &format!("c{number}")));
    let _eight: Vec<_> = (1..=8).map(launch).collect();
    assert_healthy(&host);
    let ninth = launch(9);
    assert_mentions(
        &Diagnosis::of(&host).only("warning range").to_string(),
        &["9 of its 10"],
    );
    let _tenth = launch(10);
    Diagnosis::of(&host).only("error range");
    ninth.kill();
    assert_eq!(
        Diagnosis::of(&host).kinds(),
        ["warning range", "warning dead"]
    );
}

#[test]
fn a_journal_that_cannot_be_written_is_an_error() {
    let host = need!(Host::new());
    let _web = launch(&host, "web", 8080);
    host.sh("mount -o remount,bind,ro /var/lib");
    assert_mentions(
        &Diagnosis::of(&host).only("error unavailable").to_string(),
        &[STATE_DIR],
    );
}

#[test]
fn a_damaged_journal_is_a_warning_that_repair_ends() {
    let host = need!(Host::new());
    let _web = launch(&host, "web", 8080);
    host.sh(&format!("echo garbage >> {}", host.journals()[0].display()));
    Diagnosis::of(&host).follow(&host, "warning damaged-journal");
    assert_healthy(&host);
}

#[test]
fn forwarding_is_checked_also_where_a_foreign_plugin_turned_it_on() {
    let host = need!(Host::new());
    need!(host.install_reference(&["ptp"]));
    let ipam =
        json!({"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]});
    let plugins = [
        json!({"type": "ptp", "ipam": ipam}),
        json!({"type": "portmap", "capabilities": {"portMappings": true}}),
    ];
    let network = Network::new("net", "1.0.0", plugins).with_checkpoint();
    let _web = host.launch(Attachment::new(&network, "web").port(8080, 80));
    assert_healthy(&host);
    host.set_sysctl("ipv4/ip_forward", "0");
    assert_mentions(
        &Diagnosis::of(&host).only("error forwarding").to_string(),
        &["net.ipv4.ip_forward=1"],
    );
}

on_each_backend!(a_forward_drop_that_shuts_published_ports_is_a_warning);

fn a_forward_drop_that_shuts_published_ports_is_a_warning(host: Host) {
    // As Docker leaves it.
    host.sh("iptables -P FORWARD DROP
         iptables -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
         iptables -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
         iptables -A FORWARD -i docker0 -o docker0 -j ACCEPT");
    host.add_nomad_admin_rule();
    let _nomads = host.launch(Attachment::nomad("job").port(9090, 80));
    assert_healthy(&host);

    let web = launch(&host, "web", 8080);
    host.outside().assert_unreachable((HOST_V4, 8080));
    Diagnosis::of(&host).follow(&host, "warning forward-drop");
    host.assert_works(&web);
    assert_healthy(&host);
}

#[test]
fn rules_in_the_other_flavour_of_iptables_are_a_warning() {
    let host = need!(Host::new());
    host.sh("iptables-legacy -A FORWARD -s 203.0.113.7 -j DROP");
    assert_mentions(
        &Diagnosis::of(&host)
            .only("warning mixed-iptables")
            .to_string(),
        &["iptables-legacy -S FORWARD"],
    );
}

#[test]
fn what_the_reference_plugins_left_is_named_and_can_be_released() {
    let host = need!(Host::options().plugins(Plugins::Reference).start());
    let network = ipv4().at_version("1.0.0");
    let launch = |name, port| host.launch(Attachment::new(&network, name).port(port, 80));
    let running = launch("running", 8080);
    launch("gone", 9090).kill();
    host.install_ours();

    let diagnosis = Diagnosis::of(&host);
    assert_eq!(
        diagnosis.kinds(),
        ["warning no-journal", "warning stale-port"]
    );
    let report = format!("{diagnosis:?}");
    assert_mentions(&report, &["net/running/eth0", "net/gone/eth0", "9090"]);
    assert!(!report.contains("8080"), "{report}");

    holdfast(&host, "gc");
    holdfast(&host, "gc --force net/gone");
    Diagnosis::of(&host).only("warning no-journal");
    host.assert_works(&running);
    holdfast(&host, "gc --force running");
    host.assert_clean();
}

#[test]
fn a_name_in_a_fix_is_only_a_name_to_the_shell() {
    let host = need!(Host::new());
    let network = ipv4().set("bridge", "bridge", "b$(>x)").set(
        "firewall",
        "iptablesAdminChainName",
        "A$(>x)",
    );
    let web = host.launch(Attachment::new(&network, "web").port(8080, SERVED_PORT));
    host.add_tool(&need!(tools::SYSCTL.get()));
    let paste = |command: &str| host.sh(&format!("cd /run; {command}; [ ! -e x ]"));
    let fix = |kind| {
        Diagnosis::of(&host).only(kind)["fix"]
            .as_str()
            .unwrap()
            .to_owned()
    };

    host.set_sysctl("ipv4/conf/b$(>x)/forwarding", "0");
    paste(fix("error forwarding").split(", ").last().unwrap());
    host.assert_works(&web);

    host.drop_forwarding();
    paste(&fix("warning forward-drop"));
    host.assert_works(&web);
}
