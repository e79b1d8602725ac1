//! Runtimes take a node out of service when STATUS fails, so it fails only for a hopeless list.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

fn network() -> Network {
    ipv4().at_version("1.1.0")
}

/// The list as it is, with `checkpoint` last, and inside `checkpoint`.
fn shapes_of(network: Network) -> [Network; 3] {
    [
        network.clone(),
        network.clone().with_checkpoint(),
        network.inside_checkpoint(),
    ]
}

#[track_caller]
fn assert_passes(host: &Host, network: Network) {
    for shape in shapes_of(network) {
        host.status(&shape).unwrap();
    }
}

#[test]
fn status_passes_when_the_range_is_full() {
    let host = need!(Host::new());
    let network = Network::bridged("net", &["10.1.0.0/30"]);
    let _web = host.launch(Attachment::new(&network, "web"));
    let _container = host.container("late");
    host.add(&mut Attachment::new(&network, "late"))
        .unwrap_err();

    assert_passes(&host, network);
}

#[test]
fn status_passes_when_the_disk_is_read_only() {
    let host = need!(Host::new());
    host.sh("mount -o remount,bind,ro /var/lib");
    assert_passes(&host, network());
}

#[test]
fn status_passes_when_the_disk_is_full() {
    let host = need!(Host::new());
    host.sh("mount -t tmpfs -o size=4k,nr_inodes=2 full /var/lib; head -c 4096 /dev/zero > /var/lib/filler");
    assert_passes(&host, network());
}

#[test]
fn status_passes_with_a_bad_setting() {
    for (variable, value) in BAD_SETTINGS {
        let host = need!(Host::options().env(variable, value).start());
        assert_passes(&host, network());
    }
}

#[test]
fn status_passes_while_firewalld_is_stopped() {
    let host = need!(Host::new());
    assert_passes(&host, network().set("firewall", "backend", "firewalld"));
}

#[test]
fn status_fails_for_a_list_that_could_never_work() {
    let host = need!(Host::new());
    let mistakes = [
        (
            "bridge",
            "ipam.ranges",
            json!([[{"subnet": "10.1.0.0/33"}]]),
            "10.1.0.0/33",
        ),
        ("bridge", "mtu", json!("large"), "mtu"),
        ("firewall", "ingressPolicy", json!("ajar"), "ajar"),
        ("portmap", "markMasqBit", json!(99), "markMasqBit"),
    ];
    for (plugin, key, value, mention) in mistakes {
        for shape in shapes_of(network().set(plugin, key, value.clone())) {
            host.status(&shape)
                .expect_err(key)
                .assert_mentions(&[mention]);
        }
    }
}

#[test]
fn status_fails_for_a_missing_plugin() {
    let host = need!(Host::new());
    let as_ipam = network().set("bridge", "ipam.type", "absent");
    let as_delegate = network()
        .then(json!({"type": "absent"}))
        .inside_checkpoint();
    for network in [as_ipam, as_delegate] {
        host.status(&network)
            .unwrap_err()
            .assert_mentions(&["absent"]);
    }
}
