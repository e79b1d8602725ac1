//! An old saved ruleset brings back the owner markers of a container whose address is now another's.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

on_each_backend!(
    check_repairs_beside_a_stale_marker,
    the_command_repairs_beside_a_stale_marker,
    repair_follows_the_removal_of_a_stale_marker,
);

const ADDRESS: &str = "10.1.0.2";

/// Returns the container that has gone, and the one that has its address now.
fn restore_rules_of_a_predecessor(host: &Host) -> (Attachment, Workload) {
    host.drop_forwarding();
    let range = json!([[{"subnet": SUBNET_V4, "rangeStart": ADDRESS, "rangeEnd": ADDRESS}]]);
    let network = ipv4().set("bridge", "ipam.ranges", range);
    let gone = host.launch(web_on(&network)).attachment;
    let saved = format!("{SCRATCH}/saved");
    host.sh(&format!("iptables-save > {saved}"));
    host.del(&gone).unwrap();
    let heir = host.launch(Attachment::new(&network, "heir"));
    host.sh(&format!("iptables-restore < {saved}"));
    (gone, heir)
}

#[track_caller]
fn assert_forwarded_once(host: &Host, heir: &Workload) {
    let mut accepts = host.iptables_rules();
    accepts.retain(|rule| rule.contains("-A CNI-FORWARD") && rule.contains(ADDRESS));
    assert_eq!(accepts.len(), 2, "{accepts:#?}");
    host.check_only(&heir.attachment).unwrap();
    host.assert_works(heir);
}

#[track_caller]
fn assert_repair_outlasts_a_late_del(host: &Host, repair: impl Fn(&Workload)) {
    let (gone, heir) = restore_rules_of_a_predecessor(host);
    assert!(
        host.check_only(&heir.attachment).is_err(),
        "CHECK passes although only the predecessor's marker keeps the rules"
    );
    for _ in 0..2 {
        repair(&heir);
        assert_forwarded_once(host, &heir);
    }
    host.del(&gone).unwrap();
    assert_forwarded_once(host, &heir);
    host.del(&heir.attachment).unwrap();
    host.assert_clean();
}

fn check_repairs_beside_a_stale_marker(host: Host) {
    assert_repair_outlasts_a_late_del(&host, |heir| {
        host.check_and_repair(&heir.attachment).unwrap();
    });
}

fn the_command_repairs_beside_a_stale_marker(host: Host) {
    assert_repair_outlasts_a_late_del(&host, |_| drop(host.sh("exec holdfast repair")));
}

fn repair_follows_the_removal_of_a_stale_marker(host: Host) {
    let (gone, heir) = restore_rules_of_a_predecessor(&host);
    host.del(&gone).unwrap();
    host.check_and_repair(&heir.attachment).unwrap();
    assert_forwarded_once(&host, &heir);
    host.del(&heir.attachment).unwrap();
    host.assert_clean();
}
