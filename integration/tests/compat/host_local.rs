//! The keys of `host-local`, which is called here as an interface plugin would call it.

use std::net::IpAddr;

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

const LEASES: &str = "/var/lib/cni/networks/net";

fn network(ipam: Value) -> Network {
    let plugin = json!({
        "type": "host-local",
        "capabilities": {"ips": true, "ipRanges": true},
        "ipam": ipam,
    });
    Network::new("net", "1.1.0", [plugin]).set("host-local", "ipam.type", "host-local")
}

fn dual() -> Network {
    network(json!({"ranges": [[{"subnet": SUBNET_V4}], [{"subnet": SUBNET_V6}]]}))
}

/// The addresses that an attachment gets, as text.
#[track_caller]
fn lease(host: &Host, attachment: Attachment) -> Vec<String> {
    let addresses = host.start(attachment).attachment.added().addresses();
    addresses.iter().map(IpAddr::to_string).collect()
}

#[test]
fn addresses_go_round_the_ranges_of_a_set_and_skip_the_gateway() {
    let host = need!(Host::new());
    let network = network(json!({"ranges": [[
        {"subnet": SUBNET_V4, "rangeStart": "10.1.0.9", "rangeEnd": "10.1.0.11", "gateway": "10.1.0.10"},
        {"subnet": "10.2.0.0/30"},
    ]]}));
    let next = |id| lease(&host, Attachment::new(&network, id));
    assert_eq!(next("a"), ["10.1.0.9"]);
    host.del(&Attachment::new(&network, "a")).unwrap();
    assert_eq!(next("b"), ["10.1.0.11"]);
    assert_eq!(next("c"), ["10.2.0.2"]);
    assert_eq!(next("d"), ["10.1.0.9"]);
    host.assert_refuses(Attachment::new(&network, "e"), &["10.1.0.", "10.2.0."]);
}

#[test]
fn sets_come_from_the_runtime_then_the_flat_range_then_ranges() {
    let host = need!(Host::new());
    let network = network(json!({
        "subnet": "10.2.0.0/24",
        "rangeStart": "10.2.0.50",
        "ranges": [[{"subnet": "10.3.0.0/24"}]],
    }));
    // As go-cni sends it.
    let ranges = json!([[{"Subnet": SUBNET_V4, "RangeStart": "", "RangeEnd": "", "Gateway": ""}]]);
    let attachment = Attachment::new(&network, "web").capability("ipRanges", ranges);
    let addresses = lease(&host, attachment.clone());
    assert_eq!(addresses, ["10.1.0.2", "10.2.0.50", "10.3.0.2"]);
    host.del(&attachment.bare()).unwrap();
    host.assert_clean();
}

#[test]
fn ranges_may_come_from_the_runtime_alone() {
    let host = need!(Host::new());
    let settings = json!({"ipam.ranges": null, "capabilities.ipRanges": true});
    let network = ipv4_network().at_version("1.1.0").with("bridge", settings);
    host.status(&network).unwrap();
    let ranges = json!([[{"subnet": "10.5.0.0/24"}]]);
    let web = host.start(Attachment::new(&network, "web").capability("ipRanges", ranges));
    host.assert_reaches((ip("10.5.0.2"), 80), "web");
    let another = Attachment::new(&network, "another");
    host.gc(&network, Some(&[&another])).unwrap();
    host.assert_clean();
    assert_eq!(web.link("eth0"), None);
}

#[test]
fn a_gateway_may_lie_outside_the_subnet() {
    let host = need!(Host::new());
    let network = network(json!({"subnet": SUBNET_V4, "gateway": "169.254.1.1"}));
    let web = host.start_on(&network, "web");
    let wanted = json!([{"address": "10.1.0.1/24", "gateway": "169.254.1.1"}]);
    assert_eq!(web.attachment.added().0["ips"], wanted);
}

#[test]
fn addresses_are_requested_by_cni_args_by_args_or_by_the_capability() {
    let host = need!(Host::new());
    let by_env = Attachment::new(&dual(), "a").arg("IP=10.1.0.50");
    assert_eq!(lease(&host, by_env), ["10.1.0.50", "fd00:1::2"]);

    let ips = json!(["fd00:1:0:0::51", "10.1.0.51/24"]);
    let by_args = Attachment::new(&dual().set("host-local", "args.cni.ips", ips), "b");
    assert_eq!(lease(&host, by_args), ["10.1.0.51", "fd00:1::51"]);

    let merged = Attachment::new(&dual(), "c").capability("ips", json!(["fd00:1::52/64"]));
    let merged = merged.arg("IP=10.1.0.52/24");
    assert_eq!(lease(&host, merged), ["10.1.0.52", "fd00:1::52"]);
}

#[test]
fn a_request_that_cannot_be_met_takes_no_other_address() {
    let host = need!(Host::new());
    lease(
        &host,
        Attachment::new(&dual(), "holder").arg("IP=fd00:1::50"),
    );
    for address in ["fd00:1::50", "10.1.0.1", "10.9.0.5", "10.1.0.256"] {
        let attachment = Attachment::new(&dual(), "web").arg(&format!("IP={address}"));
        host.assert_refuses(attachment, &[address]);
    }
    let two = Attachment::new(&dual(), "web").capability("ips", json!(["10.1.0.7", "10.1.0.8"]));
    host.assert_refuses(two, &["10.1.0."]);
}

#[test]
fn a_requested_address_is_repaired_like_any_other() {
    let host = need!(Host::new());
    let network = ipv4_network().set("bridge", "capabilities.ips", true);
    let web = host.start(Attachment::new(&network, "web").capability("ips", json!(["10.1.0.50"])));
    host.assert_restores(&web, "10.1.0.50", "ip address flush eth0");
    host.assert_mends(&web, "10.1.0.50", || {
        host.sh(&format!("rm {LEASES}/10.1.0.50"));
    });
    host.assert_reaches((ip("10.1.0.50"), 80), "web");
    host.assert_removes(&[&web]);
}

#[test]
fn the_lease_directory_is_laid_out_as_the_reference_does() {
    let listing = |host: &Host| {
        lease(host, Attachment::new(&dual().at_version("1.0.0"), "web"));
        let files = host.files(LEASES).into_iter();
        files.map(|f| (host.read(&f), f)).collect::<Vec<_>>()
    };
    let (theirs, ours) = (need!(reference::host(Flavour::Nft)), need!(Host::new()));
    assert_eq!(listing(&ours), listing(&theirs));
}

#[test]
fn check_wants_the_attachments_own_lease() {
    let host = need!(Host::new());
    let web = host.start_on(&dual(), "web");
    host.check(&web.attachment).unwrap();
    host.write(format!("{LEASES}/fd00:1::2"), "another\r\neth0");
    let complaint = host.check(&web.attachment).unwrap_err();
    complaint.assert_mentions(&["fd00:1::2"]);

    host.del(&web.attachment).unwrap();
    assert_eq!(host.leases().len(), 1);
}
