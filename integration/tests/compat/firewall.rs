//! The keys of `firewall`, apart from firewalld's.

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(
    the_admin_chain_is_consulted_first_and_never_flushed,
    same_bridge_keeps_other_bridges_out,
    isolated_also_keeps_neighbours_apart,
);

fn the_admin_chain_is_consulted_first_and_never_flushed(host: Host) {
    host.outside().serve(80);
    host.drop_forwarding();
    host.sh("iptables -N OPERATOR; iptables -A OPERATOR -d 192.0.2.2 -j DROP");
    let network = dual_network().set("firewall", "iptablesAdminChainName", "OPERATOR");
    let web = host.start_web(&network);
    host.assert_mends(&web, "FORWARD", || drop(host.sh("iptables -F CNI-FORWARD")));
    web.assert_unreachable((OUTSIDE_V4, 80));
    web.assert_reaches((OUTSIDE_V6, 80), "outside");

    host.assert_removes(&[&web]);
    assert!(host.sh("iptables -S OPERATOR").contains("-j DROP"));
    assert!(!host.sh("iptables -S").contains("CNI-ADMIN"));
}

fn start_with_policy(host: &Host, policy: &str, number: u8, id: &str) -> Running {
    let subnets = [
        &*format!("10.{number}.0.0/24"),
        &format!("fd00:{number}::/64"),
    ];
    let network = Network::bridged(&format!("net{number}"), &subnets);
    host.start_on(&network.set("firewall", "ingressPolicy", policy), id)
}

fn same_bridge_keeps_other_bridges_out(host: Host) {
    host.outside().serve(80);
    let web = start_with_policy(&host, "same-bridge", 1, "web");
    let neighbour = start_with_policy(&host, "same-bridge", 1, "neighbour");
    let stranger = start_with_policy(&host, "same-bridge", 2, "stranger");
    let open = start_with_policy(&host, "open", 3, "open");
    stranger.assert_unreachable((web.ipv6(), 80));

    for stage in ["CNI-ISOLATION-STAGE-1", "CNI-ISOLATION-STAGE-2"] {
        host.assert_mends(&web, "missing", || {
            drop(host.sh(&format!("iptables -F {stage}")))
        });
        host.repair(&stranger.attachment).unwrap();
    }
    stranger.assert_unreachable((web.ipv4(), 80));
    neighbour.assert_reaches((web.ipv4(), 80), "web");
    open.assert_reaches((web.ipv4(), 80), "web");
    web.assert_reaches((OUTSIDE_V4, 80), "outside");

    // The rules are the bridge's, and outlast any one container.
    host.del(&neighbour.attachment).unwrap();
    host.check(&web.attachment).unwrap();
    host.assert_removes(&[&web, &stranger, &open]);
}

fn isolated_also_keeps_neighbours_apart(host: Host) {
    host.outside().serve(80);
    let [a, b] = ["a", "b"].map(|id| start_with_policy(&host, "isolated", 1, id));
    a.assert_unreachable((b.ipv6(), 80));
    host.assert_mends(&a, "missing", || host.flush_firewall());
    a.assert_unreachable((b.ipv4(), 80));
    a.assert_reaches((OUTSIDE_V4, 80), "outside");
}

#[test]
fn isolation_stays_ahead_of_the_accepts_when_their_jump_is_repaired() {
    let host = need!(Host::new());
    let web = start_with_policy(&host, "same-bridge", 1, "web");
    let stranger = start_with_policy(&host, "same-bridge", 2, "stranger");
    host.assert_mends(&web, "FORWARD", || {
        host.sh(
            "iptables -D FORWARD -m comment --comment 'CNI firewall plugin rules' -j CNI-FORWARD",
        );
    });
    stranger.assert_unreachable((web.ipv4(), 80));
}
