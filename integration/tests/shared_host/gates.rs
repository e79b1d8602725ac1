//! A port whose conditions are lost stays shut until they are back.

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(the_loss_of_no_single_part_opens_a_port);

/// Does the damage, and then an ADD, which puts back the shared rules but not the container's.
#[track_caller]
fn assert_stays_shut(host: &Host, gated: &Gated, damage: &str) {
    host.sh(damage);
    gated.assert_shut(&format!("after `{damage}`"));

    let other = host.launch(Attachment::new(&dual_stack(), "other").port(9090, SERVED_PORT));
    gated.assert_shut(&format!("after `{damage}` and another ADD"));

    host.del(&other.attachment).unwrap();
    other.kill();
    host.check_and_repair(&gated.web.attachment).expect(damage);
    gated.assert_works(host);
}

#[test]
fn a_flushed_table_opens_no_port() {
    let host = need!(Host::on_nftables());
    let gated = Gated::launch(&host);
    for family in ["ip", "ip6"] {
        assert_stays_shut(&host, &gated, &format!("nft flush table {family} holdfast"));
    }
}

fn the_loss_of_no_single_part_opens_a_port(host: Host) {
    let gated = Gated::launch(&host);
    for breakage in Breakage::of_rules(&host) {
        assert_stays_shut(&host, &gated, &breakage.script);
    }
}
