//! A scheduler's newest live claim holds a host port. The others wait, and get it back.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

on_each_backend!(
    a_port_comes_back_when_the_container_that_took_it_is_deleted,
    a_port_comes_back_on_a_del_that_is_told_nothing,
    a_port_comes_back_when_gc_finds_its_holder_dead,
    a_port_stays_with_its_holder_when_an_add_fails_for_its_mark_chain,
    a_port_stays_with_its_holder_when_an_add_fails_for_its_conditions,
    a_port_comes_back_when_a_later_plugin_inside_checkpoint_fails,
    a_port_does_not_come_back_to_an_abandoned_namespace,
    a_port_goes_to_the_newest_claim_that_is_neither_dead_nor_abandoned,
    a_port_comes_back_with_its_conditions,
    a_host_ip_mapping_comes_back_beside_a_wildcard,
    udp_flows_follow_a_port_that_comes_back,
    a_ruleset_saved_earlier_does_not_decide_who_holds_a_port,
    a_ruleset_saved_earlier_does_not_keep_a_port_from_coming_back,
    a_ruleset_saved_earlier_does_not_reopen_a_port_that_was_given_up,
);

fn publishing(network: &Network, id: &str) -> Attachment {
    crate::support::publishing(network, id).scheduled()
}

fn launch(host: &Host, id: &str) -> Workload {
    host.launch(publishing(&dual_stack(), id))
}

/// A namespace that stays mounted, with no process and no socket in it.
fn abandon(host: &Host, id: &str) -> Attachment {
    host.container(id);
    host.attach(publishing(&dual_stack(), id))
}

/// The host ports that `ls` shows as displaced.
fn displaced(host: &Host, id: &str) -> Vec<u64> {
    let attachment = listed(host, id);
    let ports = attachment["ports"].as_array().unwrap().iter();
    let lost = ports.filter(|port| port["displaced"] == true);
    let mut lost: Vec<_> = lost.filter_map(|port| port["host_port"].as_u64()).collect();
    lost.dedup();
    lost
}

#[track_caller]
fn assert_holds(host: &Host, workload: &Workload) {
    host.assert_works(workload);
    host.check_only(&workload.attachment).unwrap();
    assert_eq!(displaced(host, &workload.attachment.id), [0; 0]);
}

#[track_caller]
fn assert_waits(host: &Host, workload: &Workload, holder: &str) {
    let error = host.check_only(&workload.attachment).unwrap_err();
    error.assert_mentions(&["8080", holder]);
    assert_eq!(displaced(host, &workload.attachment.id), [8080]);
}

fn a_port_comes_back_when_the_container_that_took_it_is_deleted(host: Host) {
    let elder = launch(&host, "elder");
    let usurper = launch(&host, "usurper");
    assert_holds(&host, &usurper);
    assert_waits(&host, &elder, "usurper");

    host.del(&usurper.attachment).unwrap();

    assert_holds(&host, &elder);
    host.del(&elder.attachment).unwrap();
    host.assert_clean();
}

fn a_port_comes_back_on_a_del_that_is_told_nothing(host: Host) {
    let elder = launch(&host, "elder");
    let usurper = launch(&host, "usurper").kill();
    host.del(&usurper.bare()).unwrap();
    assert_holds(&host, &elder);
}

fn a_port_comes_back_when_gc_finds_its_holder_dead(host: Host) {
    let elder = launch(&host, "elder");
    launch(&host, "usurper").kill();
    host.sh("exec holdfast gc");
    assert_holds(&host, &elder);
}

#[test]
fn a_port_comes_back_when_the_runtimes_gc_does_not_list_its_holder() {
    let host = need!(Host::new());
    let elder = launch(&host, "elder");
    let _usurper = launch(&host, "usurper");
    let network = dual_stack().at_version("1.1.0");
    host.gc(&network, Some(&[&elder.attachment])).unwrap();
    assert_holds(&host, &elder);
}

#[test]
fn repair_takes_a_port_back_from_a_holder_that_has_died() {
    let host = need!(Host::new());
    let elder = launch(&host, "elder");

    launch(&host, "first").kill();
    host.sh("exec holdfast repair");
    assert_holds(&host, &elder);

    launch(&host, "second").kill();
    host.check_and_repair(&elder.attachment).unwrap();
    assert_holds(&host, &elder);
}

#[test]
fn watch_gives_a_port_back_when_its_holder_dies() {
    let host = need!(Host::new());
    let elder = launch(&host, "elder");
    let usurper = launch(&host, "usurper");
    let _watch = watch(&host);

    usurper.kill();

    wait_until("the port to come back", || {
        host.check_only(&elder.attachment).is_ok()
    });
    host.assert_works(&elder);
}

#[test]
fn a_port_comes_back_between_back_ends() {
    let host = need!(Host::new());
    let on = |backend| publishing(&dual_stack().set("portmap", "backend", backend), backend);
    for (first, second) in [("nftables", "iptables"), ("iptables", "nftables")] {
        let (elder, usurper) = (host.launch(on(first)), host.launch(on(second)));
        assert_holds(&host, &usurper);
        host.del(&usurper.kill()).unwrap();
        assert_holds(&host, &elder);
        host.del(&elder.kill()).unwrap();
        host.assert_clean();
    }
}

/// Asserts that an ADD on `network` fails, and costs the holder nothing, before or after its DEL.
#[track_caller]
fn assert_failure_is_harmless(host: &Host, network: &Network) {
    let elder = launch(host, "elder");
    let container = host.container("failing");
    container.serve(SERVED_PORT);
    let mut failing = publishing(network, "failing");

    host.add(&mut failing).unwrap_err();
    assert_holds(host, &elder);

    host.del(&failing).unwrap();
    assert_holds(host, &elder);
}

fn a_port_stays_with_its_holder_when_an_add_fails_for_its_mark_chain(host: Host) {
    let network = dual_stack().set("portmap", "externalSetMarkChain", "NO-SUCH-CHAIN");
    assert_failure_is_harmless(&host, &network);
}

fn a_port_stays_with_its_holder_when_an_add_fails_for_its_conditions(host: Host) {
    let nonsense = if host.uses_iptables() {
        json!(["-m", "nonsense"])
    } else {
        json!(["ip6", "nonsense"])
    };
    assert_failure_is_harmless(
        &host,
        &dual_stack().set("portmap", "conditionsV6", nonsense),
    );
}

fn a_port_comes_back_when_a_later_plugin_inside_checkpoint_fails(host: Host) {
    let script = format!("[ $CNI_COMMAND = DEL ] || {}", failure("out of order"));
    host.install_script("broken", &script);
    let network = dual_stack().then(json!({"type": "broken"}));
    assert_failure_is_harmless(&host, &network.inside_checkpoint());
}

fn a_port_does_not_come_back_to_an_abandoned_namespace(host: Host) {
    abandon(&host, "abandoned");
    host.del(&launch(&host, "usurper").attachment).unwrap();

    host.serve(8080);

    for address in [HOST_V4, HOST_V6] {
        host.outside().assert_reaches((address, 8080), "host");
    }
    host.try_sh("exec holdfast repair");
    host.outside().assert_reaches((HOST_V4, 8080), "host");
}

fn a_port_goes_to_the_newest_claim_that_is_neither_dead_nor_abandoned(host: Host) {
    let [oldest, older, dead] = ["oldest", "older", "dead"].map(|id| launch(&host, id));
    abandon(&host, "abandoned");
    let newest = launch(&host, "newest");
    assert_waits(&host, &oldest, "newest");
    dead.kill();

    host.del(&newest.attachment).unwrap();
    assert_holds(&host, &older);
    assert_waits(&host, &oldest, "older");

    host.del(&older.attachment).unwrap();
    assert_holds(&host, &oldest);
}

#[test]
fn the_del_of_a_waiting_claim_leaves_the_others_in_their_order() {
    let host = need!(Host::new());
    let [oldest, middle, newest] = ["oldest", "middle", "newest"].map(|id| launch(&host, id));

    host.del(&middle.attachment).unwrap();
    assert_holds(&host, &newest);
    assert_waits(&host, &oldest, "newest");

    host.del(&newest.attachment).unwrap();
    assert_holds(&host, &oldest);
}

#[test]
fn each_port_of_a_holder_goes_back_to_its_own_claim() {
    let host = need!(Host::new());
    let one = host.launch(publishing(&dual_stack(), "one").port(8082, SERVED_PORT));
    let two = host.launch(
        Attachment::new(&elsewhere(), "two")
            .scheduled()
            .port(8081, SERVED_PORT),
    );
    let both = host.launch(publishing(&dual_stack(), "both").port(8081, SERVED_PORT));
    assert_waits(&host, &one, "both");
    host.outside().assert_reaches((HOST_V4, 8082), "one");

    host.del(&both.attachment).unwrap();

    assert_holds(&host, &one);
    assert_holds(&host, &two);
}

#[test]
fn a_port_comes_back_although_the_firewall_was_flushed_meanwhile() {
    let host = need!(Host::new());
    let [elder, usurper] = ["elder", "usurper"].map(|id| launch(&host, id));
    host.flush_firewall();

    host.del(&usurper.attachment).unwrap();
    host.check_and_repair(&elder.attachment).unwrap();

    assert_holds(&host, &elder);
}

fn a_port_comes_back_with_its_conditions(host: Host) {
    let excluded = host.neighbour("excluded", 1);
    let gated = host.launch(publishing(
        &host.excluding(&excluded, dual_stack()),
        "gated",
    ));
    let usurper = launch(&host, "usurper");
    excluded.assert_reaches((HOST_V4, 8080), "usurper");

    host.del(&usurper.attachment).unwrap();

    assert_holds(&host, &gated);
    for address in [HOST_V4, HOST_V6] {
        excluded.assert_unreachable((address, 8080));
    }
}

fn a_host_ip_mapping_comes_back_beside_a_wildcard(host: Host) {
    let exact = |id| {
        Attachment::new(&dual_stack(), id)
            .scheduled()
            .port_on(HOST_V4, 8080, SERVED_PORT)
    };
    let [elder, usurper] = ["elder", "usurper"].map(|id| host.launch(exact(id)));
    let _wildcard = launch(&host, "wildcard");

    host.del(&usurper.attachment).unwrap();

    host.outside().assert_reaches((HOST_V4, 8080), "elder");
    host.outside().assert_reaches((HOST_V6, 8080), "wildcard");
    host.check_only(&elder.attachment).unwrap();
}

fn udp_flows_follow_a_port_that_comes_back(host: Host) {
    let _elder = launch(&host, "elder");
    let flows =
        [HOST_V4, HOST_V6].map(|to| host.outside().connect(Protocol::Udp, (to, 8080)).unwrap());
    let assert_all_reach = |server: &str| {
        for flow in &flows {
            let answer = flow.ask().map(|answer| answer.server);
            assert_eq!(answer.map_err(|error| error.kind()), Ok(server.to_owned()));
        }
    };
    assert_all_reach("elder");

    let deleted = launch(&host, "deleted");
    assert_all_reach("deleted");
    host.del(&deleted.attachment).unwrap();
    assert_all_reach("elder");

    let dying = launch(&host, "dying");
    assert_all_reach("dying");
    dying.kill();
    host.sh("exec holdfast gc");
    assert_all_reach("elder");
}

/// Saves the firewall as such a host's boot scripts would, and returns the script that loads it.
fn save_ruleset(host: &Host) -> &'static str {
    if host.uses_iptables() {
        host.sh("iptables-save > /run/v4; ip6tables-save > /run/v6");
        "iptables-restore /run/v4; ip6tables-restore /run/v6"
    } else {
        host.sh("{ echo flush ruleset; nft list ruleset; } > /run/nftables");
        "exec nft --file /run/nftables"
    }
}

fn a_ruleset_saved_earlier_does_not_decide_who_holds_a_port(host: Host) {
    let elder = launch(&host, "elder");
    let load_saved_ruleset = save_ruleset(&host);
    let newest = launch(&host, "newest");

    host.sh(load_saved_ruleset);
    // It may exit with 1 for the claim that waits.
    host.try_sh("exec holdfast repair");
    assert_holds(&host, &newest);
    assert_waits(&host, &elder, "newest");

    // The elder is first to ask, and finds its own rules in place.
    host.sh(load_saved_ruleset);
    let error = host.check_and_repair(&elder.attachment).unwrap_err();
    error.assert_mentions(&["8080", "newest"]);
    host.check_and_repair(&newest.attachment).unwrap();
    assert_holds(&host, &newest);
}

fn a_ruleset_saved_earlier_does_not_keep_a_port_from_coming_back(host: Host) {
    let [elder, usurper] = ["elder", "usurper"].map(|id| launch(&host, id));
    let load_saved_ruleset = save_ruleset(&host);
    host.del(&usurper.attachment).unwrap();
    host.sh(load_saved_ruleset);

    host.sh("exec holdfast repair");

    assert_holds(&host, &elder);
}

fn a_ruleset_saved_earlier_does_not_reopen_a_port_that_was_given_up(host: Host) {
    let web = |network| Attachment::new(&network, "web");
    let fewer_ports = web(dual_stack()).port(9090, SERVED_PORT);
    let fewer_addresses = web(dual_stack()).port_on(HOST_V4, 8080, SERVED_PORT);
    let fewer_families = web(ipv4()).port(8080, SERVED_PORT).port(9090, SERVED_PORT);
    for later in [fewer_addresses, fewer_ports, fewer_families] {
        let both = web(dual_stack()).port(8080, SERVED_PORT);
        let earlier = host.launch(both.port(9090, SERVED_PORT));
        let load_saved_ruleset = save_ruleset(&host);
        earlier.kill();
        let later = host.launch(later);
        let is_shut = || host.check_only(&later.attachment).is_ok();
        let assert_shut = || {
            host.outside().assert_unreachable((HOST_V6, 8080));
            assert_holds(&host, &later);
        };

        host.sh(load_saved_ruleset);
        host.sh("exec holdfast repair");
        assert_shut();

        host.sh(load_saved_ruleset);
        let error = host.check_only(&later.attachment).unwrap_err();
        error.assert_mentions(&["[::]:8080"]);
        let daemon = watch(&host);
        wait_until("the port to be shut", is_shut);
        assert_shut();
        drop(daemon);

        host.del(&later.attachment).unwrap();
        host.assert_clean();
        later.kill();
    }
}
