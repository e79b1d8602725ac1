//! Lists that are edited between two ADDs, and lists that have a plugin twice.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::lists::*;

/// After a repeated ADD with `edited`, a container has just what a first ADD would have given it.
#[track_caller]
fn assert_add_follows_the_edit(original: &Network, edited: &Network) {
    let host = need!(Host::new());
    let mut web = host.launch(web_on(edited));
    let outfit = host.outfit_of(&web.container);
    host.attach(web_on(original));
    assert_ne!(host.outfit_of(&web.container), outfit);

    web.attachment = host.attach(web_on(edited));

    assert_has(&host, &web, &outfit);
    host.del(&web.attachment).unwrap();
    assert_gone(&host, &web.container);
}

fn routing_to(network: Network, destination: &str) -> Network {
    network.set("bridge", "ipam.routes", json!([{"dst": destination}]))
}

#[test]
fn routes_that_the_list_has_dropped_go() {
    for network in [bridge(), bridge().routed_by_source()] {
        let [original, edited] =
            ["10.8.0.0/16", "10.9.0.0/16"].map(|to| routing_to(network.clone(), to));
        assert_add_follows_the_edit(&original, &edited);
    }
}

#[test]
fn a_limit_and_an_mtu_that_the_list_has_dropped_go() {
    let list = |tuning: Value, bandwidth: Value| bridge().then(tuning).then(bandwidth);
    let original = list(
        json!({"type": "tuning", "mtu": 1400, "promisc": true}),
        json!({"type": "bandwidth", "ingressRate": 8_000_000, "ingressBurst": 800_000,
               "egressRate": 8_000_000, "egressBurst": 800_000}),
    );
    let edited = list(
        json!({"type": "tuning", "promisc": true}),
        json!({"type": "bandwidth"}),
    );
    assert_add_follows_the_edit(&original, &edited);
    assert_add_follows_the_edit(&original.inside_checkpoint(), &bridge().inside_checkpoint());
}

#[test]
fn portmap_may_stand_twice_in_a_list() {
    let mappings = ["tcp", "udp"].map(
        |protocol| json!({"hostPort": 9090, "containerPort": SERVED_PORT, "protocol": protocol}),
    );
    let twice =
        bridge().then(json!({"type": "portmap", "runtimeConfig": {"portMappings": mappings}}));
    for (backend, network) in [
        (Backend::Nftables, twice.clone()),
        (Backend::IptablesNft, twice.inside_checkpoint()),
    ] {
        let host = need!(Host::options().backend(backend).start());
        let web = host.launch(web_on(&network));
        let cures: [&dyn Fn(); 3] = [&|| (), &|| drop(host.attach(web_on(&network))), &|| {
            host.flush_firewall();
            host.sh("exec holdfast repair");
        }];
        for cure in cures {
            cure();
            host.check_only(&web.attachment).unwrap();
            for port in [8080, 9090] {
                host.outside().assert_reaches((HOST_V4, port), "web");
            }
        }
        host.del(&web.attachment).unwrap();
        assert_gone(&host, &web.container);
    }
}

#[test]
fn a_second_bridge_in_a_list_is_refused() {
    let host = need!(Host::new());
    let ipam = json!({"type": "host-local", "subnet": "10.2.0.0/24"});
    let network = bridge().then(json!({"type": "bridge", "bridge": "second", "ipam": ipam}));
    assert_refused(&host, &network, &["eth0", "already exists"]);
}

#[test]
fn a_network_that_is_repaired_beside_a_new_one_gets_a_table_of_its_own() {
    let host = need!(Host::new());
    let lan = Network::stacked("lan", "macvlan", 1).routed_by_source();
    let mut web = host.launch(web_on(&bridge().routed_by_source()));
    let second = host.attach(Attachment::new(&lan, "web").ifname("eth1"));
    web.container = web.container.replace();
    web.container.serve(SERVED_PORT);
    host.del(&second).unwrap();

    let second = host.attach(second.without_prev_result());
    host.check_and_repair(&web.attachment).unwrap();

    let rules = web.container.ip("rule show");
    let own = Vec::from_iter(rules.iter().filter(|rule| rule["src"] != "all"));
    assert!(
        own.len() == 2 && own[0]["table"] != own[1]["table"],
        "{own:?}"
    );
    assert_has_traffic(&host, &web);
    (host.outside()).assert_reaches((second.added().ipv4(), SERVED_PORT), "web");
    host.check_only(&web.attachment).unwrap();
    host.check_only(&second).unwrap();
}

#[test]
fn a_sysctl_that_the_kernel_rounds_is_no_difference() {
    const SYSCTL: &str = "ipv4/neigh/eth0/retrans_time_ms";
    let host = need!(Host::new());
    let sysctl = json!({"net.ipv4.neigh.eth0.retrans_time_ms": "1001"});
    let web = host.launch(web_on(
        &bridge().then(json!({"type": "tuning", "sysctl": sysctl})),
    ));

    host.check_only(&web.attachment).unwrap();

    assert_restores(&host, &web, &["retrans_time_ms"], || {
        web.container.set_sysctl(SYSCTL, "2000")
    });
}

#[test]
fn an_add_that_cannot_write_its_result_takes_its_work_back() {
    for (plugin, network) in [
        ("bridge", bridge()),
        ("checkpoint", bridge().inside_checkpoint()),
    ] {
        let host = need!(Host::new());
        let container = host.container("web");
        let mut shell = host.command("sh");
        shell.args(["-c", "exec \"$0\" > /dev/full"]);

        let call = host.call(plugin, Verb::Add, &web_on(&network));
        let output = host.enter(|| call.output_under(shell));

        assert!(!output.status.success());
        assert_gone(&host, &container);
    }
}
