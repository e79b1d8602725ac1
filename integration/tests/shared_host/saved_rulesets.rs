//! What `nft list ruleset` prints loads again, as it must on a host that saves its firewall so.

use holdfast_integration::*;

use crate::support::*;

#[track_caller]
fn assert_survives_saving_and_loading(host: &Host) {
    let gated = Gated::launch(host);
    let saved = host.sh("exec nft list ruleset");

    host.load_nftables(&format!("flush ruleset\n{saved}"));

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

#[test]
fn with_a_current_nft() {
    assert_survives_saving_and_loading(&need!(Host::new()));
}

#[test]
fn with_debian_11s_nft() {
    let host = need!(Host::new());
    need!(install_debian_11_firewall(&host, BIN_DIR));
    let version = host.sh("exec nft --version");
    assert!(version.contains("v0.9.8"), "{version}");
    assert_survives_saving_and_loading(&host);
}

/// Loads a ruleset from before one of two containers left. Returns the other, and the address of
/// the one that left.
fn load_rules_of_one_that_left(host: &Host) -> (Workload, String) {
    let [stays, leaves] = ["stays", "leaves"].map(|id| host.launch(Attachment::new(&ipv4(), id)));
    let saved = host.sh("exec nft list ruleset");
    host.del(&leaves.attachment).unwrap();
    host.load_nftables(&format!("flush ruleset\n{saved}"));
    (stays, leaves.result().ipv4().to_string())
}

#[test]
fn repair_removes_the_nameless_rules_of_a_container_that_has_gone() {
    let host = need!(Host::new());
    let (stays, address) = load_rules_of_one_that_left(&host);

    host.sh("exec holdfast repair");

    let left = host.sh("exec nft list ruleset");
    assert!(!left.contains(&address), "{left}");
    host.check_only(&stays.attachment).unwrap();
}

#[test]
fn repair_keeps_the_nameless_rules_of_a_container_whose_journal_is_lost() {
    let host = need!(Host::new());
    let (stays, _) = load_rules_of_one_that_left(&host);
    host.sh("exec rm -r /var/lib/cni/holdfast");

    host.sh("exec holdfast repair");

    let left = host.sh("exec nft list chain ip filter CNI-FORWARD");
    assert!(left.contains(&stays.result().ipv4().to_string()), "{left}");
}
