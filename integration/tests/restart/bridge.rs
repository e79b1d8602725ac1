//! The bridge outlives its containers, and must not trip the next ones.

use holdfast_integration::*;

use crate::ipv4;

#[test]
fn the_bridge_keeps_its_mac_while_containers_come_and_go() {
    let host = need!(Host::new());
    let mac = || host.link("net").unwrap()["address"].clone();
    let first = host.launch(Attachment::new(&ipv4(), "first"));
    let before = mac();
    host.del(&first.attachment).unwrap();
    let old = host.launch(Attachment::new(&ipv4(), "old"));
    let _container = host.container("passing");

    for _ in 0..50 {
        let passing = host.attach(Attachment::new(&ipv4(), "passing").port(8080, 80));
        assert_eq!(mac(), before);
        old.container.udp(host.outside_server(HOST_V4)).unwrap();
        host.del(&passing.without_netns()).unwrap();
    }

    host.check(&old.attachment).unwrap();
    host.del(&old.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn a_new_subnet_on_an_old_bridge_needs_force_address() {
    let host = need!(Host::new());
    host.del(&host.launch(Attachment::new(&ipv4(), "old")).kill())
        .unwrap();
    let moved = Network::bridged("net", &["10.2.0.0/24"]);

    let container = host.container("refused");
    let error = host
        .add(&mut Attachment::new(&moved, "refused"))
        .unwrap_err();
    error.assert_mentions(&["10.1.0.1", "10.2.0.1", "forceAddress"]);
    host.assert_clean();
    assert_eq!(container.link("eth0"), None);

    let web = host.launch(Attachment::new(
        &moved.set("bridge", "forceAddress", true),
        "web",
    ));
    host.assert_works(&web);
    assert_eq!(host.addresses("net"), web.result().gateways());
}

#[test]
fn a_reused_address_answers_its_first_packet() {
    let host = need!(Host::new());
    let network = crate::dual_stack();
    let peer = host.launch(Attachment::new(&network, "peer"));
    let network = network.set("bridge", "capabilities.ips", true);
    for id in ["first", "second", "third"] {
        let addresses = serde_json::json!(["10.1.0.50", "fd00:1::50"]);
        let holder = host.launch(Attachment::new(&network, id).capability("ips", addresses));
        for address in holder.result().addresses() {
            for client in [&*host, &*peer.container] {
                // One datagram, never sent again, to whichever MAC the client remembers.
                assert_eq!(client.udp((address, 80)).unwrap().server, id);
            }
        }
        host.del(&holder.attachment).unwrap();
    }
}
