//! `ipMasqExclude`.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

on_each_backend!(
    excluded_destinations_see_the_containers_own_address,
    each_container_keeps_the_exclusions_of_its_own_add,
    a_whole_family_can_be_excluded,
);

fn office(host: &Host) -> Neighbour {
    let office = host.neighbour("office", 1);
    office.serve(SERVED_PORT);
    office
}

/// For IPv4 and IPv6, whether `server` sees the workload's own address.
fn is_seen_as_itself(workload: &Workload, server: &Neighbour) -> [bool; 2] {
    let result = workload.result();
    [(server.ipv4, result.ipv4()), (server.ipv6, result.ipv6())].map(|(to, own)| {
        (workload.container).assert_reaches((to, SERVED_PORT), server.name()) == own
    })
}

fn excluded_destinations_see_the_containers_own_address(host: Host) {
    let office = office(&host);
    let ranges = [SUBNET_V4, SUBNET_V6].map(|subnet| json!([{"subnet": subnet}]));
    let excluded = json!(["198.18.1.77/24", office.ipv6]);
    for network in [
        Network::routed("net", &ranges).set("ptp", "ipMasqExclude", excluded.clone()),
        dual_stack().set("bridge", "ipMasqExclude", excluded),
    ] {
        let web = host.launch(web_on(&network));
        assert_eq!(is_seen_as_itself(&web, &office), [true; 2]);
        host.assert_works(&web);

        host.flush_firewall();
        host.sh("exec holdfast repair");
        host.check_only(&web.attachment).unwrap();
        assert_eq!(is_seen_as_itself(&web, &office), [true; 2]);
        host.assert_works(&web);

        host.del(&web.attachment.bare()).unwrap();
        assert_eq!(host.leftovers().iptables, [""; 0]);
        assert!(!host.sh("exec nft list ruleset").contains("198.18.1."));
        web.kill();
    }
}

fn each_container_keeps_the_exclusions_of_its_own_add(host: Host) {
    let office = office(&host);
    let excluding = dual_stack().set("bridge", "ipMasqExclude", json!([office.ipv4]));
    let mut old = host.launch(Attachment::new(&dual_stack(), "old"));
    let new = host.launch(Attachment::new(&excluding, "new"));

    assert_eq!(is_seen_as_itself(&old, &office), [false; 2]);
    assert_eq!(is_seen_as_itself(&new, &office), [true, false]);
    old.attachment.network = excluding;
    host.check_only(&old.attachment).unwrap();
    host.add(&mut old.attachment).unwrap();
    assert_eq!(is_seen_as_itself(&old, &office), [true, false]);
}

fn a_whole_family_can_be_excluded(host: Host) {
    let office = office(&host);
    let network = dual_stack().set("bridge", "ipMasqExclude", json!(["::/0"]));

    let web = host.launch(web_on(&network));

    assert_eq!(is_seen_as_itself(&web, &office), [false, true]);
    host.check_only(&web.attachment).unwrap();
}
