//! What `holdfast hand-back` makes of each kind of attachment.

use holdfast_integration::*;
use serde_json::json;

use crate::prober::{Probe, while_probing};
use crate::support::*;

#[track_caller]
fn assert_stop_clean(host: &Host, workloads: &[&Workload]) {
    for one in workloads {
        host.check(&one.attachment).unwrap();
        host.del(&one.attachment).unwrap();
    }
    host.assert_clean();
}

fn hand_back(host: &Host) -> Result<String, Missing> {
    host.put_reference_back()?;
    let said = holdfast(host, "hand-back", 0);
    host.assert_holdfast_has_left();
    Ok(said)
}

#[test]
fn nothing_changes_in_a_dry_run_or_while_our_plugins_are_installed() {
    let host = need!(Host::new());
    let _web = host.launch_cached(on_port(&network(), "web", 8080));
    host.launch_cached(on_port(&network(), "dead", 8081)).kill();
    let before = everything(&host);

    let said = holdfast(&host, "hand-back --dry-run", 0);
    assert_mentions(
        &said,
        &[
            "would hand back net/web/eth0",
            "would release net/dead/eth0",
        ],
    );
    need!(host.install_reference(&["bridge", "firewall"]));
    assert_mentions(
        &holdfast(&host, "hand-back", 1),
        &["missing: host-local, portmap"],
    );
    assert_eq!(everything(&host), before);
}

#[test]
fn a_waiting_claim_passes_check_and_gets_the_port_when_its_holder_goes() {
    for backend in Backend::ALL {
        let host = need!(Host::options().backend(backend).start());
        let oldest = on_port(&network(), "oldest", 8080).port(8081, SERVED_PORT);
        let all = [
            oldest,
            on_port(&network(), "older", 8080),
            on_port(&network(), "newest", 8080),
        ];
        let all = all.map(|one| host.launch_cached(one));
        let probes = [
            Probe::Reaches(host.outside(), (HOST_V4, 8080).into(), "newest"),
            Probe::Reaches(host.outside(), (HOST_V4, 8081).into(), "oldest"),
        ];
        need!(while_probing(&probes, || hand_back(&host)));
        for one in all.iter().rev() {
            host.outside()
                .assert_reaches((HOST_V4, 8080), &one.attachment.id);
            host.check(&one.attachment).unwrap();
            host.del(&one.attachment).unwrap();
        }
        host.assert_clean();
    }
}

#[test]
fn an_abandoned_container_does_not_get_back_the_port_that_it_lost() {
    let host = need!(Host::new());
    let _namespace = host.container("abandoned");
    host.attach(on_port(&network(), "abandoned", 8080));
    let web = host.launch_cached(on_port(&network(), "web", 8080));
    need!(hand_back(&host));
    host.del(&web.attachment).unwrap();
    host.assert_works(&host.launch(on_port(&network(), "next", 8080)));
}

#[test]
fn the_dead_are_released_but_not_what_the_reference_has_made_in_their_place() {
    for backend in [Backend::Nftables, Backend::IptablesLegacy] {
        let host = need!(Host::options().backend(backend).start());
        let [dead, renewed, succeeded] = [("dead", 8080), ("renewed", 8081), ("succeeded", 8082)]
            .map(|(id, port)| host.launch_cached(on_port(&network(), id, port)).kill());
        need!(host.put_reference_back());
        for gone in [&renewed, &succeeded] {
            host.del(&gone.without_netns()).unwrap();
        }
        let in_place_of = |gone: &Attachment, next: Attachment| {
            host.launch_cached(next.arg(&format!("IgnoreUnknown=1;IP={}", gone.added().ipv4())))
        };
        let renewed = in_place_of(&renewed, on_port(&network(), "renewed", 8081));
        let successor = in_place_of(&succeeded, on_port(&network(), "successor", 8082));

        let said = need!(hand_back(&host));
        assert_mentions(
            &said,
            &[
                "released net/dead/",
                "released net/succeeded/",
                "forgot net/renewed/",
            ],
        );
        host.assert_works(&renewed);
        host.assert_works(&successor);
        host.del(&dead.without_netns()).unwrap();
        assert_stop_clean(&host, &[&renewed, &successor]);
    }
}

#[test]
fn a_container_that_cannot_be_handed_back_keeps_all_that_it_needs() {
    let host = need!(Host::on_nftables());
    let [cut_off, unrecorded] = [("cut", 8080), ("unrecorded", 8081)].map(|(id, port)| {
        let workload = host.launch_cached(on_port(&network(), id, port));
        (workload, host.journals())
    });
    let lost = unrecorded.1.iter().find(|one| !cut_off.1.contains(one));
    host.sh(&format!("rm {}", lost.unwrap().display()));
    let (cut_off, unrecorded) = (cut_off.0, unrecorded.0);
    cut_off.container.sh("exec ip link delete eth0");
    need!(host.put_reference_back());

    assert_mentions(
        &holdfast(&host, "hand-back", 1),
        &["net/cut/eth0", "holdfast repair"],
    );
    holdfast(&host, "repair", 0);
    assert_mentions(
        &holdfast(&host, "hand-back", 1),
        &["handed back 1", "no journal"],
    );
    host.assert_works(&unrecorded);

    host.install_ours();
    holdfast(&host, "adopt", 0);
    need!(hand_back(&host));
    host.assert_works(&cut_off);
    host.assert_works(&unrecorded);
    assert_stop_clean(&host, &[&cut_off, &unrecorded]);
}

#[test]
fn a_bridge_that_no_container_uses_loses_route_localnet_with_its_guard() {
    let host = need!(Host::new());
    let gone = host.launch(Attachment::nomad("gone").port(8081, SERVED_PORT));
    host.del(&gone.attachment).unwrap();
    let web = host.launch_cached(on_port(&network(), "web", 8080));
    assert_mentions(&need!(hand_back(&host)), &["127.0.0.0/8", "through net\n"]);
    assert_eq!(host.sysctl("ipv4/conf/nomad/route_localnet"), "0");
    host.assert_works(&web);
    host.assert_works(&host.launch(Attachment::nomad("next").port(8081, SERVED_PORT)));
}

#[test]
fn a_list_with_checkpoint_works_with_it_and_without() {
    for list in [network().with_checkpoint(), network().inside_checkpoint()] {
        let host = need!(Host::new());
        let [kept, mut edited] = [("kept", 8080), ("edited", 8081)]
            .map(|(id, port)| host.launch_cached(on_port(&list, id, port)));
        assert_mentions(&need!(hand_back(&host)), &["has no checkpoint"]);
        host.assert_works(&kept);
        edited.attachment.network = network();
        assert_stop_clean(&host, &[&kept, &edited]);
    }
}

#[test]
fn a_running_watch_puts_nothing_back() {
    let host = need!(Host::new());
    let all = [("a", 8080), ("b", 8080), ("c", 8081)]
        .map(|(id, port)| host.launch_cached(on_port(&network(), id, port)));
    let watch = Watch::start(&host);
    need!(hand_back(&host));
    // It clears a stray flag at the end of each round.
    let flag = format!("/run/holdfast/flows-{}", "0".repeat(32));
    for _ in 0..2 {
        host.write(&flag, "");
        wait_until("a round of watch", || {
            host.try_sh(&format!("test ! -e {flag}")).status.success()
        });
    }
    drop(watch);
    host.assert_holdfast_has_left();
    host.outside().assert_reaches((HOST_V4, 8080), "b");
    assert_stop_clean(&host, &all.each_ref());
}

#[test]
fn two_interfaces_of_one_container_keep_each_others_rules() {
    let host = need!(Host::new());
    let network = network().set("bridge", "isGateway", true);
    let web = host.launch_cached(on_port(&network, "web", 8080));
    let second = on_port(
        &network.set("bridge", "isDefaultGateway", false),
        "web",
        8081,
    );
    let second = host.attach(second.ifname("eth1"));
    need!(hand_back(&host));
    host.assert_works(&web);
    host.outside().assert_reaches((HOST_V4, 8081), "web");
    for attachment in [&web.attachment, &second] {
        host.run(&host.call("portmap", Verb::Check, attachment))
            .unwrap();
    }
}

fn with_nftables() -> Network {
    Network::bridged("net", &["10.1.0.0/24", "fd00:1::/64"])
        .at_version("1.0.0")
        .set("bridge", "ipMasqBackend", "nftables")
        .set("portmap", "backend", "nftables")
}

#[test]
fn a_list_that_names_nftables_gets_the_back_end_that_the_installed_reference_would_use() {
    let host = need!(Host::new());
    let web = host.launch_cached(on_port(&with_nftables(), "web", 8080));
    let said = need!(hand_back(&host));
    let backend = if has_nftables(&host) {
        "nftables"
    } else {
        "iptables"
    };
    assert_mentions(
        &said,
        &[&format!("masquerade in {backend}, ports in {backend}")],
    );
    host.assert_works(&web);
    assert_stop_clean(&host, &[&web]);
}

/// Where the reference is too old for these rules, a script says that it is not, and our CHECK and DEL
/// stand in for its own.
#[test]
fn in_the_references_nftables_rules_every_client_fares_as_before() {
    let host = need!(Host::on_nftables());
    let (outside, excluded) = (host.outside(), host.neighbour("excluded", 1));
    // With it, a reply within the bridge would need no masquerade.
    host.try_sh("echo 0 > /proc/sys/net/bridge/bridge-nf-call-iptables");
    let waiting = host.launch_cached(on_port(&with_nftables(), "waiting", 8080));
    let web = host.launch_cached(on_port(&with_nftables(), "web", 8080));
    let gated = on_port(&host.excluding(&excluded, with_nftables()), "gated", 8081);
    let gated = host.launch_cached(gated.port_on(HOST_V4, 8082, SERVED_PORT));
    need!(host.put_reference_back());
    let is_recent = has_nftables(&host);
    if !is_recent {
        assert_mentions(&holdfast(&host, "hand-back --dry-run", 1), &["conditions"]);
        for name in ["bridge", "portmap"] {
            host.install_script(name, r#"echo '{"supportedVersions": ["1.1.0"]}'"#);
        }
    }

    let mut probes = vec![
        Probe::Reaches(&host, (LOCALHOST, 8080).into(), "web"),
        Probe::Reaches(outside, (HOST_V4, 8082).into(), "gated"),
    ];
    for address in [HOST_V4, HOST_V6] {
        probes.extend([
            Probe::Reaches(&excluded, (address, 8080).into(), "web"),
            Probe::Reaches(&gated.container, (address, 8080).into(), "web"),
            Probe::Reaches(outside, (address, 8081).into(), "gated"),
            Probe::IsRefused(&excluded, (address, 8081).into()),
            Probe::IsMasqueraded(&web.container, host.outside_server(address)),
        ]);
    }
    while_probing(&probes, || holdfast(&host, "hand-back", 0));
    host.assert_holdfast_has_left();
    assert!(!host.iptables_rules().concat().contains("DNAT"));
    let shared = host.sh("exec nft list chain ip cni_hostport hostports_all");
    assert_eq!(shared.matches("jump").count(), 2, "{shared}");

    if !is_recent {
        host.install_ours();
    }
    for one in [&gated, &web] {
        host.check(&one.attachment).unwrap();
        host.del(&one.attachment).unwrap();
    }
    host.assert_works(&waiting);
    host.install_ours();
    holdfast(&host, "adopt", 0);
    host.assert_works(&waiting);
    let left = host.leftovers().nftables;
    assert!(!left.concat().contains("cni_"), "{left:#?}");
}

#[test]
fn the_references_mac_filter_takes_the_place_of_ours() {
    let host = need!(Host::new());
    let network = network().set("bridge", "macspoofchk", json!(true));
    let web = host.launch_cached(on_port(&network, "web", 8080));
    need!(hand_back(&host));
    host.assert_works(&web);
    web.container
        .sh("exec ip link set eth0 address 02:00:00:00:00:09");
    host.sh("exec ip neighbour flush all");
    host.outside().assert_unreachable((HOST_V4, 8080));
    host.del(&web.attachment).unwrap();
    assert!(!host.sh("exec nft list ruleset").contains("cni-br-iface"));
}

#[test]
fn containers_keep_what_only_our_keys_gave_them() {
    for network in [network(), with_nftables()] {
        let host = need!(Host::new());
        host.drop_forwarding();
        let office = host.neighbour("office", 1);
        office.serve(SERVED_PORT);
        let network = network
            .set("bridge", "ipMasqExclude", json!([office.ipv4]))
            .set("firewall", "allowPublishedPorts", true);
        let web = host.launch_cached(on_port(&network, "web", 8080));

        assert_mentions(&need!(hand_back(&host)), &["no allowPublishedPorts"]);

        host.outside().assert_reaches((HOST_V4, 8080), "web");
        let seen_as = |server, name| web.container.assert_reaches(server, name);
        assert_eq!(
            seen_as((office.ipv4, SERVED_PORT).into(), "office"),
            web.result().ipv4()
        );
        assert_eq!(seen_as(host.outside_server(HOST_V4), "outside"), HOST_V4);
        host.del(&web.attachment).unwrap();
        holdfast(&host, "hand-back", 0);
        host.sh("exec ip link delete office");
        host.assert_clean();
    }
}
