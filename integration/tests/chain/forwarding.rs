//! Hosts whose FORWARD policy is DROP, as it is wherever dockerd runs.

use holdfast_integration::*;

use crate::dual_stack;

on_each_backend!(
    nomads_traffic_passes_a_drop_policy,
    new_connections_come_in_only_through_the_admin_chain,
    a_drop_in_the_admin_chain_wins,
    only_attached_addresses_pass,
);

fn nomads_traffic_passes_a_drop_policy(host: Host) {
    host.drop_forwarding();
    host.add_nomad_admin_rule();
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    let client = host.launch(Attachment::nomad("client"));
    host.assert_works(&web);
    client
        .container
        .assert_reaches((web.result().ipv4(), 80), "web");

    host.del(&web.attachment).unwrap();
    host.assert_works(&client);
    host.sh("iptables -C NOMAD-ADMIN -o nomad -d 172.26.64.0/20 -j ACCEPT");
}

fn new_connections_come_in_only_through_the_admin_chain(host: Host) {
    host.drop_forwarding();
    let web = host.launch(Attachment::new(&dual_stack(), "web").port(8080, 80));
    for address in [HOST_V4, HOST_V6] {
        web.container
            .assert_reaches(host.outside_server(address), "outside");
        host.outside().assert_unreachable((address, 8080));
    }

    host.sh("iptables -A CNI-ADMIN -o net -j ACCEPT; ip6tables -A CNI-ADMIN -o net -j ACCEPT");
    host.assert_works(&web);
}

fn a_drop_in_the_admin_chain_wins(host: Host) {
    let banned = host.launch(Attachment::new(&dual_stack(), "banned"));
    let (v4, v6) = (banned.result().ipv4(), banned.result().ipv6());
    host.sh(&format!(
        "iptables -A CNI-ADMIN -s {v4} -j DROP; ip6tables -A CNI-ADMIN -s {v6} -j DROP"
    ));
    let later = host.launch(Attachment::new(&dual_stack(), "later"));

    banned.container.assert_unreachable(host.outside_server(v4));
    banned.container.assert_unreachable(host.outside_server(v6));
    host.assert_works(&later);
    host.check(&banned.attachment).unwrap();
}

fn only_attached_addresses_pass(host: Host) {
    host.drop_forwarding();
    let web = host.launch(Attachment::new(&dual_stack(), "web"));
    let unlisted = host.launch(Attachment::new(
        &dual_stack().without("firewall"),
        "unlisted",
    ));
    let outside = host.outside_server(HOST_V4);
    web.container.assert_reaches(outside, "outside");
    unlisted.container.assert_unreachable(outside);
}

#[test]
fn nftables_nat_passes_a_drop_policy_of_iptables_legacy() {
    let host = need!(Host::options().flavour(Flavour::Legacy).start());
    nomads_traffic_passes_a_drop_policy(host);
}

#[test]
fn an_admin_drop_of_iptables_legacy_wins_over_nftables_nat() {
    let host = need!(Host::options().flavour(Flavour::Legacy).start());
    a_drop_in_the_admin_chain_wins(host);
}

#[test]
fn no_packet_mark_lets_an_unlisted_address_pass() {
    let host = need!(Host::new());
    host.sh("iptables -t mangle -A PREROUTING -j MARK --or-mark 0x1000");
    only_attached_addresses_pass(host);
}
