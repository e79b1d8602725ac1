//! A chain for a subnet or for a port's conditions goes when its last user does.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

on_each_backend!(
    containers_with_subnets_of_their_own_leave_no_chain,
    containers_with_conditions_of_their_own_leave_no_chain,
    a_shared_chain_stays_for_its_remaining_user,
);

fn chains(host: &Host) -> Vec<String> {
    let nftables = host.our_chains().into_iter().map(|chain| chain.path);
    let iptables = host
        .iptables_rules()
        .into_iter()
        .filter(|line| line.contains(" :"));
    nftables.chain(iptables).collect()
}

/// Asserts that many containers, removed by DEL or by `gc`, leave no more chains than one does.
#[track_caller]
fn assert_chains_do_not_pile_up(host: &Host, network_of: impl Fn(u16) -> Network) {
    let launch = |number: u16| {
        let attachment = Attachment::new(&network_of(number), &format!("pod-{number}"));
        host.launch(attachment.port(8000 + number, SERVED_PORT))
    };
    host.del(&launch(2).attachment).unwrap();
    let after_one = chains(host);

    for workload in [3, 4, 5].map(launch) {
        host.del(&workload.attachment.bare()).unwrap();
    }
    assert_eq!(chains(host), after_one, "after DEL");

    launch(6).kill();
    host.sh("exec holdfast gc");
    assert_eq!(chains(host), after_one, "after gc");
}

fn containers_with_subnets_of_their_own_leave_no_chain(host: Host) {
    need!(host.install_foreign_ipam());
    host.sh(&format!(
        "ip link add net up type bridge; ip route add {SUBNET_V4} dev net; ip route add {SUBNET_V6} dev net"
    ));
    assert_chains_do_not_pile_up(&host, |number| {
        let addresses = [
            format!("10.1.0.{number}/32"),
            format!("fd00:1::{number}/128"),
        ];
        let addresses = addresses.map(|address| json!({"address": address}));
        ipv4().set("bridge", "isDefaultGateway", false).set(
            "bridge",
            "ipam",
            json!({"type": FOREIGN_IPAM, "addresses": addresses}),
        )
    });
}

fn containers_with_conditions_of_their_own_leave_no_chain(host: Host) {
    assert_chains_do_not_pile_up(&host, |number| {
        let client = host.neighbour(&format!("client{number}"), number.try_into().unwrap());
        host.excluding(&client, dual_stack())
    });
}

fn a_shared_chain_stays_for_its_remaining_user(host: Host) {
    let gated = Gated::launch(&host);
    let twin = Attachment::new(&gated.web.attachment.network, "twin");
    let twin = host.launch(twin.port(9090, SERVED_PORT));

    host.del(&twin.attachment).unwrap();

    gated.assert_works(&host);
    host.check_only(&gated.web.attachment).unwrap();
}
