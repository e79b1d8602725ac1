//! A host port goes to a scheduler's newest ADD, and its UDP flows follow.

use holdfast_integration::*;

use crate::{dual_stack, ipv4};

on_each_backend!(
    a_killed_container_does_not_shadow_its_successor,
    a_namespace_that_stays_mounted_loses_its_port_but_not_its_address,
    a_displaced_claim_waits_until_the_winner_goes,
    a_port_is_won_across_networks,
    a_wildcard_displaces_dead_host_ip_mappings_only,
    a_host_ip_mapping_is_not_shadowed_by_a_wildcard,
    the_order_of_repairs_does_not_change_who_has_a_port,
    the_order_of_return_decides_who_has_a_port_after_a_reboot,
    a_bare_del_frees_the_port,
    a_steady_udp_sender_follows_the_port,
    changing_a_port_disturbs_no_other_flow,
);

fn publishing(id: &str) -> Attachment {
    Attachment::new(&dual_stack(), id)
        .scheduled()
        .port(8080, 80)
}

fn a_killed_container_does_not_shadow_its_successor(host: Host) {
    let old = host.launch(publishing("old")).kill();
    let new = host.launch(publishing("new"));
    host.assert_works(&new);

    host.del(&old).unwrap();
    host.assert_works(&new);
    host.check(&new.attachment).unwrap();
    host.del(&new.attachment).unwrap();
    host.assert_clean();
}

fn a_namespace_that_stays_mounted_loses_its_port_but_not_its_address(host: Host) {
    let old = host.launch(Attachment::nomad("old").port(8080, 80).port(8081, 80));
    let new = host.launch(Attachment::nomad("new").port(8080, 80));

    host.assert_works(&new);
    host.assert_reaches((old.result().ipv4(), 80), "old");
    host.outside().assert_reaches((HOST_V4, 8081), "old");

    host.del(&old.attachment).unwrap();
    host.assert_works(&new);
}

fn a_displaced_claim_waits_until_the_winner_goes(host: Host) {
    host.set_env("HOLDFAST_REPAIR", "always");
    let loser = host.launch(publishing("loser"));
    let winner = host.launch(publishing("winner"));
    host.check(&loser.attachment)
        .unwrap_err()
        .assert_mentions(&["8080"]);
    host.assert_works(&winner);

    // The loser is first to ask, when nothing in the kernel says who won.
    host.flush_firewall();
    host.check(&loser.attachment)
        .unwrap_err()
        .assert_mentions(&["8080"]);
    host.check(&winner.attachment).unwrap();
    host.assert_works(&winner);

    host.del(&winner.attachment).unwrap();
    host.assert_works(&loser);
    host.check(&loser.attachment).unwrap();
}

fn a_port_is_won_across_networks(host: Host) {
    let old = host.launch(Attachment::nomad("old").port(8080, 80));
    let new = host.launch(Attachment::nomad_on(&ipv4(), "new").port(8080, 80));
    host.assert_works(&new);
    host.del(&old.attachment).unwrap();
    host.assert_works(&new);
}

fn a_wildcard_displaces_dead_host_ip_mappings_only(host: Host) {
    let on = |id, address| Attachment::new(&dual_stack(), id).port_on(address, 8080, 80);
    host.launch(on("dead", HOST_V4)).kill();
    let living = host.launch(on("living", HOST_V6));

    let wildcard = host.launch(publishing("wildcard"));

    host.outside().assert_reaches((HOST_V4, 8080), "wildcard");
    host.outside().assert_reaches((HOST_V6, 8080), "living");
    host.check(&living.attachment).unwrap();
    host.check(&wildcard.attachment).unwrap();
}

fn a_host_ip_mapping_is_not_shadowed_by_a_wildcard(host: Host) {
    let _wildcard = host.launch(publishing("wildcard"));
    let exact = host.launch(Attachment::new(&dual_stack(), "exact").port_on(HOST_V4, 8080, 80));
    host.outside().assert_reaches((HOST_V4, 8080), "exact");
    host.assert_reaches((LOCALHOST, 8080), "wildcard");

    host.del(&exact.attachment).unwrap();
    host.outside().assert_reaches((HOST_V4, 8080), "wildcard");
}

fn the_order_of_repairs_does_not_change_who_has_a_port(host: Host) {
    host.set_env("HOLDFAST_REPAIR", "always");
    let on = |id, exact, port| {
        Attachment::new(&dual_stack(), id)
            .port_on(HOST_V4, exact, 80)
            .port(port, 80)
    };
    // Each has one address of the port on which the other has the rest.
    let (a, b) = (
        host.launch(on("a", 8081, 8082)),
        host.launch(on("b", 8082, 8081)),
    );
    for order in [[&a, &b], [&b, &a]] {
        host.flush_firewall();
        for workload in order {
            host.check(&workload.attachment).unwrap();
        }
        for (port, exact, wildcard) in [(8081, "a", "b"), (8082, "b", "a")] {
            host.outside().assert_reaches((HOST_V4, port), exact);
            host.outside().assert_reaches((HOST_V6, port), wildcard);
        }
    }
}

fn the_order_of_return_decides_who_has_a_port_after_a_reboot(mut host: Host) {
    let [loser, winner] = ["loser", "winner"].map(|id| host.launch(publishing(id)).attachment);
    host.reboot();
    let (winner, loser) = (host.launch(winner), host.launch(loser));
    host.assert_works(&loser);
    host.check(&winner.attachment)
        .unwrap_err()
        .assert_mentions(&["8080"]);
}

fn a_bare_del_frees_the_port(host: Host) {
    host.serve(8080);
    let old = host.launch(publishing("old"));
    host.del(&old.attachment.bare()).unwrap();
    host.outside().assert_reaches((HOST_V4, 8080), "host");
    host.assert_works(&host.launch(publishing("new")));
}

fn a_steady_udp_sender_follows_the_port(host: Host) {
    // Tracking starts with the first rule, and must see the flows that begin before the ADD.
    let _bystander = host.launch(Attachment::new(&dual_stack(), "bystander").port(9000, 80));
    host.serve(8080);
    let flows =
        [HOST_V4, HOST_V6].map(|to| host.outside().connect(Protocol::Udp, (to, 8080)).unwrap());
    let assert_all_reach = |server: &str| {
        for flow in &flows {
            assert_eq!(flow.ask().unwrap().server, server, "{flow:?}");
        }
    };
    assert_all_reach("host");

    let first = host.launch(publishing("first"));
    assert_all_reach("first");
    host.del(&first.attachment.bare()).unwrap();
    assert_all_reach("host");
    let _second = host.launch(publishing("second"));
    assert_all_reach("second");
    let third = host.launch(publishing("third"));
    assert_all_reach("third");
    third.kill();
    let _fourth = host.launch(publishing("fourth"));
    assert_all_reach("fourth");
}

fn changing_a_port_disturbs_no_other_flow(host: Host) {
    host.add_tool(&need!(tools::CONNTRACK.get()));
    let old = host.launch(publishing("old").port(9000, 80));
    let tcp = host
        .outside()
        .connect(Protocol::Tcp, (HOST_V4, 8080))
        .unwrap();
    tcp.ask().unwrap();
    host.outside().udp((HOST_V4, 9000)).unwrap();
    old.container.udp(host.outside_server(HOST_V4)).unwrap();
    let udp_flows = || host.sh("conntrack -L -p udp").lines().count();
    assert_eq!(udp_flows(), 2);

    let new = host.launch(publishing("new"));
    host.del(&new.attachment).unwrap();

    assert_eq!(udp_flows(), 2);
    assert_eq!(tcp.ask().unwrap().server, "old");
}
