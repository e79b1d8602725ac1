//! `loopback`, which has no keys.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

fn network() -> Network {
    Network::new("cni-loopback", "1.0.0", [json!({"type": "loopback"})])
}

#[test]
fn alone_it_reports_lo_as_the_reference_does() {
    let (theirs, ours) = (need!(reference::host(Flavour::Nft)), need!(Host::new()));
    let [theirs, ours] = [theirs, ours].map(|host| {
        let mut result = host
            .start_on(&network(), "web")
            .attachment
            .added()
            .0
            .clone();
        // Releases before v1.6 print an empty `dns`.
        result["dns"].take();
        result
    });
    assert_eq!(ours, theirs);
}

#[test]
fn lo_is_brought_up_checked_and_taken_down_whatever_the_interface_name() {
    let host = need!(Host::new());
    let web = host.start(Attachment::new(&network(), "web").ifname("other"));
    host.check(&web.attachment).unwrap();
    web.sh("ip link set lo down");
    host.check(&web.attachment).unwrap_err();
    host.repair(&web.attachment).unwrap();
    web.assert_reaches((LOCALHOST, 80), "web");
    host.del(&web.attachment).unwrap();
    assert!(!has_flag(&web, "lo", "UP"));
}
