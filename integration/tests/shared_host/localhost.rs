//! `route_localnet` is guarded on the containers' own links, and on no others.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

/// Where the host serves itself alone.
const PRIVATE_PORT: u16 = 631;

on_each_backend!(
    another_link_that_carries_localhost_keeps_doing_so,
    a_port_on_localhost_stays_closed_to_the_network,
    repair_guards_a_bridge_whose_last_port_has_gone,
    any_add_guards_its_bridge_again,
    each_bridge_with_a_port_is_guarded,
    a_ptp_veth_is_guarded_and_its_guard_goes_with_it,
    a_macvlans_port_answers_through_the_hosts_own_macvlan_which_is_guarded,
);

/// Connects a machine as WSL2 connects Windows: by a link with its own `route_localnet`.
fn connect_windows(host: &Host) -> Neighbour {
    let windows = host.neighbour("loopback0", 1);
    host.set_sysctl("ipv4/conf/loopback0/route_localnet", "1");
    windows.route_localhost_via(windows.gateway);
    windows
}

fn launch_routing_localhost_to_the_host(host: &Host, attachment: Attachment) -> Workload {
    let workload = host.launch(attachment);
    workload
        .container
        .route_localhost_via(workload.result().gateways()[0]);
    workload
}

/// Leaves `route_localnet` on for a bridge on which nobody has a port, and no rule anywhere.
fn lose_the_guard_after_the_last_port(host: &Host) -> Workload {
    host.serve_on((LOCALHOST, PRIVATE_PORT));
    let web = host.launch(web_on(&ipv4()));
    host.del(&web.attachment).unwrap();
    let portless = launch_routing_localhost_to_the_host(host, Attachment::new(&ipv4(), "portless"));
    portless
        .container
        .assert_unreachable((LOCALHOST, PRIVATE_PORT));
    host.flush_firewall();
    portless
}

fn another_link_that_carries_localhost_keeps_doing_so(host: Host) {
    host.serve_on((LOCALHOST, PRIVATE_PORT));
    let windows = connect_windows(&host);
    windows.assert_reaches((LOCALHOST, PRIVATE_PORT), "host");

    let web = launch_routing_localhost_to_the_host(&host, web_on(&ipv4()));
    windows.assert_reaches((LOCALHOST, PRIVATE_PORT), "host");
    web.container.assert_unreachable((LOCALHOST, PRIVATE_PORT));

    host.del(&web.attachment).unwrap();
    windows.assert_reaches((LOCALHOST, PRIVATE_PORT), "host");
}

fn a_port_on_localhost_stays_closed_to_the_network(host: Host) {
    host.serve_on((LOCALHOST, PRIVATE_PORT));
    let windows = connect_windows(&host);
    host.outside().route_localhost_via(HOST_V4);

    let _web = host.launch(Attachment::new(&ipv4(), "web").port_on(LOCALHOST, 8080, SERVED_PORT));

    host.assert_reaches((LOCALHOST, 8080), "web");
    host.outside().assert_unreachable((LOCALHOST, 8080));
    host.outside().assert_unreachable((LOCALHOST, PRIVATE_PORT));
    windows.assert_reaches((LOCALHOST, PRIVATE_PORT), "host");
}

fn repair_guards_a_bridge_whose_last_port_has_gone(host: Host) {
    let portless = lose_the_guard_after_the_last_port(&host);
    host.sh("exec holdfast repair");
    portless
        .container
        .assert_unreachable((LOCALHOST, PRIVATE_PORT));

    host.flush_firewall();
    host.check_and_repair(&portless.attachment).unwrap();
    portless
        .container
        .assert_unreachable((LOCALHOST, PRIVATE_PORT));
}

fn any_add_guards_its_bridge_again(host: Host) {
    let portless = lose_the_guard_after_the_last_port(&host);
    let _without_port = host.launch(Attachment::new(&ipv4(), "without-port"));
    portless
        .container
        .assert_unreachable((LOCALHOST, PRIVATE_PORT));

    host.flush_firewall();
    let _with_port = host.launch(Attachment::new(&ipv4(), "with-port").port(9090, SERVED_PORT));
    portless
        .container
        .assert_unreachable((LOCALHOST, PRIVATE_PORT));
}

fn each_bridge_with_a_port_is_guarded(host: Host) {
    host.serve_on((LOCALHOST, PRIVATE_PORT));
    let workloads = [
        web_on(&ipv4()),
        Attachment::nomad("job").port(9090, SERVED_PORT),
    ]
    .map(|attachment| launch_routing_localhost_to_the_host(&host, attachment));
    for workload in &workloads {
        workload
            .container
            .assert_unreachable((LOCALHOST, PRIVATE_PORT));
    }

    // Shows that it was the guard that stopped them.
    host.flush_firewall();
    for workload in &workloads {
        workload
            .container
            .assert_reaches((LOCALHOST, PRIVATE_PORT), "host");
    }
}

fn a_ptp_veth_is_guarded_and_its_guard_goes_with_it(host: Host) {
    need!(host.install_reference(&["ptp"]));
    host.serve_on((LOCALHOST, PRIVATE_PORT));
    let plugins = [
        json!({"type": "ptp", "ipam": {"type": "host-local", "subnet": SUBNET_V4}}),
        json!({"type": "portmap", "capabilities": {"portMappings": true}}),
    ];
    let network = Network::new("net", "1.0.0", plugins);
    let web = launch_routing_localhost_to_the_host(&host, web_on(&network));
    host.assert_reaches((LOCALHOST, 8080), "web");
    web.container.assert_unreachable((LOCALHOST, PRIVATE_PORT));

    host.del(&web.attachment).unwrap();

    let rules = host.sh("exec nft list ruleset") + &host.iptables_rules().join("\n");
    assert!(!rules.contains(web.result().host_veth()), "{rules}");
    host.assert_clean();
}

fn macvlan_with_a_port() -> Attachment {
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    web_on(&Network::stacked("lan", "macvlan", 9).then(portmap))
}

fn a_macvlans_port_answers_through_the_hosts_own_macvlan_which_is_guarded(host: Host) {
    host.serve_on((LOCALHOST, PRIVATE_PORT));
    host.sh("ip link add shim link eth0 up type macvlan mode bridge
             ip address add 192.0.2.97/27 dev shim
             echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore");
    let shim = "192.0.2.97".parse().unwrap();
    let web = host.launch(macvlan_with_a_port());
    host.assert_reaches((LOCALHOST, 8080), "web");
    let mut neighbour = macvlan_with_a_port().without_runtime_config();
    neighbour.id = "neighbour".into();
    let neighbour = host.launch(neighbour);
    neighbour.container.route_localhost_via(shim);
    let attack = || {
        neighbour
            .container
            .ask_briefly(Protocol::Tcp, (LOCALHOST, PRIVATE_PORT))
    };
    attack().unwrap_err();
    assert_eq!(host.sysctl("ipv4/conf/eth0/route_localnet"), "0");

    host.del(&web.attachment).unwrap();
    host.flush_firewall();
    attack().expect("only the guard stops it");
    host.sh("exec holdfast repair");
    attack().unwrap_err();
}

#[test]
fn a_macvlans_port_opens_no_link_that_has_a_default_route() {
    let host = need!(Host::new());
    host.launch(macvlan_with_a_port());
    assert_eq!(host.sysctl("ipv4/conf/eth0/route_localnet"), "0");
}
