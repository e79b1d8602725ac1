//! `doctor` on the network configurations that a runtime would read.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

fn save(host: &Host, text: impl ToString) {
    host.write(format!("{CONFIG_DIR}/net.conflist"), text.to_string());
}

#[test]
fn sound_configurations_raise_nothing() {
    let host = need!(Host::new());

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

#[test]
fn plugins_in_the_folder_beside_a_list_are_part_of_it() {
    let host = need!(Host::new());
    let mut list = json!({"cniVersion": "1.1.0", "name": "net"});
    save(&host, &list);
    let plugin =
        |name, text: &Value| host.write(format!("{CONFIG_DIR}/net/{name}"), text.to_string());
    plugin("10-bridge.conf", &ipv4().plugins()[0]);
    plugin("notes.json", &json!({"type": "absent"}));
    assert_healthy(&host);

    plugin("20-tuning.conf", &json!({"type": "tuning", "mtu": "large"}));
    assert_mentions(
        &Diagnosis::of(&host).only("error config").to_string(),
        &["large"],
    );
    list["loadOnlyInlinedPlugins"] = true.into();
    list["plugins"] = json!([{"type": "loopback"}]);
    save(&host, &list);
    assert_healthy(&host);
}

#[test]
fn a_list_that_would_work_badly_is_a_warning() {
    let host = need!(Host::new());
    let on_the_lan = || Network::bridged("net", &["192.0.2.128/25"]);
    for (network, kind, words) in [
        (
            ipv4().set("portmap", "capabilities", json!({})),
            "capability",
            "portMappings",
        ),
        (on_the_lan(), "overlap", "192.0.2.0/24 on eth0"),
        (
            Network::routed("net", &[json!([{"subnet": "192.0.0.0/16"}])]),
            "overlap",
            "eth0",
        ),
    ] {
        save(&host, network.0);
        let finding = Diagnosis::of(&host)
            .only(&format!("warning {kind}"))
            .to_string();
        assert_mentions(&finding, &[words]);
    }

    let bridged_only = on_the_lan().set("bridge", "isGateway", false);
    save(
        &host,
        bridged_only.set("bridge", "isDefaultGateway", false).0,
    );
    assert_healthy(&host);
    let _web = launch(&host, "web", 8080);
    save(&host, ipv4().0);
    assert_healthy(&host);
}

#[test]
fn plugins_that_podman_finds_before_ours_are_named() {
    let host = need!(Host::new());
    let reference = need!(tools::reference_plugins());
    host.sh(&format!(
        "mount -t tmpfs tmpfs /usr/local; mkdir /usr/local/libexec
         ln -s {} /usr/local/libexec/cni",
        reference.display()
    ));
    save(&host, ipv4().set("bridge", "bridge", "cni-podman0").0);
    let settings = format!("{SCRATCH}/podman/containers.conf");
    host.set_env("CONTAINERS_CONF", &settings);
    let report = || holdfast(&host, &format!("doctor --config {CONFIG_DIR}"));

    assert_mentions(
        &report(),
        &["/usr/local/libexec/cni/bridge", "cni_plugin_dirs"],
    );

    host.write(
        &settings,
        format!("[network]\ncni_plugin_dirs = ['{CNI_PATH}']"),
    );
    assert_mentions(&report(), &["no problems"]);
}

#[test]
fn podmans_drop_ins_that_cannot_be_listed_are_not_taken_for_none() {
    let host = need!(Host::new());
    host.detach_etc();
    host.sh("mkdir -p /etc/containers
         mount -t tmpfs tmpfs /etc/containers
         ln -s containers.conf.d /etc/containers/containers.conf.d");
    save(&host, ipv4().set("bridge", "bridge", "cni-podman0").0);

    let report = refusal(&host, &format!("doctor --config {CONFIG_DIR}"));

    assert_mentions(&report, &["cannot list", "containers.conf.d"]);
}

#[test]
fn a_whole_number_may_be_written_as_libcni_takes_it() {
    let host = need!(Host::new());
    for (rate, is_sound) in [("100000000.0", true), ("1e8", true), ("100000000.5", false)] {
        save(
            &host,
            ipv4()
                .shaped()
                .0
                .to_string()
                .replace("80000000,", &format!("{rate},")),
        );
        assert_eq!(Diagnosis::of(&host).kinds().is_empty(), is_sound, "{rate}");
    }
}
