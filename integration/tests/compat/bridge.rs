//! The keys of `bridge`, apart from VLANs.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

const SPOOFED: &str = "02:00:00:00:66:66";

fn network(settings: Value) -> Network {
    ipv4_network().with("bridge", settings)
}

fn port_setting(host: &Host, running: &Running, name: &str) -> Value {
    host.link(running.veth()).unwrap()["linkinfo"]["info_slave_data"][name].clone()
}

#[test]
fn mtu_is_set_on_both_ends_and_on_a_new_bridge() {
    let host = need!(Host::new());
    let web = host.start_web(&network(json!({"mtu": 1400})));
    let veth = web.veth();
    host.assert_mends(&web, "mtu", || {
        host.sh(&format!("ip link set {veth} mtu 1300"));
    });
    for link in [web.link("eth0"), host.link(veth), host.link("net")] {
        assert_eq!(link.unwrap()["mtu"], 1400);
    }
}

#[test]
fn an_operators_bridge_keeps_its_settings_and_ports() {
    let host = need!(Host::new());
    host.sh("ip link add net address 02:00:00:00:bb:01 type bridge
             ip link set net mtu 1280 up
             ip link add name uplink.0 master net type veth peer name uplink.1");
    let web = host.start_web(&network(json!({"mtu": 1400})));
    host.outside().assert_reaches((HOST_V4, 8080), "web");
    host.assert_removes(&[&web]);

    let bridge = host.link("net").unwrap();
    assert_eq!(bridge["address"], "02:00:00:00:bb:01");
    assert_eq!(bridge["mtu"], 1280);
    assert_eq!(host.sysctl("ipv6/conf/net/accept_dad"), "1");
    assert_eq!(host.link("uplink.0").unwrap()["master"], "net");
}

#[test]
fn hairpin_mode_lets_a_container_reach_its_own_port() {
    let host = need!(Host::new());
    let web = host.start_web(&network(json!({"hairpinMode": true})));
    host.assert_mends(&web, "hairpin", || {
        host.sh(&format!("bridge link set dev {} hairpin off", web.veth()));
    });
    assert_eq!(port_setting(&host, &web, "hairpin"), true);
    web.assert_reaches((HOST_V4, 8080), "web");
}

#[test]
fn promisc_mode_is_set_on_the_bridge() {
    let host = need!(Host::new());
    let web = host.start_web(&network(json!({"promiscMode": true})));
    host.assert_mends(&web, "promisc", || {
        host.sh("ip link set net promisc off");
    });
    assert!(has_flag(&host, "net", "PROMISC"));
}

#[test]
fn isolated_ports_reach_the_host_and_open_ports_but_not_each_other() {
    let host = need!(Host::new());
    let isolated = network(json!({"portIsolation": true}));
    let [a, b] = ["a", "b"].map(|id| host.start_on(&isolated, id));
    let open = host.start_on(&ipv4_network(), "open");
    a.assert_unreachable((b.ipv4(), 80));

    host.assert_mends(&a, "isolat", || {
        host.sh(&format!("bridge link set dev {} isolated off", a.veth()));
        a.assert_reaches((b.ipv4(), 80), "b");
    });
    a.assert_unreachable((b.ipv4(), 80));
    a.assert_reaches((open.ipv4(), 80), "open");
    host.assert_reaches((a.ipv4(), 80), "a");
}

on_each_backend!(the_spoof_check_passes_only_the_containers_own_mac);
fn the_spoof_check_passes_only_the_containers_own_mac(host: Host) {
    host.serve(80);
    let web = host.start_web(&network(json!({"macspoofchk": true})));
    let unchecked = host.start_on(&ipv4_network(), "unchecked");
    let gateway = (ip("10.1.0.1"), 80);
    let assert_enforced = || {
        web.sh(&format!("ip link set eth0 address {SPOOFED}"));
        web.assert_unreachable(gateway);
        let own = web.attachment.added().mac();
        web.sh(&format!("ip link set eth0 address {own}"));
        web.assert_reaches(gateway, "host");
    };
    assert_enforced();
    host.assert_mends(&web, "mac", || {
        host.sh("nft flush ruleset bridge");
    });
    assert_enforced();

    unchecked.sh(&format!("ip link set eth0 address {SPOOFED}"));
    unchecked.assert_reaches(gateway, "host");
    host.assert_removes(&[&web, &unchecked]);
}

#[test]
fn the_mac_comes_from_the_capability_then_args_then_cni_args() {
    let host = need!(Host::new());
    let plain = network(json!({"capabilities.mac": true}));
    let with_args = plain
        .clone()
        .set("bridge", "args.cni.mac", "02:00:00:00:aa:02");
    let from_env = |network, id| Attachment::new(network, id).arg("MAC=02:00:00:00:AA:01");
    let attachments = [
        from_env(&plain, "a"),
        from_env(&with_args, "b"),
        from_env(&with_args, "c").capability("mac", json!("02-00-00-00-aa-03")),
    ];
    for (attachment, last) in attachments.into_iter().zip(1..) {
        let running = host.start(attachment.arg("IgnoreUnknown=1"));
        host.assert_restores(
            &running,
            SPOOFED,
            &format!("ip link set eth0 address {SPOOFED}"),
        );
        let mac = format!("02:00:00:00:aa:0{last}");
        assert_eq!(running.attachment.added().mac(), mac);
        assert_eq!(running.link("eth0").unwrap()["address"], mac);
    }
}

#[test]
fn a_bridge_without_ipam_carries_frames_and_passes_check() {
    let host = need!(Host::new());
    let a = host.start_on(&layer2_network(), "a");
    let b = host.start_on(&layer2_network().set("bridge", "ipam", json!({})), "b");
    a.sh("ip address add 10.9.0.1/24 dev eth0");
    b.sh("ip address add 10.9.0.2/24 dev eth0");
    host.assert_mends(&b, b.veth(), || {
        host.sh(&format!("ip link set {} nomaster", b.veth()));
    });
    a.assert_reaches((ip("10.9.0.2"), 80), "b");
    assert_eq!(host.addresses("net"), [] as [std::net::IpAddr; 0]);
    assert_eq!(host.sysctl("ipv4/ip_forward"), "0");
    host.assert_removes(&[&a, &b]);
}

#[test]
fn a_disabled_interface_stays_down_until_its_owner_brings_it_up() {
    let host = need!(Host::new());
    let network = layer2_network().set("bridge", "disableContainerInterface", true);
    let vm = host.start_on(&network, "vm");
    host.assert_mends(&vm, vm.veth(), || {
        host.sh(&format!("ip link delete {}", vm.veth()));
    });
    assert!(!has_flag(&vm, "eth0", "UP"));
    let accept_ra = format!("ipv6/conf/{}/accept_ra", vm.veth());
    assert_eq!(host.sysctl(&accept_ra), "0");

    vm.sh("ip link set eth0 up");
    host.repair(&vm.attachment).unwrap();
    assert!(has_flag(&vm, "eth0", "UP"));
    host.assert_removes(&[&vm]);
}

#[test]
fn with_dad_an_address_is_usable_on_return_and_a_duplicate_is_refused() {
    let host = need!(Host::new());
    let network = dual_network().set("bridge", "enabledad", true);
    let web = host.start_web(&network);
    assert_eq!(web.sh("ip -6 address show tentative scope global"), "");
    for name in ["accept_dad", "enhanced_dad"] {
        assert_eq!(web.sysctl(&format!("ipv6/conf/eth0/{name}")), "1");
    }

    web.sh("ip address add fd00:1::77/64 dev eth0 nodad");
    let twin = Attachment::new(&network, "twin").arg("IgnoreUnknown=1;IP=fd00:1::77");
    host.assert_refuses(twin, &["fd00:1::77"]);
}

#[test]
fn force_address_replaces_a_gateway_that_is_otherwise_refused() {
    let host = need!(Host::new());
    host.sh("ip link add net type bridge
             ip address add 10.9.0.1/24 dev net
             ip address add fd00:1::9/64 dev net nodad
             ip address add fd00:9::1/64 dev net nodad");
    let polite = Attachment::new(&dual_network(), "polite");
    host.assert_refuses(polite, &["10.9.0.1", "10.1.0.1", "forceAddress"]);

    let web = host.start_web(&dual_network().set("bridge", "forceAddress", true));
    let mut addresses = host.addresses("net");
    addresses.sort();
    assert_eq!(addresses, ["10.1.0.1", "fd00:1::1", "fd00:9::1"].map(ip));
    host.assert_reaches((web.ipv6(), 80), "web");
}

#[test]
fn a_default_gateway_agrees_with_ipams_own_default_route() {
    let host = need!(Host::new());
    let routes = json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]);
    let web = host.start_web(&dual_network().set("bridge", "ipam.routes", routes));
    host.check(&web.attachment).unwrap();
    for (family, gateway) in [("-4", "10.1.0.1"), ("-6", "fd00:1::1")] {
        let routes = web.ip(&format!("{family} route show default"));
        assert_eq!(routes.len(), 1);
        assert_eq!(routes[0]["gateway"], gateway);
    }
}

#[test]
fn two_networks_in_one_container_each_keep_their_default_route() {
    let host = need!(Host::new());
    let web = host.start_web(&dual_network());
    let second = Network::bridged("second", &["10.2.0.0/24", "fd00:2::/64"]);
    let second = host.attach(Attachment::new(&second, "web").ifname("eth1"));
    assert_eq!(web.ip("route show default").len(), 2);
    host.check(&web.attachment).unwrap();
    host.check(&second).unwrap();

    host.del(&second).unwrap();
    host.check(&web.attachment).unwrap();
    host.outside().assert_reaches((HOST_V6, 8080), "web");
}

#[test]
fn every_attribute_of_a_route_is_applied() {
    let host = need!(Host::new());
    let routes = json!([
        {"dst": "198.51.100.0/24", "mtu": 1300, "advmss": 1200, "priority": 7, "table": 42},
        {"dst": "203.0.113.0/24", "scope": 253},
    ]);
    let web = host.start_web(&network(json!({"ipam.routes": routes})).at_version("1.1.0"));
    let reported = web.attachment.added().0["routes"].as_array().unwrap();
    assert_eq!(reported[..2], routes.as_array().unwrap()[..]);
    host.assert_restores(&web, "198.51.100.0/24", "ip route flush table 42");

    let route = &web.ip("route show table 42")[0];
    assert_eq!(route["metric"], 7);
    assert_eq!(route["metrics"], json!([{"mtu": 1300, "advmss": 1200}]));
    assert_eq!(web.ip("route show 203.0.113.0/24")[0]["scope"], "link");
}

#[test]
fn ip_masq_backend_chooses_where_the_masquerade_goes() {
    for (backend, in_iptables) in [("iptables", true), ("nftables", false)] {
        let host = need!(Host::new());
        host.outside().serve(80);
        let web = host.start_on(&network(json!({"ipMasqBackend": backend})), "web");
        host.assert_mends(&web, "masquerad", || host.flush_firewall());
        assert_eq!(web.assert_reaches((OUTSIDE_V4, 80), "outside"), HOST_V4);
        let nat = host.sh("iptables -t nat -S");
        assert_eq!(nat.contains("MASQUERADE"), in_iptables, "{nat}");

        // The journal knows the back end, though the configuration no longer does.
        host.del(&Attachment::new(&ipv4_network(), "web")).unwrap();
        host.assert_clean();
    }
}
