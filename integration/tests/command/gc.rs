//! `gc` releases what the dead hold, and nothing else unless it is forced.

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(
    gc_releases_the_dead_and_leaves_the_living,
    gc_finds_the_dead_whose_journals_are_lost,
    a_live_attachment_goes_only_by_its_id_and_by_force,
);

fn gc_releases_the_dead_and_leaves_the_living(host: Host) {
    let web = launch(&host, "web", 8080);
    let held = host.leftovers();
    launch(&host, "gone", 9090).kill();

    assert_eq!(
        holdfast(&host, "gc --dry-run"),
        "would release net/gone/eth0: 10.1.0.3\nwould release 1 attachment\n"
    );
    assert_eq!(
        holdfast(&host, "gc"),
        "released net/gone/eth0: 10.1.0.3\nreleased 1 attachment\n"
    );
    assert_eq!(host.leftovers(), held);
    host.assert_works(&web);
    assert_mentions(&holdfast(&host, "log gone"), &["reclaim", "holdfast gc"]);
}

fn gc_finds_the_dead_whose_journals_are_lost(host: Host) {
    let web = launch(&host, "web", 8080);
    launch(&host, "gone", 9090).kill();
    host.launch(Attachment::nomad("job").port(9091, 80)).kill();
    host.sh(&format!("rm -r {STATE_DIR}"));

    holdfast(&host, "gc");
    host.assert_works(&web);
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

fn a_live_attachment_goes_only_by_its_id_and_by_force(host: Host) {
    let web = launch(&host, "web", 8080);
    assert_mentions(&refusal(&host, "gc web"), &["--force"]);
    host.assert_works(&web);
    holdfast(&host, "gc web --force");
    host.assert_clean();
    host.del(&web.attachment).unwrap();
}

#[test]
fn a_container_that_has_only_lost_its_veth_is_not_dead() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    web.container.sh("ip link delete eth0");
    assert_eq!(listed(&host, "ls")[0]["state"], "cut-off");
    assert_eq!(holdfast(&host, "gc"), "released 0 attachments\n");
    holdfast(&host, "repair");
    host.assert_works(&web);
}

#[test]
fn gc_after_a_reboot_releases_what_did_not_come_back_wherever_its_leases_are() {
    let mut host = need!(Host::new());
    let network = ipv4().set("bridge", "ipam.dataDir", "/var/lib/cni/elsewhere");
    host.launch(Attachment::new(&network, "web").port(8080, 80));
    host.reboot();
    holdfast(&host, "gc");
    host.assert_clean();
}

#[test]
fn gc_removes_what_run_has_of_networks_that_have_gone() {
    let host = need!(Host::new());
    let web = launch(&host, "web", 8080);
    let entries = || host.sh("find /run/holdfast | sort");
    holdfast(&host, "gc");
    let before = entries();
    for number in 2..5 {
        let network = Network::bridged(&format!("net{number}"), &[&format!("10.{number}.0.0/24")]);
        let passing = host.launch(Attachment::new(&network, &format!("on{number}")));
        host.del(&passing.attachment).unwrap();
    }

    holdfast(&host, "gc");

    assert_eq!(entries(), before);
    host.check_only(&web.attachment).unwrap();
}
