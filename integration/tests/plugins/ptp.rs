use holdfast_integration::*;
use serde_json::json;

use crate::lists::*;

on_each_backend!(its_masquerade_comes_back_after_a_flush);

fn its_masquerade_comes_back_after_a_flush(host: Host) {
    let web = host.launch(web_on(&ptp()));
    host.assert_works(&web);
    assert_mends(&host, &web, &["missing"], || host.flush_firewall());
    host.assert_works(&web);
}

#[test]
fn containers_reach_each_other_through_the_host_and_one_may_leave() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&ptp()));
    let peer = host.launch(Attachment::new(&ptp(), "peer"));
    for (from, to) in (peer.result().addresses().into_iter()).zip(web.result().addresses()) {
        assert_eq!(
            peer.container.assert_reaches((to, SERVED_PORT), "web"),
            from
        );
    }
    host.del(&peer.attachment).unwrap();
    host.assert_works(&web);
}

#[test]
fn each_loss_on_the_hosts_end_is_named_and_mended() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&ptp()));
    let veth = web.result().host_veth();
    for (script, word) in [
        ("ip route delete 10.1.0.2".to_owned(), "10.1.0.2"),
        ("ip route delete fd00:1::2".to_owned(), "fd00:1::2"),
        (format!("ip address flush {veth} scope global"), "10.1.0.1"),
        (format!("ip link set {veth} down"), "down"),
        (
            "echo 0 > /proc/sys/net/ipv4/ip_forward".to_owned(),
            "ip_forward",
        ),
    ] {
        assert_mends(&host, &web, &[word], || drop(host.sh(&script)));
    }
}

#[test]
fn a_list_may_change_its_plugin_over_a_reboot_but_not_under_a_live_container() {
    let mut host = need!(Host::new());
    let web = host.launch(web_on(&bridge()));
    let routed = web_on(&Network::routed("net", &ipv4_ranges()));
    let refusal = host.add(&mut routed.clone()).unwrap_err();
    refusal.assert_mentions(&["another kind of interface", "DEL"]);
    host.assert_works(&web);

    host.reboot();
    let web = host.launch(routed);
    host.assert_works(&web);
    assert_eq!(host.link("net"), None, "the bridge");
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn static_runs_in_process_and_a_new_address_takes_the_old_ones_place() {
    let host = need!(Host::new());
    host.sh(&format!("exec rm {CNI_PATH}/static"));
    let ipam = json!({"type": "static", "routes": [{"dst": "0.0.0.0/0"}]});
    let network = ptp().set("ptp", "ipam", ipam).routed_by_source();
    assert_refused(&host, &network, &["ipam.addresses"]);

    let at = |address: &str| web_on(&network).arg(&format!("IP={address}/24;GATEWAY=10.1.0.1"));
    let mut web = host.launch(at("10.1.0.7"));
    web.attachment = host.attach(at("10.1.0.8"));
    assert_has_traffic(&host, &web);
    let everything = format!(
        "{:?} {}",
        host.outfit_of(&web.container),
        host.sh("ip route; nft list ruleset")
    );
    assert!(!everything.contains("10.1.0.7"), "{everything}");
}

#[test]
fn a_dead_containers_port_does_not_lead_to_the_next_one_with_its_static_address() {
    let host = need!(Host::new());
    let ipam = json!({"type": "static", "addresses": [{"address": "10.1.0.7/24"}]});
    let network = bridge().set("bridge", "ipam", ipam);
    let web = host.launch(web_on(&network));
    let dead = web.kill();

    let next = host.launch(Attachment::new(&network, "next"));

    host.outside().assert_unreachable((HOST_V4, 8080));
    host.del(&dead).unwrap();
    host.assert_works(&next);
    host.del(&next.attachment).unwrap();
    host.assert_clean();
}
