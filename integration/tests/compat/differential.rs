//! The same configuration through the reference plugins and through ours.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::snapshot::{Difference, Scene};
use crate::support::*;

/// Whether `docs/migration.md` lists this difference. Theirs is on the left.
fn is_intended(Difference { fact, left, right }: &Difference, is_ptp: bool) -> bool {
    let is_a_ports = !is_ptp && fact.starts_with("host ") && fact.contains("veth-of-");
    match right.as_deref() {
        Some(_) if left.is_none() && fact.contains("result.interfaces") => fact.ends_with(".mtu"),
        // Their bridge's MAC drifts unless it is a gateway.
        Some("the link's") => fact.ends_with("interfaces[0].mac"),
        // On the host's links, and on both ends of ptp's.
        Some("0") => fact.ends_with("/accept_dad") && (fact.starts_with("host sysctl") || is_ptp),
        Some("1") if is_a_ports => fact.ends_with("/disable_ipv6"),
        Some("1") => fact.ends_with("eth0/ndisc_notify"),
        // A bridge's port has no IPv6 of its own.
        None if is_a_ports => {
            fact.ends_with(" address link-local") || fact.contains(" route unicast fe80::/64 ")
        }
        // Their sbr also copies IPv6 routes to the table of an IPv4 address, where none is looked up.
        None => {
            fact.contains(" route ")
                && fact.contains("::/")
                && fact.replace('"', "").contains("table 100")
        }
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

fn scene(host: Host, attachments: &[Attachment; 2]) -> Scene {
    host.write("/run/resolv.conf", RESOLV_CONF);
    let containers = attachments.clone().map(|one| {
        host.equip(&one.network);
        host.with_room_for(&one.network.clone(), || host.start(one))
    });
    Scene { host, containers }
}

#[track_caller]
fn assert_alike(first: Attachment) {
    let peer = Attachment::new(&first.network, "peer");
    assert_both_alike([first, peer]);
}

#[track_caller]
fn assert_both_alike(attachments: [Attachment; 2]) {
    let theirs = scene(need!(reference::host(Flavour::Nft)), &attachments);
    let ours = scene(need!(Host::new()), &attachments);
    let mut differences = theirs.differences(&ours);
    let is_ptp = (attachments[0].network.plugins().iter()).any(|one| one["type"] == "ptp");
    differences.retain(|difference| !is_intended(difference, is_ptp));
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

fn ptp() -> Network {
    Network::routed(
        "net",
        &[SUBNET_V4, SUBNET_V6].map(|subnet| json!([{"subnet": subnet}])),
    )
}

fn macvlan() -> Network {
    Network::stacked("net", "macvlan", 9)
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

#[test]
fn static_addresses() {
    let ipam = json!({
        "type": "static",
        "routes": [{"dst": "198.51.100.0/24", "gw": "10.1.0.9"}],
        "dns": {"nameservers": ["10.1.0.53"]},
    });
    let network = bridge(json!({"ipam": ipam, "capabilities.ips": true}));
    assert_both_alike([
        web(network.clone()).arg("IgnoreUnknown=1;IP=10.1.0.7/24;GATEWAY=10.1.0.1"),
        Attachment::new(&network, "peer").capability("ips", json!(["10.1.0.8/24"])),
    ]);
}

#[test]
fn ipvlan_in_each_mode() {
    if need!(Host::new()).has_links("ipvlan") {
        for mode in ["l2", "l3", "l3s"] {
            assert_alike(web(
                Network::stacked("net", "ipvlan", 9).set("ipvlan", "mode", mode)
            ));
        }
    }
}

#[test]
fn vlan_dummy_and_vrf() {
    let host = need!(Host::new());
    if ["vlan", "dummy", "vrf"].map(|kind| host.has_links(kind)) == [true; 3] {
        let vlan = Network::standalone("vlan", 9)
            .with("vlan", json!({"mtu": 1400, "dns": {"search": ["c.test"]}}));
        assert_both_alike([
            web(vlan.clone()),
            Attachment::new(&vlan.set("vlan", "vlanId", 6), "peer"),
        ]);
        assert_alike(web(Network::standalone("dummy", 9)));
        // The packaged `vrf` loses the routes that have a gateway.
        assert_alike(web(bridge(
            json!({"isDefaultGateway": false, "isGateway": true}),
        )
        .in_vrf()
        .set("vrf", "table", 7)));
    }
}

#[test]
fn host_device() {
    let network =
        Network::standalone("host-device", 9).set("host-device", "dns.search", json!(["c.test"]));
    let bare = network.clone().with(
        "host-device",
        json!({"device": "", "hwaddr": SECOND_DEVICE_MAC, "ipam": {}}),
    );
    assert_both_alike([web(network), Attachment::new(&bare, "peer")]);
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
    ptp_in_both_families: web(ptp());
    ptp_with_an_mtu_and_dns: web(ptp().with("ptp", json!({"ipMasq": false, "mtu": 1400, "dns": {"search": ["c.test"]}})));
    ptp_at_version_0_2_0: web(ptp().without("loopback").without("portmap").at_version("0.2.0"));
    macvlan_on_the_uplink: web(macvlan());
    macvlan_with_a_mode_an_mtu_and_a_mac: web(macvlan().with("macvlan", json!({"mode": "private", "mtu": 1400, "capabilities.mac": true})))
        .capability("mac", json!("02:00:00:00:aa:01"));
    macvlan_on_the_default_routes_link_with_no_ipam: web(macvlan().with("macvlan", json!({"master": "", "ipam": {}})));
    tap: web(Network::standalone("tap", 9));
    tap_with_every_key_and_no_ipam: web(Network::standalone("tap", 9).with("tap", json!({
        "ipam": {}, "mtu": 1400, "multiQueue": true, "owner": 107, "mac": "02:00:00:00:aa:01",
    })));
    tuning: web(dual_network().tuned().with("tuning", json!({"promisc": true, "capabilities.mac": true})))
        .capability("mac", json!("02:00:00:00:aa:01"));
    bandwidth: web(ptp().shaped());
    sbr: web(dual_network().routed_by_source());
    sbr_behind_ptp: web(ptp().routed_by_source());
    loopback_last: web(ipv4_network().without("loopback").then(json!({"type": "loopback"})));
}
