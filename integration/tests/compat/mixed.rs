//! Chains of our plugins and the reference's.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

fn host_with(theirs: &[&str]) -> Result<Host, Missing> {
    let host = Host::new()?;
    host.install_reference(theirs)?;
    host.outside().serve(80);
    Ok(host)
}

fn chain_under(interface: Value) -> Network {
    let firewall = json!({"type": "firewall"});
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    Network::new("net", "1.0.0", [interface, firewall, portmap])
}

/// Publishes a port under a FORWARD policy of DROP, and checks and removes it.
#[track_caller]
fn assert_chain_works(host: &Host, network: &Network) {
    host.drop_forwarding();
    let web = host.start_web(network);
    host.check(&web.attachment).unwrap();
    assert_eq!(web.assert_reaches((OUTSIDE_V4, 80), "outside"), HOST_V4);
    host.assert_reaches((LOCALHOST, 8080), "web");
    host.sh("iptables -A CNI-ADMIN -j ACCEPT");
    assert_eq!(
        host.outside().assert_reaches((HOST_V4, 8080), "web"),
        OUTSIDE_V4
    );
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn any_one_plugin_of_the_chain_may_be_theirs() {
    for plugin in reference::REPLACED {
        assert_chain_works(&need!(host_with(&[plugin])), &ipv4_network());
    }
}

#[test]
fn any_one_plugin_of_the_chain_may_be_ours() {
    for plugin in reference::REPLACED {
        let host = need!(host_with(&reference::REPLACED));
        host.install_plugins(product::directory(), &[plugin]);
        assert_chain_works(&host, &ipv4_network());
    }
}

#[test]
fn ours_work_under_their_ptp() {
    let ipam = json!({"type": "host-local", "subnet": SUBNET_V4, "routes": [{"dst": "0.0.0.0/0"}]});
    let network = chain_under(json!({"type": "ptp", "ipMasq": true, "ipam": ipam}));
    assert_chain_works(&need!(host_with(&["ptp"])), &network);
}

#[test]
fn our_rules_are_repaired_under_their_bridge() {
    let host = need!(host_with(&["bridge"]));
    let web = host.start_web(&ipv4_network().set("bridge", "ipMasq", false));
    host.assert_mends(&web, "missing", || host.flush_firewall());
    host.outside().assert_reaches((HOST_V4, 8080), "web");
}

#[test]
fn our_host_local_keeps_the_addresses_of_their_macvlans() {
    let host = need!(host_with(&["macvlan"]));
    let range =
        json!({"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.10", "rangeEnd": "192.0.2.11"});
    let ipam = json!({"type": "host-local", "ranges": [[range]]});
    let network = chain_under(json!({"type": "macvlan", "master": "eth0", "ipam": ipam}));
    let [a, b] = ["a", "b"].map(|id| host.start_on(&network, id));
    host.outside().assert_reaches((a.ipv4(), 80), "a");
    a.assert_reaches((b.ipv4(), 80), "b");

    // They have no link on the host, yet they live.
    host.assert_refuses(Attachment::new(&network, "c"), &["192.0.2."]);
    for running in [a, b] {
        host.check(&running.attachment).unwrap();
        host.del(&running.attachment).unwrap();
    }
    host.assert_clean();
}

#[test]
fn their_bandwidth_shapes_our_veth() {
    let host = need!(host_with(&["bandwidth"]));
    let limits = json!({
        "ingressRate": 8_000_000, "ingressBurst": 800_000,
        "egressRate": 8_000_000, "egressBurst": 800_000,
    });
    let bandwidth = json!({"type": "bandwidth", "capabilities": {"bandwidth": true}});
    let web = Attachment::new(&ipv4_network().then(bandwidth).with_checkpoint(), "web");
    let web = host.start(web.port(8080, 80).capability("bandwidth", limits));
    host.assert_mends(&web, "missing", || host.flush_firewall());
    let qdiscs = host.sh(&format!("tc qdisc show dev {}", web.veth()));
    assert!(qdiscs.contains("rate 8Mbit"), "{qdiscs}");
    host.outside().assert_reaches((HOST_V4, 8080), "web");
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn what_their_tuning_changes_passes_check_and_outlasts_a_repair() {
    let host = need!(host_with(&["tuning"]));
    let tuning = json!({
        "type": "tuning",
        "mac": "02:00:00:00:aa:01",
        "mtu": 1300,
        "sysctl": {"net.ipv4.conf.eth0.arp_notify": "0"},
    });
    let network = ipv4_network().set("bridge", "mtu", 1400).then(tuning);
    let web = host.start_web(&network.with_checkpoint());
    host.assert_mends(&web, "missing", || host.flush_firewall());
    let eth0 = web.link("eth0").unwrap();
    assert_eq!(eth0["address"], "02:00:00:00:aa:01");
    assert_eq!(eth0["mtu"], 1300);
    host.outside().assert_reaches((HOST_V4, 8080), "web");
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}
