//! `vlan`, `vlanTrunk` and `preserveDefaultVlan`.
//!
//! On a kernel that cannot filter VLANs these tests assert a clear refusal and say so.
//! `make test-vm` runs them on one that can.

use std::io::Write;
use std::net::IpAddr;
use std::thread;

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

/// Runs `test` if this kernel can, and otherwise asserts that `network` is refused.
fn with_vlans(network: Network, test: impl FnOnce(Host, Network)) {
    let host = need!(Host::new());
    let probe = "ip link add probe type bridge vlan_filtering 1; ip link delete probe";
    if host.try_sh(probe).status.success() {
        return test(host, network);
    }
    host.assert_refuses(
        Attachment::new(&network, "web"),
        &["CONFIG_BRIDGE_VLAN_FILTERING"],
    );
    assert_eq!(host.link("net"), None);
    let notice = format!(
        "NOTICE {}: this kernel cannot filter VLANs, so only the refusal was tested: \
         run `make test-vm`\n",
        thread::current().name().unwrap()
    );
    // libtest captures `eprintln!`, but not the stream itself.
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}

fn layer2(settings: Value) -> Network {
    layer2_network().with("bridge", settings)
}

/// Starts a container and gives it the address 10.9.0.`number`.
fn station(host: &Host, network: &Network, number: u8) -> (Running, (IpAddr, u16)) {
    let running = host.start_on(network, &format!("station{number}"));
    running.sh(&format!("ip address add 10.9.0.{number}/24 dev eth0"));
    (running, (IpAddr::from([10, 9, 0, number]), 80))
}

/// A port's VLANs as `bridge vlan` words them, such as `10 PVID Egress Untagged`.
fn vlans(host: &Host, running: &Running) -> Vec<String> {
    let listing = host.sh(&format!("exec bridge vlan show dev {}", running.veth()));
    let lines = listing.lines().skip(1);
    let lines = lines.map(|line| line.trim_start_matches(running.veth()).trim().to_owned());
    lines.filter(|line| !line.is_empty()).collect()
}

#[test]
fn only_containers_on_one_vlan_reach_each_other() {
    with_vlans(layer2(json!({"vlan": 10})), |host, ten| {
        let (a, _) = station(&host, &ten, 1);
        let (b, to_b) = station(&host, &ten, 2);
        let (c, to_c) = station(&host, &layer2(json!({"vlan": 20})), 3);
        assert_eq!(vlans(&host, &a), ["10 PVID Egress Untagged"]);
        a.assert_reaches(to_b, "station2");
        a.assert_unreachable(to_c);
        host.assert_removes(&[&a, &b, &c]);
    });
}

#[test]
fn a_port_moved_to_another_vlan_is_noticed_and_moved_back() {
    with_vlans(layer2(json!({"vlan": 10})), |host, ten| {
        let web = host.start_on(&ten, "web");
        let veth = web.veth();
        for damage in [
            format!("bridge vlan delete dev {veth} vid 10"),
            format!("bridge vlan add dev {veth} vid 20 pvid untagged"),
            format!("ip link set {veth} nomaster; ip link set {veth} master net"),
            "ip link set net type bridge vlan_filtering 0".to_owned(),
        ] {
            host.assert_mends(&web, "VLAN", || drop(host.sh(&damage)));
            assert_eq!(vlans(&host, &web), ["10 PVID Egress Untagged"], "{damage}");
        }
    });
}

#[test]
fn a_vlans_gateway_is_on_a_link_of_its_own() {
    let network = dual_network().set("bridge", "vlan", 10);
    with_vlans(network, |host, network| {
        // With br_netfilter, NAT is decided as a packet crosses the bridge, before it is routed.
        host.try_sh("echo 0 > /proc/sys/net/bridge/bridge-nf-call-iptables");
        host.outside().serve(80);
        let web = host.start_web(&network);
        assert_eq!(web.attachment.added().0["interfaces"][3]["name"], "net.10");
        host.assert_mends(&web, "net.10", || drop(host.sh("ip link delete net.10")));

        assert_eq!(host.addresses("net.10"), ["10.1.0.1", "fd00:1::1"].map(ip));
        assert!(host.addresses("net").is_empty());
        host.outside().assert_reaches((HOST_V4, 8080), "web");
        host.outside().assert_reaches((HOST_V6, 8080), "web");
        host.assert_reaches((LOCALHOST, 8080), "web");
        assert_eq!(web.assert_reaches((OUTSIDE_V4, 80), "outside"), HOST_V4);
        host.assert_removes(&[&web]);
    });
}

#[test]
fn a_trunk_carries_its_vlans_tagged_and_no_others() {
    let trunk = json!([{"id": 10}, {"minID": 20, "maxID": 22}, {"id": 21}]);
    with_vlans(layer2(json!({"vlanTrunk": trunk})), |host, trunk| {
        let router = host.start_on(&trunk, "router");
        host.assert_mends(&router, "VLAN", || {
            host.sh(&format!("bridge vlan delete dev {} vid 21", router.veth()));
        });
        let wanted = ["1 PVID Egress Untagged", "10", "20", "21", "22"];
        assert_eq!(vlans(&host, &router), wanted);

        let (member, _) = station(&host, &layer2(json!({"vlan": 21})), 1);
        let (stranger, _) = station(&host, &layer2(json!({"vlan": 30})), 2);
        for (vlan, peer) in [(21, 1), (30, 2)] {
            router.sh(&format!(
                "ip link add link eth0 name tag{vlan} up type vlan id {vlan}
                 ip address add 10.9.0.{vlan} peer 10.9.0.{peer} dev tag{vlan}"
            ));
        }
        member.assert_reaches((ip("10.9.0.21"), 80), "router");
        stranger.assert_unreachable((ip("10.9.0.30"), 80));
    });
}

#[test]
fn a_trunk_may_have_a_native_vlan_and_every_id() {
    let settings = json!({"vlan": 10, "vlanTrunk": [{"minID": 11, "maxID": 4094}]});
    with_vlans(layer2(settings), |host, network| {
        let router = host.start_on(&network, "router");
        host.check(&router.attachment).unwrap();
        let vlans = vlans(&host, &router);
        assert_eq!(vlans[..2], ["10 PVID Egress Untagged", "11"]);
        assert_eq!(vlans.len(), 4085);
    });
}

#[test]
fn the_default_vlan_is_preserved_on_request() {
    let settings = json!({"vlan": 10, "preserveDefaultVlan": true});
    with_vlans(layer2(settings), |host, network| {
        let web = host.start_on(&network, "web");
        host.assert_mends(&web, "net", || drop(host.sh("ip link delete net")));
        let wanted = ["1 Egress Untagged", "10 PVID Egress Untagged"];
        assert_eq!(vlans(&host, &web), wanted);
    });
}

#[test]
fn a_vlan_container_of_the_reference_is_taken_over() {
    let settings = json!({"vlan": 10, "preserveDefaultVlan": false, "ipMasq": false});
    let network = ipv4_network().without("firewall").with("bridge", settings);
    with_vlans(network, |host, network| {
        need!(host.install_reference(&reference::REPLACED));
        let old = host.start_on(&network, "old");
        host.install_ours();
        let new = host.start_on(&network, "new");
        host.check(&old.attachment).unwrap();
        assert_eq!(vlans(&host, &new), vlans(&host, &old));
        new.assert_reaches((old.ipv4(), 80), "old");
        host.del(&old.attachment).unwrap();
        host.assert_removes(&[&new]);
    });
}

#[test]
fn filtering_is_not_turned_on_under_an_operators_uplink() {
    let host = need!(Host::new());
    host.sh("ip link add net type bridge; ip link add uplink link eth0 master net type macvlan");
    let web = Attachment::new(&layer2(json!({"vlan": 10})), "web");
    host.assert_refuses(web, &["uplink", "vlan_filtering"]);
}
