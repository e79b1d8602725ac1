//! `dhcp`, beside the reference's: what the server is sent, and what the runtime gets. Each plugin is tried
//! with each daemon.

use holdfast_integration::dhcp::Dnsmasq;
use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

/// The result, the container's routes, and the server's idea of the client.
fn facts(
    ipam: &Value,
    options: &[&str],
    [our_daemon, our_plugin]: [bool; 2],
) -> Result<[String; 3], Missing> {
    let host = Host::new()?;
    let install = |is_ours| match is_ours {
        true => {
            host.install_ours();
            Ok(())
        }
        false => host.install_reference(&["dhcp"]),
    };
    let server = Dnsmasq::start(
        &host,
        &[options, &["--dhcp-range=192.0.2.100,192.0.2.100,2m"]].concat(),
    )?;
    install(our_daemon)?;
    let _daemon = host.start_dhcp_daemon(&[]);
    install(our_plugin)?;

    let network =
        Network::leased().with("macvlan", json!({"ipam": ipam, "mac": "02:00:00:00:aa:01"}));
    let web = host.start(Attachment::new(&network, "web").arg("IgnoreUnknown=1;POD=web-1"));
    host.outside().assert_reaches((web.ipv4(), 80), "web");
    host.check(&web.attachment).unwrap();
    let lease = wait_for("the server's file", || server.leases().pop());
    let facts = [
        web.attachment.added().0.to_string(),
        web.sh("exec ip route"),
        lease[1..].join(" "),
    ];
    host.assert_removes(&[&web]);
    Ok(facts)
}

#[track_caller]
fn assert_alike(ipam: Value, options: &[&str]) {
    let theirs = need!(facts(&ipam, options, [false, false]));
    for pair in [[true, true], [true, false], [false, true]] {
        assert_eq!(
            need!(facts(&ipam, options, pair)),
            theirs,
            "our daemon, our plugin: {pair:?}"
        );
    }
}

#[test]
fn with_no_keys() {
    assert_alike(json!({"type": "dhcp"}), &[]);
}

#[test]
fn with_a_name_from_the_runtime_and_static_routes() {
    let provide = json!([{"option": "host-name", "fromArg": "POD"}]);
    let ipam = json!({"type": "dhcp", "provide": provide, "request": [{"option": "33"}]});
    assert_alike(ipam, &["--dhcp-option=33,172.16.0.0,192.0.2.9"]);
}

#[test]
fn with_classless_routes_and_the_newest_keys_that_the_reference_at_hand_knows() {
    let mut ipam = json!({"type": "dhcp", "request": [{"option": "121"}]});
    let mut routes = "--dhcp-option=121,10.16.0.0/12,192.0.2.9".to_owned();
    if reference::is_recent(&need!(reference::host(Flavour::Nft))) {
        ipam["priority"] = 7.into();
        routes += ",10.32.0.0/16,0.0.0.0";
    }
    assert_alike(ipam, &[&routes]);
}
