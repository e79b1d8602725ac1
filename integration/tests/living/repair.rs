//! Repair never takes down what works, and goes on past what it cannot mend.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

on_each_backend!(
    the_command_restores_the_rules_although_a_later_plugin_moved_the_routes,
    repair_restores_the_rules_although_the_lease_cannot_be_written,
);

/// The reference's `ptp` and `tuning`, and then our `portmap`, all inside `checkpoint`.
fn wrapped_chain() -> Result<(Host, Workload), Missing> {
    let host = Host::new()?;
    host.install_reference(&["ptp", "tuning"])?;
    let routes = json!([{"dst": "0.0.0.0/0"}]);
    let ipam = json!({"type": "host-local", "subnet": "10.1.0.0/24", "routes": routes});
    let plugins = [
        json!({"type": "ptp", "ipMasq": true, "ipam": ipam}),
        json!({"type": "tuning", "sysctl": {"net.core.somaxconn": "77"}}),
        json!({"type": "portmap", "capabilities": {"portMappings": true}}),
    ];
    let network = Network::new("net", "1.0.0", plugins).inside_checkpoint();
    let web = host.launch(publishing(&network, "web"));
    Ok((host, web))
}

/// A link that was made anew has another.
fn index_of_host_end(web: &Workload) -> Option<Value> {
    Some(web.container.link("eth0")?["link_index"].clone())
}

/// Asserts that each kind of repair fails with `mention`, and leaves the container as it was.
#[track_caller]
fn assert_reported_and_left_working(host: &Host, web: &Workload, mention: &str) {
    let index = index_of_host_end(web);
    let assert_untouched = |by: &str| {
        assert_eq!(index_of_host_end(web), index, "{by} took eth0 away");
        host.assert_works(web);
    };

    let printed = refusal(host, "repair");
    assert_untouched("the command");
    assert!(printed.contains(mention), "{printed}");

    let error = host.check_and_repair(&web.attachment).unwrap_err();
    assert_untouched("CHECK");
    error.assert_mentions(&[mention]);
}

fn assert_survives_the_absence_of(plugin: &str) {
    let (host, web) = need!(wrapped_chain());
    host.sh(&format!("exec mv {CNI_PATH}/{plugin} /run/away"));

    assert_reported_and_left_working(&host, &web, plugin);

    host.sh(&format!("exec mv /run/away {CNI_PATH}/{plugin}"));
    host.check_only(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn a_container_is_left_working_while_its_interface_plugin_is_missing() {
    assert_survives_the_absence_of("ptp");
}

#[test]
fn a_container_is_left_working_while_a_later_plugin_is_missing() {
    assert_survives_the_absence_of("tuning");
}

#[test]
fn a_container_is_left_working_while_a_delegate_crashes() {
    let (host, web) = need!(wrapped_chain());
    wrap(&host, &format!("{CNI_PATH}/tuning"), "kill -KILL $$");
    assert_reported_and_left_working(&host, &web, "tuning");
}

#[test]
fn a_container_is_left_working_while_its_interface_plugin_cannot_list_a_table() {
    let (host, web) = need!(wrapped_chain());
    let ptp = format!("{CNI_PATH}/ptp");
    let complaint = failure("iptables cannot list the table nat");
    wrap(
        &host,
        &ptp,
        &format!("[ $CNI_COMMAND = DEL ] || {complaint}"),
    );

    assert_reported_and_left_working(&host, &web, "cannot list");

    unwrap(&host, &ptp);
    host.check_only(&web.attachment).unwrap();
}

#[test]
fn a_container_is_left_working_while_our_own_plugins_cannot_list_a_table() {
    let host = need!(Host::options().backend(Backend::IptablesLegacy).start());
    let web = host.launch(publishing(&ipv4().inside_checkpoint(), "web"));
    for program in ["iptables-save", "iptables-legacy-save"] {
        let complaint = "echo cannot list the table >&2; exit 1";
        wrap(&host, &format!("{BIN_DIR}/{program}"), complaint);
    }
    assert_reported_and_left_working(&host, &web, "cannot list");
}

#[test]
fn rules_come_back_although_a_delegate_is_missing() {
    let host = need!(Host::new());
    host.install_script("delegate", PASS_THROUGH);
    let network = ipv4().then(json!({"type": "delegate"})).inside_checkpoint();
    let web = host.launch(publishing(&network, "web"));
    host.sh(&format!("exec rm {CNI_PATH}/delegate"));
    host.flush_firewall();
    assert_reported_and_left_working(&host, &web, "delegate");
}

#[test]
fn a_delegate_that_reports_drift_is_run_again_on_the_same_interface() {
    let (host, web) = need!(wrapped_chain());
    let index = index_of_host_end(&web);
    web.container.set_sysctl("core/somaxconn", "78");

    host.sh("exec holdfast repair");

    assert_eq!(web.container.sysctl("core/somaxconn"), "77");
    assert_eq!(index_of_host_end(&web), index);
    host.assert_works(&web);
}

#[test]
fn the_plugin_that_made_the_interface_is_run_again_once_that_or_its_address_has_gone() {
    let (host, web) = need!(wrapped_chain());
    for (damage, repair) in [
        ("ip link delete eth0", "repair"),
        ("ip -4 address flush dev eth0", "repair web"),
    ] {
        web.container.sh(damage);
        host.sh(&format!("exec holdfast {repair}"));
        host.assert_works(&web);
    }
}

#[test]
fn the_plugin_that_made_the_interface_is_not_run_again_for_a_lesser_loss() {
    let (host, web) = need!(wrapped_chain());
    let index = index_of_host_end(&web);
    web.container.sh("exec ip route delete default");

    let output = host.try_sh("exec holdfast repair web");

    assert_eq!(index_of_host_end(&web), index, "repair took eth0 away");
    let is_mended = !web.container.ip("route show default").is_empty();
    assert_eq!(output.status.success(), is_mended, "{output:?}");
}

fn the_command_restores_the_rules_although_a_later_plugin_moved_the_routes(host: Host) {
    need!(host.install_reference(&["sbr"]));
    let web = host.launch(publishing(&ipv4().then(json!({"type": "sbr"})), "web"));
    let assert_has_its_rules = || {
        host.outside().assert_reaches((HOST_V4, 8080), "web");
        let (from, outside) = (web.result().ipv4(), host.outside_server(HOST_V4));
        let answer = web.container.ask_from(from, Protocol::Tcp, outside);
        assert_eq!(answer.unwrap().peer, HOST_V4);
    };
    assert_has_its_rules();
    host.flush_firewall();

    host.sh("exec holdfast repair");

    assert_has_its_rules();
}

fn repair_restores_the_rules_although_the_lease_cannot_be_written(host: Host) {
    let web = host.launch(publishing(&ipv4(), "web"));
    host.sh("mount -t tmpfs -o ro tmpfs /var/lib/cni/networks/net");
    host.flush_firewall();

    let printed = refusal(&host, "repair");

    host.assert_works(&web);
    assert!(
        printed.contains("/var/lib/cni/networks/net") || printed.contains("lease"),
        "{printed}"
    );
}
