//! DEL needs only the attachment's identity, and removes that attachment alone.

use holdfast_integration::*;
use serde_json::json;

use crate::{dual_stack, ipv4};

on_each_backend!(
    del_leaves_nothing_whatever_it_is_not_told,
    del_leaves_nothing_once_the_namespace_is_gone,
    del_spares_every_other_attachment,
    del_ignores_a_prev_result_that_describes_another,
);

fn web() -> Attachment {
    let network = dual_stack().with_checkpoint();
    Attachment::new(&network, "web")
        .port(8080, 80)
        .port_on(HOST_V4, 8081, 80)
}

fn del_leaves_nothing_whatever_it_is_not_told(host: Host) {
    let variants: [fn(&Attachment) -> Attachment; 5] = [
        Attachment::clone,
        Attachment::without_netns,
        Attachment::without_prev_result,
        Attachment::without_runtime_config,
        Attachment::bare,
    ];
    let container = host.container("web");
    for variant in variants {
        let told = variant(&host.attach(web()));
        for _ in 0..2 {
            host.del(&told).unwrap();
            host.assert_clean();
        }
        assert_eq!(container.link("eth0"), None);
    }
}

fn del_leaves_nothing_once_the_namespace_is_gone(host: Host) {
    host.write("/run/plain-file", "");
    for path in [
        "/var/run/netns/web",
        "/proc/4194305/ns/net",
        "/run/plain-file",
        "",
    ] {
        let dead = host.launch(web()).kill();
        host.del(&dead.in_netns(path)).unwrap();
        host.assert_clean();
    }
}

fn del_spares_every_other_attachment(host: Host) {
    let similar_id = host.launch(Attachment::new(&dual_stack(), "web2").port(9000, 80));
    let container = host.container("web");
    let other =
        Network::bridged("other", &["10.2.0.0/24"]).set("bridge", "isDefaultGateway", false);
    let same_network = dual_stack().set("bridge", "isDefaultGateway", false);
    let same_id =
        [(&other, "eth1", 9001), (&same_network, "eth2", 9002)].map(|(network, ifname, port)| {
            let network = network.clone().set("bridge", "isGateway", true);
            host.attach(
                Attachment::new(&network, "web")
                    .ifname(ifname)
                    .port(port, 80),
            )
        });
    let before = host.leftovers();

    let doomed = host.attach(web());
    host.del(&doomed.bare()).unwrap();

    assert_eq!(host.leftovers(), before);
    assert_eq!(container.link("lo").unwrap()["operstate"], "UNKNOWN");
    host.assert_works(&similar_id);
    for attachment in &same_id {
        host.check(attachment).unwrap();
    }
}

fn del_ignores_a_prev_result_that_describes_another(host: Host) {
    host.drop_forwarding();
    let one_address = json!([[{"subnet": "10.1.0.0/30"}]]);
    let network = ipv4().set("bridge", "ipam.ranges", one_address);
    let old = host.launch(Attachment::new(&network, "old").port(8080, 80));
    host.del(&old.attachment).unwrap();
    let new = host.launch(Attachment::new(&network, "new").port(8080, 80));
    host.sh("iptables -A CNI-ADMIN -o net -j ACCEPT");

    host.del(&old.attachment).unwrap();

    host.assert_works(&new);
    host.check(&new.attachment).unwrap();
}

#[test]
fn del_of_what_was_never_added_succeeds() {
    let host = need!(Host::new());
    host.del(&web()).unwrap();
    host.del(&web().bare()).unwrap();
    host.assert_clean();
}

#[test]
fn del_works_from_the_journal_after_the_configuration_has_changed() {
    let host = need!(Host::new());
    let mut web = host.launch(web());
    web.attachment.network = ipv4()
        .set("bridge", "bridge", "renamed")
        .set("bridge", "ipMasq", false)
        .set("bridge", "ipam.dataDir", "/run/cni")
        .with_checkpoint();
    host.del(&web.attachment.bare()).unwrap();
    host.assert_clean();
}

#[test]
fn del_leaves_an_interface_that_only_has_the_same_name() {
    let host = need!(Host::new());
    let web = host.launch(web());
    let reused = web.container.replace();
    reused.sh("ip link add eth0 type veth peer name other");

    host.del(&web.attachment).unwrap();

    host.assert_clean();
    assert!(reused.link("eth0").is_some());
}

#[test]
fn names_and_address_can_be_used_again_as_soon_as_del_returns() {
    let host = need!(Host::new());
    let network = Network::bridged("net", &["10.1.0.0/30"]);
    let mut web = host.launch(Attachment::new(&network, "web").port(8080, 80));
    for _ in 0..20 {
        host.del(&web.attachment).unwrap();
        host.add(&mut web.attachment).unwrap();
        host.assert_works(&web);
    }
}
