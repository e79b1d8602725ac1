//! The same configuration through the reference plugins and through ours.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::snapshot::{Difference, Scene};
use crate::support::*;

/// Whether `docs/migration.md` lists this difference. Theirs is on the left.
fn is_intended(Difference { fact, right, .. }: &Difference) -> bool {
    match right.as_deref() {
        // Their bridge's MAC drifts unless it is a gateway.
        Some("the link's") => fact.ends_with("interfaces[0].mac"),
        Some("0") => fact.starts_with("host sysctl") && fact.ends_with("/accept_dad"),
        Some("1") => fact.ends_with("eth0/ndisc_notify"),
        _ => false,
    }
}

/// Whether the reference itself has changed this since the packaged release.
fn is_outdated(Difference { fact, left, .. }: &Difference) -> bool {
    match left.as_deref() {
        Some("{}") => fact.ends_with("result.dns"),
        Some("0") => fact.ends_with("eth0/keep_addr_on_down"),
        _ => false,
    }
}

fn scene(host: Host, first: &Attachment) -> Scene {
    host.write("/run/resolv.conf", RESOLV_CONF);
    let containers = [
        host.start(first.clone()),
        host.start_on(&first.network, "peer"),
    ];
    Scene { host, containers }
}

#[track_caller]
fn assert_alike(first: Attachment) {
    let theirs = scene(need!(reference::host(Flavour::Nft)), &first);
    let ours = scene(need!(Host::new()), &first);
    let mut differences = theirs.differences(&ours);
    differences.retain(|difference| !is_intended(difference));
    if !reference::is_recent(&theirs.host) {
        differences.retain(|difference| !is_outdated(difference));
    }
    assert!(differences.is_empty(), "theirs, ours: {differences:#?}");

    for running in &ours.containers {
        if running.attachment.network.version() >= "0.4.0" {
            ours.host.check(&running.attachment).unwrap();
        }
        ours.host.del(&running.attachment).unwrap();
    }
    ours.host.assert_clean();
}

const RESOLV_CONF: &str = "# A comment
nameserver 192.0.2.53
; Another
nameserver 2001:db8::53
domain example.test
search a.test b.test
options ndots:2 rotate
";

fn web(network: Network) -> Attachment {
    Attachment::new(&network, "web").port(8080, 80)
}

fn bridge(settings: Value) -> Network {
    ipv4_network().with("bridge", settings)
}

fn portmap(settings: Value) -> Network {
    dual_network().with("portmap", settings)
}

/// The reference's firewall needs 0.4.0, and its loopback misreports before 1.0.0.
fn at_version(version: &str) -> Attachment {
    let network = dual_network().without("firewall").without("loopback");
    let routes = json!({"ipam.routes": [{"dst": "198.51.100.0/24"}], "dns": {"domain": "a.test"}});
    let network = network.with("bridge", routes).at_version(version);
    match version < "0.3.0" {
        true => web(network.without("portmap")),
        false => web(network),
    }
}

#[test]
fn the_newest_keys_that_the_reference_at_hand_knows() {
    let network = portmap(json!({"masqAll": true}));
    if !reference::is_recent(&need!(reference::host(Flavour::Nft))) {
        return assert_alike(web(network));
    }
    let newest = network.at_version("1.1.0");
    let route = json!({"dst": "198.51.100.0/24", "priority": 7, "table": 42});
    let settings =
        json!({"portIsolation": true, "ipMasqBackend": "nftables", "ipam.routes": [route]});
    assert_alike(web(newest.clone().with("bridge", settings)));
    assert_alike(web(newest.set("firewall", "ingressPolicy", "isolated")));
}

macro_rules! cases {
    ($($name:ident: $attachment:expr;)+) => {$(
        #[test]
        fn $name() {
            assert_alike($attachment);
        }
    )+};
}

cases! {
    nomads_own_list: Attachment::nomad("web").port(8080, 80);
    dual_stack: web(dual_network());
    ipv6_alone: web(bridge(json!({"ipam.ranges": [[{"subnet": SUBNET_V6}]]})));
    version_0_1_0: at_version("0.1.0");
    version_0_2_0: at_version("0.2.0");
    version_0_3_1: at_version("0.3.1");
    version_0_4_0: at_version("0.4.0");
    every_default: web(Network::new("net", "1.0.0", [
        json!({"type": "bridge", "ipam": {"type": "host-local", "subnet": SUBNET_V4}}),
    ]));
    no_ipam: web(layer2_network());
    no_masquerade: web(bridge(json!({"ipMasq": false})));
    gateway_without_a_default_route: web(bridge(json!({"isDefaultGateway": false, "isGateway": true})));
    hairpin_and_mtu: web(dual_network().with("bridge", json!({"hairpinMode": true, "mtu": 1400})));
    promiscuous: web(bridge(json!({"promiscMode": true})));
    duplicate_address_detection: web(dual_network().with("bridge", json!({"enabledad": true})));
    spoof_check_and_a_requested_mac: web(bridge(json!({"macspoofchk": true, "capabilities.mac": true})))
        .capability("mac", json!("02:00:00:00:aa:01"));
    bounds_and_gateway: web(bridge(json!({"ipam.ranges": [[
        {"subnet": SUBNET_V4, "rangeStart": "10.1.0.100", "rangeEnd": "10.1.0.110", "gateway": "10.1.0.254"},
    ]]})));
    routes_and_resolv_conf: web(bridge(json!({
        "ipam.resolvConf": "/run/resolv.conf",
        "ipam.dataDir": "/run/cni/elsewhere",
        "ipam.routes": [
            {"dst": "198.51.100.0/24"},
            {"dst": "203.0.113.0/24", "gw": "10.1.0.9"},
            {"dst": "0.0.0.0/0", "gw": "10.1.0.1"},
        ],
    })));
    dns_over_resolv_conf: web(bridge(json!({
        "ipam.resolvConf": "/run/resolv.conf",
        "dns": {"nameservers": ["10.1.0.1"], "search": ["c.test"]},
    })));
    requested_addresses: web(dual_network().with("bridge", json!({"capabilities.ips": true})))
        .capability("ips", json!(["fd00:1::77/64"]))
        .arg("IgnoreUnknown=1;IP=10.1.0.77");
    no_snat: web(portmap(json!({"snat": false})));
    host_ip: Attachment::new(&dual_network(), "web").port_on(HOST_V4, 8080, 80);
    host_ip_of_zeros: Attachment::new(&dual_network(), "web").port_on("0.0.0.0", 8080, 80);
    host_ip_of_localhost: Attachment::new(&ipv4_network(), "web").port_on(LOCALHOST, 8080, 80);
    conditions: web(portmap(json!({
        "conditionsV4": ["!", "-s", "192.0.2.2"],
        "conditionsV6": ["-s", "2001:db8::2"],
    })));
    same_bridge_policy: web(ipv4_network().with("firewall", json!({"ingressPolicy": "same-bridge"})));
    loopback_last: web(ipv4_network().without("loopback").then(json!({"type": "loopback"})));
}
