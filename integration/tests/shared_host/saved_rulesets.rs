//! What `nft list ruleset` prints loads again, as it must on a host that saves its firewall so.

use holdfast_integration::*;

use crate::support::*;

fn save_and_load(host: &Host) {
    let saved = host.sh("exec nft list ruleset");
    host.load_nftables(&format!("flush ruleset\n{saved}"));
}

#[test]
fn our_own_tables_survive() {
    let host = &need!(Host::on_nftables());
    let gated = Gated::launch(host);

    save_and_load(host);

    assert_others_start_and_del_leaves_nothing(host, &gated);
}

/// `nft` rewords iptables' rules, and not always rightly. Debian 13's refuses to load them, and so
/// changes nothing.
#[test]
fn iptables_rules_are_whole_again_after_a_repair() {
    let host = &need!(Host::options().debian(Debian::V12).start());
    let gated = Gated::launch(host);

    save_and_load(host);

    gated.assert_shut("after nft has loaded its own listing");
    host.sh("exec holdfast repair");
    assert_others_start_and_del_leaves_nothing(host, &gated);
}

#[track_caller]
fn assert_others_start_and_del_leaves_nothing(host: &Host, gated: &Gated) {
    gated.assert_works(host);
    host.check_only(&gated.web.attachment).unwrap();
    let later = host.launch(Attachment::new(&dual_stack(), "later").port(9090, SERVED_PORT));
    host.assert_works(&later);

    for workload in [&gated.web, &later] {
        host.del(&workload.attachment).unwrap();
    }
    // Unlike `iptables-save`, this shows rules that nft has rewritten in its own way.
    let left = host.sh("exec nft list ruleset");
    for address in gated.web.result().addresses() {
        assert!(!left.contains(&address.to_string()), "{left}");
    }
}

/// Loads a ruleset from before one of two containers left. Returns the other, and the address of
/// the one that left.
fn load_rules_of_one_that_left(host: &Host) -> (Workload, String) {
    let launch = |(id, port)| host.launch(Attachment::new(&ipv4(), id).port(port, SERVED_PORT));
    let [stays, leaves] = [("stays", 8080), ("leaves", 8081)].map(launch);
    if !host.uses_iptables() {
        // Comments that iptables has written are lost when `nft` saves them.
        host.sh("iptables-save > /run/saved; iptables-restore /run/saved");
    }
    let saved = host.sh("exec nft list ruleset");
    host.del(&leaves.attachment).unwrap();
    host.load_nftables(&format!("flush ruleset\n{saved}"));
    (stays, leaves.result().ipv4().to_string())
}

#[test]
fn repair_removes_the_rules_of_a_container_that_has_gone() {
    for host in [need!(Host::new()), need!(Host::on_nftables())] {
        let (stays, address) = load_rules_of_one_that_left(&host);

        host.sh("exec holdfast repair");

        let left = host.sh("exec nft list ruleset");
        assert!(!left.contains(&address), "{left}");
        host.check_only(&stays.attachment).unwrap();
    }
}

#[test]
fn repair_keeps_the_nameless_rules_of_a_container_whose_journal_is_lost() {
    let host = need!(Host::on_nftables());
    let (stays, _) = load_rules_of_one_that_left(&host);
    host.sh("exec rm -r /var/lib/cni/holdfast");

    host.sh("exec holdfast repair");

    let left = host.sh("exec nft list chain ip filter CNI-FORWARD");
    assert!(left.contains(&stays.result().ipv4().to_string()), "{left}");
}
