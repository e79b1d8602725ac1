//! `doctor` on the network configurations that a runtime would read.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

fn save(host: &Host, text: impl ToString) {
    host.write(format!("{CONFIG_DIR}/net.conflist"), text.to_string());
}

#[test]
fn sound_configurations_raise_nothing() {
    let host = need!(Host::new());
    need!(host.install_reference(&["host-device"]));
    host.sh("exec ip link add eth1 type bridge");
    for name in [
        "around-a-chain",
        "containerd",
        "dual-stack",
        "macvlan",
        "nomad",
        "shaped",
    ] {
        host.write(
            format!("{CONFIG_DIR}/{name}.conflist"),
            Network::example(name).0.to_string(),
        );
    }
    host.write(
        format!("{CONFIG_DIR}/lo.conf"),
        r#"{"cniVersion": "0.3.1", "name": "lo", "type": "loopback"}"#,
    );
    host.write(format!("{CONFIG_DIR}/kubeconfig"), "not: json");
    save(&host, format!("\u{feff}{}\r\n", Network::nomad().0));
    assert_healthy(&host);
}

#[test]
fn a_configuration_that_would_fail_an_add_is_an_error_that_names_the_mistake() {
    let host = need!(Host::new());
    let text = |network: Network| network.0.to_string();
    let bad_subnet = || Network::bridged("net", &["10.1.0.0/33"]).at_version("0.4.0");
    for (config, mention) in [
        (r#"{"name": "net",}"#.into(), "not valid JSON"),
        (text(Network::new("net", "1.0.0", [])), "plugins"),
        (text(ipv4().at_version("9.9.9")), "9.9.9"),
        (text(bad_subnet()), "10.1.0.0/33"),
        (
            text(Network::stacked("net", "macvlan", 1).set("macvlan", "master", "eth9")),
            "eth9",
        ),
        (
            text(ipv4().shaped().set("bandwidth", "egressBurst", 0)),
            "egressBurst",
        ),
        (text(bad_subnet().inside_checkpoint()), "10.1.0.0/33"),
        (text(ipv4().set("bridge", "mtu", "large")), "mtu"),
        (text(ipv4().set("portmap", "backend", "pf")), "backend"),
        (text(ipv4().then(json!({"type": "absent"}))), "absent"),
        (
            text(ipv4().then(json!({"type": "absent"})).inside_checkpoint()),
            "absent",
        ),
        (text(ipv4().set("bridge", "ipam.type", "absent")), "absent"),
    ] {
        save(&host, &config);
        let finding = Diagnosis::of(&host).only("error config").clone();
        assert_mentions(&finding["summary"].to_string(), &["net.conflist"]);
        assert_mentions(&finding["details"].to_string(), &[mention]);
    }
}

#[test]
fn a_capability_that_checkpoint_does_not_pass_on_is_a_warning() {
    let host = need!(Host::new());
    save(
        &host,
        ipv4()
            .inside_checkpoint()
            .set("checkpoint", "capabilities", json!({}))
            .0,
    );
    assert_mentions(
        &Diagnosis::of(&host).only("warning capability").to_string(),
        &["portMappings"],
    );
}

#[test]
fn a_reference_plugin_in_the_place_of_ours_is_a_warning() {
    let host = need!(Host::new());
    need!(host.install_reference(&["portmap"]));
    save(&host, ipv4().0);
    let finding = Diagnosis::of(&host).only("warning foreign-plugin").clone();
    assert_eq!(finding["details"], json!([format!("{CNI_PATH}/portmap")]));
}

#[test]
fn a_path_that_is_not_there_does_not_pass_for_sound() {
    let host = need!(Host::new());
    assert_mentions(
        &refusal(&host, "doctor --config /run/misspelt"),
        &["cannot check", "/run/misspelt"],
    );
}
