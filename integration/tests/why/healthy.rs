//! On a healthy host it finds nothing, and follows the packet all the way.

use holdfast_integration::subjects::Subject;
use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

on_each_backend!(every_kind_of_target_is_clear);
for_each_subject!(is_clear);

fn every_kind_of_target_is_clear(host: Host) {
    host.drop_forwarding();
    let network = Network::bridged("net", &["10.1.0.0/24", "fd00:1::/64"]);
    let network = network.set("firewall", "allowPublishedPorts", true);
    let web = host.launch(web_on(&network).arg("IgnoreUnknown=1;NOMAD_JOB_ID=shop"));
    host.assert_works(&web);
    for target in [
        "8080",
        "8080/udp",
        "192.0.2.1:8080",
        "[2001:db8::1]:8080/udp",
        "127.0.0.1:8080",
        "web",
        "shop",
    ] {
        Why::of(&host, target).is_clear_through("reply");
    }
}

fn is_clear(subject: Subject) {
    let host = need!(subject.host_options().start());
    if !subject.suits_the_kernel(&host) {
        assert!(host.add(&mut subject.attachment()).is_err());
        return;
    }
    let _daemon = need!(subject.prepare(&host));
    let web = host.launch(subject.attachment());
    Subject::assert_published(&host, &web);
    Why::of(&host, "8080").is_clear_through("reply");
}

#[test]
fn the_other_plugins_lists_are_clear() {
    let ptp = Network::routed("net", &[json!([{"subnet": "10.1.0.0/24"}])]);
    for network in [ptp.clone().tuned().shaped(), ptp.routed_by_source()] {
        let host = need!(Host::new());
        let _web = host.launch(web_on(&network));
        Why::of(&host, "web").is_clear_through("reply");
    }
}

#[test]
fn it_says_what_it_cannot_see_of_a_macvlan() {
    let host = need!(Host::new());
    let _web = host.launch(Attachment::new(
        &Network::stacked("lan", "macvlan", 9),
        "web",
    ));
    let why = Why::of(&host, "web --outbound 192.0.2.2");
    why.is_clear_through("packet");
    assert_mentions(&why.0.to_string(), &["the host does not route it"]);
    Why::of(&host, "web").is_clear_through("container");
}

#[test]
fn it_says_that_a_second_interface_leaves_the_ports_to_the_first() {
    let host = need!(Host::new());
    let _web = launch(&host);
    let back = Network::bridged("back", &["10.2.0.0/24"])
        .set("bridge", "isDefaultGateway", false)
        .set("bridge", "isGateway", true);
    host.attach(web_on(&back).ifname("eth1"));

    let why = Why::of(&host, "web");
    why.is_clear_through("container");
    let ways = why.0.to_string();
    assert_mentions(&ways, &["another interface of the container holds"]);
    assert!(!ways.contains("publishes no port"), "{ways}");

    let waited = try_holdfast(&host, "why back/web/eth1 --wait=1");
    let complaint = String::from_utf8_lossy(&waited.stderr);
    assert_mentions(&complaint, &["no client to wait for: another interface"]);
}
