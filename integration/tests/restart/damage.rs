//! Losing the journal or the leases costs memory, and never a live container's network.

use holdfast_integration::*;

use crate::{Identity, dual_stack, five_addresses, one_address};

const JOURNALS: &str = "/var/lib/cni/holdfast/attachments/*";
const LEASES: &str = "/var/lib/cni/networks/net/10.*";

on_each_backend!(
    del_frees_everything_whatever_state_is_lost,
    del_succeeds_after_the_firewall_was_flushed,
    lost_state_takes_nothing_from_the_living,
    repair_mends_a_flush_whatever_state_is_lost,
);

fn losses() -> [String; 7] {
    [
        format!("rm {JOURNALS}"),
        format!("truncate -s 0 {JOURNALS}"),
        format!("truncate -s -40 {JOURNALS}"),
        format!("sed -i 's/10.1.0/10.7.0/' {JOURNALS}"),
        format!("rm {LEASES}"),
        format!("truncate -s 0 {LEASES}"),
        "rm -rf /var/lib/cni /run/holdfast".to_owned(),
    ]
}

fn del_frees_everything_whatever_state_is_lost(host: Host) {
    let _container = host.container("web");
    for loss in losses() {
        let network = dual_stack().with_checkpoint();
        let web = host.attach(Attachment::new(&network, "web").port(8080, 80));
        host.sh(&loss);
        assert_eq!(host.del(&web.bare()), Ok(()), "{loss}");
        assert_eq!(host.leftovers(), Leftovers::default(), "{loss}");
    }
}

fn del_succeeds_after_the_firewall_was_flushed(host: Host) {
    let web = host.launch(Attachment::new(&dual_stack().with_checkpoint(), "web").port(8080, 80));
    host.flush_firewall();
    for _ in 0..2 {
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}

fn lost_state_takes_nothing_from_the_living(host: Host) {
    let _container = host.container("newcomer");
    for loss in losses() {
        let web = host.launch(Attachment::new(&one_address(), "web").port(8080, 80));
        host.sh(&loss);

        let mut newcomer = Attachment::new(&one_address(), "newcomer");
        assert!(host.add(&mut newcomer).is_err(), "{loss}");
        host.del(&newcomer).unwrap();
        host.gc(&one_address(), None).unwrap();

        host.assert_works(&web);
        host.del(&web.kill()).unwrap();
    }
}

fn repair_mends_a_flush_whatever_state_is_lost(host: Host) {
    for loss in losses() {
        println!("{loss}");
        let network = dual_stack().with_checkpoint();
        let web = host.launch(Attachment::nomad_on(&network, "web").port(8080, 80));
        host.sh(&loss);
        host.flush_firewall();

        host.check(&web.attachment).unwrap();

        host.assert_works(&web);
        host.del(&web.kill().bare()).unwrap();
        host.assert_clean();
    }
}

#[test]
fn add_recognises_its_live_attachment_whatever_state_is_lost() {
    let host = need!(Host::new());
    for loss in losses() {
        let mut web = host.launch(Attachment::new(&dual_stack(), "web").port(8080, 80));
        let identity = Identity::promised(&web.attachment);
        host.sh(&loss);

        assert_eq!(host.add(&mut web.attachment).map(drop), Ok(()), "{loss}");

        assert_eq!(Identity::promised(&web.attachment), identity, "{loss}");
        host.assert_works(&web);
        host.check(&web.attachment).unwrap();
        host.del(&web.kill()).unwrap();
        assert_eq!(host.leftovers(), Leftovers::default(), "{loss}");
    }
}

#[test]
fn check_passes_on_a_working_container_whose_journal_is_lost() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    host.sh(&format!("rm {JOURNALS}"));
    host.check(&web.attachment).unwrap();
    host.assert_works(&web);
}

#[test]
fn ownerless_lease_files_are_recovered() {
    let host = need!(Host::new());
    for (last, content) in (2..=6).zip(["", "", "\0\0\0\0\0\0\0\0\0", "\r\n", ""]) {
        host.write(format!("/var/lib/cni/networks/net/10.1.0.{last}"), content);
    }
    for id in ["a", "b", "c", "d", "e"] {
        host.assert_works(&host.launch(Attachment::new(&five_addresses(), id)));
    }
}

#[test]
fn one_damaged_journal_costs_no_other_attachment_its_address() {
    let mut host = need!(Host::new());
    host.launch(Attachment::nomad("damaged"));
    let damaged = host.journals().remove(0);
    let intact = host.launch(Attachment::nomad("intact")).attachment;
    host.write(damaged, [0; 300]);
    host.reboot();

    host.assert_works(&host.launch(Attachment::nomad("damaged")));
    let back = host.launch(intact.clone());
    assert_eq!(Identity::actual(&host, &back), Identity::promised(&intact));
}
