//! `watch` heals what breaks, revives nothing, and otherwise stays out of the way.

use std::thread;
use std::time::Duration;

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(
    each_flush_heals_by_itself,
    a_single_deleted_rule_comes_back,
    a_del_that_races_a_repair_leaves_nothing
);

fn each_flush_heals_by_itself(host: Host) {
    let before = launch(&host, "before", 8081);
    let watch = Background::watch(&host);
    let after = host.launch(Attachment::nomad("after").port(8082, 80));
    for _ in 0..3 {
        host.flush_firewall();
        wait_to_heal(&host, &before);
        wait_to_heal(&host, &after);
    }
    assert_mentions(
        &watch.output(),
        &["repaired net/before/eth0", "repaired nomad/after/eth0"],
    );
}

fn a_single_deleted_rule_comes_back(host: Host) {
    let web = launch(&host, "web", 8080);
    let _watch = Background::watch(&host);
    host.sh("iptables -D FORWARD 1");
    wait_to_heal(&host, &web);
}

#[test]
fn what_broke_while_it_was_down_heals_when_it_starts() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    drop(Background::watch(&host));
    host.assert_works(&web);
    host.flush_firewall();
    let _watch = Background::watch(&host);
    wait_to_heal(&host, &web);
}

#[test]
fn lost_links_addresses_and_elements_heal_on_their_events() {
    let host = need!(Host::on_nftables());
    let web = launch(&host, "web", 8080);
    let _watch = Background::watch(&host);
    let veth = web.result().host_veth();
    let mut scripts: Vec<_> = Breakage::of_rules(&host)
        .into_iter()
        .map(|one| one.script)
        .collect();
    scripts.retain(|script| script.starts_with("nft flush map"));
    scripts.truncate(1);
    assert_eq!(scripts.len(), 1);
    scripts.extend([
        format!("ip link delete {veth}"),
        "ip link delete net".into(),
        "ip address flush dev net scope global".into(),
    ]);
    for script in scripts {
        host.sh(&script);
        wait_to_heal(&host, &web);
    }
}

#[test]
fn the_periodic_look_mends_what_no_event_announces_and_tends_the_dead() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let watch = Background::start(&host, &["watch", "--interval", "1"]);
    watch.wait_to_sleep();
    launch(&host, "gone", 9090).kill();
    wait_until("the rules of the dead to go", || {
        !format!("{:?}", host.leftovers().nftables).contains("9090")
    });
    assert_eq!(host.leases().len(), 2);

    host.sh("rm /var/lib/cni/networks/net/10.1.0.2");
    wait_to_heal(&host, &web);
}

#[test]
fn a_del_that_has_begun_is_not_undone() {
    let host = need!(Host::new());
    let (leaving, staying) = (
        launch(&host, "leaving", 9090),
        launch(&host, "staying", 8080),
    );
    let _watch = Background::watch(&host);
    host.run(&host.call("portmap", Verb::Del, &leaving.attachment))
        .unwrap();
    host.flush_firewall();
    wait_to_heal(&host, &staying);
    assert!(!format!("{:?}", host.leftovers().nftables).contains("leaving"));
}

/// Each DEL meets a fresh `watch` that has its attachment to repair, at another point of that
/// repair.
fn a_del_that_races_a_repair_leaves_nothing(host: Host) {
    let bystander = launch(&host, "bystander", 8080);
    let held = host.leftovers();
    for round in 0..12 {
        let web = launch(&host, &format!("web{round}"), 9090);
        host.flush_firewall();
        web.container.sh("ip link delete eth0");
        let watch = Background::start(&host, &["watch"]);
        watch.wait_to_say("watching");
        thread::sleep(Duration::from_millis(round * round));
        host.del(&web.attachment).unwrap();

        wait_to_heal(&host, &bystander);
        watch.wait_to_sleep();
        assert_eq!(host.leftovers(), held);
        assert!(web.container.link("eth0").is_none());
    }
}

#[test]
fn containers_that_come_and_go_are_not_taken_for_broken() {
    let host = need!(Host::new());
    let watch = Background::start(&host, &["watch", "--interval", "1"]);
    thread::scope(|scope| {
        for lane in 0..4 {
            let host = &host;
            scope.spawn(move || {
                for round in 0..15 {
                    let web = launch(host, &format!("c{lane}-{round}"), 8000 + lane);
                    host.del(&web.attachment).unwrap();
                }
            });
        }
    });
    assert_eq!(watch.output().lines().count(), 1, "{}", watch.output());
    host.assert_clean();
}

#[test]
fn it_backs_off_while_something_undoes_its_work_and_heals_afterwards() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let watch = Background::watch(&host);
    wait_until("watch to back off", || {
        host.sh("exec nft flush ruleset");
        watch.output().contains("keeps undoing")
    });
    wait_to_heal(&host, &web);
}

#[test]
fn one_that_cannot_be_repaired_is_reported_once_and_holds_nobody_up() {
    let host = need!(Host::new());
    let (fine, stuck) = (launch(&host, "fine", 8081), launch(&host, "stuck", 8082));
    stuck
        .container
        .sh("ip link delete eth0; ip link add eth0 type bridge");
    let watch = Background::watch(&host);
    for _ in 0..2 {
        host.flush_firewall();
        wait_to_heal(&host, &fine);
    }
    assert_eq!(
        watch
            .output()
            .matches("cannot repair net/stuck/eth0")
            .count(),
        1
    );
    stuck.container.sh("ip link delete eth0");
    wait_to_heal(&host, &stuck);
}

#[test]
fn on_a_quiet_host_it_sleeps_and_holds_little_memory_and_no_namespace() {
    let host = need!(Host::new());
    let mut workloads: Vec<_> = (0..20)
        .map(|n| launch(&host, &format!("c{n}"), 8000 + n))
        .collect();
    let watch = Background::watch(&host);
    let status = |field| watch.status(field);
    // The links' last announcements may still wake it, but a poll would wake it in every window.
    wait_until("two seconds without a wake-up", || {
        let before = status("voluntary_ctxt_switches:");
        thread::sleep(Duration::from_secs(2));
        status("voluntary_ctxt_switches:") == before
    });
    assert!(status("RssAnon:") < 5_000, "{} kB", status("RssAnon:"));
    // This waits for the veth to go, which it would not if the namespace were held open.
    workloads.pop().unwrap().kill();
}

#[test]
fn it_becomes_the_release_that_is_installed_over_it() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let command = format!("{BIN_DIR}/holdfast");
    let install = format!("cp -L {command} {command}.new; mv {command}.new {command}");
    host.sh(&install);
    let watch = Background::watch(&host);

    host.sh(&install);
    host.flush_firewall();

    wait_to_heal(&host, &web);
    assert_mentions(&watch.output(), &["has been replaced"]);
    assert_eq!(watch.output().matches("watching").count(), 2);
}

#[test]
fn once_its_file_has_been_removed_it_stops_and_changes_nothing() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let command = format!("{BIN_DIR}/holdfast");
    host.sh(&format!(
        "cp -L {command} {command}.new; mv {command}.new {command}"
    ));
    let watch = Background::watch(&host);

    host.sh(&format!("exec rm {command}"));
    host.flush_firewall();

    assert_mentions(&watch.wait_to_fail(), &["has been removed"]);
    host.check_only(&web.attachment).unwrap_err();
}
