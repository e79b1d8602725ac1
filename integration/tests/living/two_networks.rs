//! A runtime gives the same mappings to each of a container's networks. They do not compete.

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(
    the_port_answers_while_a_container_joins_and_leaves_a_second_network,
    the_second_network_takes_the_port_when_the_container_leaves_the_first,
    the_first_network_keeps_the_port_through_repeats_and_repairs,
    the_first_network_gets_the_port_back_from_another_container,
);

fn publishing(network: &Network, id: &str) -> Attachment {
    crate::support::publishing(network, id).scheduled()
}

/// Only the first network has a default route, so the container drops what comes by the second.
fn on_two_networks(host: &Host) -> (Workload, Attachment) {
    let web = host.launch(publishing(&ipv4(), "web"));
    web.container.set_sysctl("ipv4/conf/all/rp_filter", "1");
    let second =
        elsewhere()
            .set("bridge", "isDefaultGateway", false)
            .set("bridge", "isGateway", true);
    let second = host.attach(publishing(&second, "web").ifname("eth1"));
    (web, second)
}

#[track_caller]
fn assert_both_are_well(host: &Host, web: &Workload, second: &Attachment) {
    host.assert_works(web);
    host.check_only(&web.attachment).unwrap();
    host.check_only(second).unwrap();
}

fn the_port_answers_while_a_container_joins_and_leaves_a_second_network(host: Host) {
    let (web, second) = on_two_networks(&host);
    assert_both_are_well(&host, &web, &second);
    assert_eq!(host.findings("error"), [""; 0]);

    host.del(&second).unwrap();

    host.assert_works(&web);
    host.check_only(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

fn the_second_network_takes_the_port_when_the_container_leaves_the_first(host: Host) {
    let (web, second) = on_two_networks(&host);

    host.del(&web.attachment).unwrap();

    let seen = host.assert_reaches((LOCALHOST, 8080), "web");
    assert_eq!([seen], *second.added().gateways());
    host.check_only(&second).unwrap();
    host.del(&second).unwrap();
    host.assert_clean();
}

fn the_first_network_keeps_the_port_through_repeats_and_repairs(host: Host) {
    let (web, second) = on_two_networks(&host);
    for attachment in [&web.attachment, &second] {
        host.attach(attachment.clone());
        assert_both_are_well(&host, &web, &second);
    }

    host.flush_firewall();
    host.check_and_repair(&second).unwrap();
    host.check_and_repair(&web.attachment).unwrap();
    assert_both_are_well(&host, &web, &second);

    host.flush_firewall();
    host.sh("exec holdfast repair");
    assert_both_are_well(&host, &web, &second);
}

fn the_first_network_gets_the_port_back_from_another_container(host: Host) {
    let (web, second) = on_two_networks(&host);
    let usurper = host.launch(publishing(&ipv4(), "usurper"));
    host.assert_works(&usurper);

    host.del(&usurper.attachment).unwrap();

    assert_both_are_well(&host, &web, &second);
}
