//! Nomad's built-in list, with the input that Nomad sends.

use holdfast_integration::*;
use serde_json::json;

const ALLOCATION: &str = "5db24088-c30b-f4a6-cb38-5de5a798dfad";

on_each_backend!(
    the_port_answers_as_soon_as_add_returns,
    traffic_between_containers_is_not_masqueraded,
    traffic_passing_through_the_host_is_not_captured,
);

fn the_port_answers_as_soon_as_add_returns(host: Host) {
    host.add_nomad_admin_rule();
    let task = host.launch(Attachment::nomad(ALLOCATION).port(18080, 80));
    host.assert_works(&task);
    task.container.assert_reaches((LOCALHOST, 80), ALLOCATION);
    host.check(&task.attachment).unwrap();

    host.del(&task.attachment).unwrap();
    host.assert_clean();
    host.outside().assert_unreachable((HOST_V4, 18080));
}

fn traffic_between_containers_is_not_masqueraded(host: Host) {
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    let client = host.launch(Attachment::nomad("client"));
    let seen = client
        .container
        .assert_reaches((web.result().ipv4(), 80), "web");
    assert_eq!(seen, client.result().ipv4());
}

fn traffic_passing_through_the_host_is_not_captured(host: Host) {
    host.outside().serve(53);
    let _dns = host.launch(Attachment::nomad("dns").port(53, 80));
    let _foreign = host.launch(Attachment::nomad("foreign").port_on(OUTSIDE_V4, 53, 80));
    let client = host.launch(Attachment::nomad("client"));
    client.container.serve(53);

    client.container.assert_reaches((OUTSIDE_V4, 53), "outside");
    host.assert_reaches((OUTSIDE_V4, 53), "outside");
    host.outside()
        .assert_reaches((client.result().ipv4(), 53), "client");
    host.outside().assert_reaches((HOST_V4, 53), "dns");
}

#[test]
fn the_result_describes_the_links_that_exist() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    let veth = web.result().host_veth();
    let mac = |node: &Node, link| node.link(link).unwrap()["address"].clone();
    let expected = json!({
        "cniVersion": "0.4.0",
        "interfaces": [
            {"name": "nomad", "mac": mac(&host, "nomad")},
            {"name": veth, "mac": mac(&host, veth)},
            {"name": "eth0", "mac": mac(&web.container, "eth0"), "sandbox": web.container.path()},
        ],
        "ips": [{"version": "4", "interface": 2, "address": "172.26.64.2/20", "gateway": "172.26.64.1"}],
        "routes": [{"dst": "0.0.0.0/0"}],
        "dns": {},
    });
    assert_eq!(web.result().0, expected);
    assert_eq!(host.link(veth).unwrap()["master"], "nomad");
    assert_eq!(host.read("/run/cni/nomad/172.26.64.2"), "web\r\neth0");
}

#[test]
fn the_journal_is_private_and_holds_all_that_was_made() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::nomad(ALLOCATION).port(18080, 80));
    let [journal] = &host.journals()[..] else {
        panic!("one attachment, one file: {:?}", host.journals());
    };
    let (journal, result) = (host.read(journal), web.result());
    let facts = [
        &host.boot_id(),
        &web.container.path(),
        result.host_veth(),
        result.mac(),
        &result.ipv4().to_string(),
        "18080",
        "NOMAD-ADMIN",
    ];
    for fact in facts {
        assert!(journal.contains(fact), "no {fact} in {journal}");
    }
    assert_eq!(host.sh(&format!("stat -c %a {STATE_DIR}")).trim(), "700");
}
