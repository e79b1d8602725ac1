//! `firewall` beside a real firewalld, on a D-Bus of the host's own.

use holdfast_integration::daemons::{Firewalld, USUAL_SOCKET, start_bus};
use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

fn network(backend: Option<&str>) -> Network {
    dual_network().set("firewall", "backend", backend)
}

#[test]
fn a_running_firewalld_is_found_told_checked_and_told_again() {
    let host = need!(Host::new());
    let firewalld = need!(Firewalld::start(&host, USUAL_SOCKET));
    host.outside().serve(80);
    let web = host.start_web(&network(None));
    assert_eq!(
        firewalld.sources("trusted"),
        ["10.1.0.2/32", "fd00:1::2/128"]
    );

    host.assert_mends(&web, "trusted", || {
        firewalld.reload();
        web.assert_unreachable((OUTSIDE_V4, 80));
    });
    web.assert_reaches((OUTSIDE_V4, 80), "outside");
    web.assert_reaches((OUTSIDE_V6, 80), "outside");
    host.outside().assert_reaches((HOST_V4, 8080), "web");

    host.attach(web.attachment.clone());
    host.assert_removes(&[&web]);
    assert!(firewalld.sources("trusted").is_empty());

    // Nomad's `"backend": "iptables"` means that firewalld is not asked.
    host.start_on(&network(Some("iptables")), "direct");
    assert!(firewalld.sources("trusted").is_empty());
}

#[test]
fn the_zone_and_the_bus_are_the_ones_asked_for() {
    let host = need!(Host::new());
    let firewalld = need!(Firewalld::start(&host, "/run/dbus/other"));
    host.set_env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/dbus/other");
    let in_zone = |zone| network(Some("firewalld")).set("firewall", "firewalldZone", zone);
    host.assert_refuses(Attachment::new(&in_zone("nowhere"), "lost"), &["nowhere"]);

    let web = host.start_web(&in_zone("internal").at_version("1.1.0"));
    assert_eq!(firewalld.sources("internal").len(), 2);
    assert!(firewalld.sources("trusted").is_empty());

    let attachment = web.kill();
    host.gc(&attachment.network, Some(&[])).unwrap();
    assert!(firewalld.sources("internal").is_empty());
    host.assert_clean();
}

#[test]
fn sources_that_the_reference_added_are_checked_and_removed() {
    let host = need!(reference::host(Flavour::Nft));
    let firewalld = need!(Firewalld::start(&host, USUAL_SOCKET));
    let web = host.start_web(&network(None));
    assert_eq!(firewalld.sources("trusted").len(), 2);

    host.install_ours();
    host.check(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    assert!(firewalld.sources("trusted").is_empty());
    host.assert_clean();
}

#[test]
fn without_firewalld_on_the_bus_iptables_serves_unless_firewalld_was_named() {
    let host = need!(Host::new());
    let _bus = need!(start_bus(&host, USUAL_SOCKET));
    let named = Attachment::new(&network(Some("firewalld")), "named");
    host.assert_refuses(named, &["firewalld"]);

    host.outside().serve(80);
    host.drop_forwarding();
    let web = host.start_web(&dual_network().with("firewall", json!({"backend": ""})));
    web.assert_reaches((OUTSIDE_V4, 80), "outside");
}
