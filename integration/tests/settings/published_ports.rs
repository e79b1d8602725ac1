//! `allowPublishedPorts`, under a FORWARD that drops.

use std::net::SocketAddr;

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

const PRIVATE_PORT: u16 = 81;

on_each_backend!(
    published_ports_pass_and_nothing_else,
    the_way_in_follows_the_mappings,
    a_lost_journal_shuts_no_port,
);

fn allowing() -> Network {
    dual_stack().set("firewall", "allowPublishedPorts", true)
}

#[track_caller]
fn assert_dropped(host: &Host, to: impl Into<SocketAddr>) {
    let to = to.into();
    let answer = host.outside().ask_briefly(Protocol::Tcp, to);
    assert!(answer.is_err(), "{to} is open");
}

#[track_caller]
fn assert_no_admission(host: &Host) {
    let rules = host.iptables_rules();
    let admissions = Vec::from_iter(rules.iter().filter(|rule| rule.contains("ctstate DNAT")));
    assert!(admissions.is_empty(), "{admissions:#?}");
}

fn published_ports_pass_and_nothing_else(host: Host) {
    host.drop_forwarding();
    let web = host.launch(web_on(&allowing()));
    web.container.serve(PRIVATE_PORT);
    let _shut = host.launch(Attachment::new(&dual_stack(), "shut").port(8081, SERVED_PORT));
    let address = web.result().ipv4();
    host.sh(&format!(
        "exec iptables -t nat -A PREROUTING -p tcp --dport 9000 -j DNAT --to {address}:{PRIVATE_PORT}"
    ));
    let others: [SocketAddr; 4] = [
        (address, SERVED_PORT).into(),
        (web.result().ipv6(), SERVED_PORT).into(),
        (HOST_V4, 9000).into(),
        (HOST_V4, 8081).into(),
    ];

    host.assert_works(&web);
    others.iter().for_each(|&to| assert_dropped(&host, to));
    host.sh("exec iptables -A CNI-ADMIN -p tcp -j DROP");
    assert_dropped(&host, (HOST_V4, 8080));

    // It was the firewall that stopped them.
    host.sh("iptables -F CNI-ADMIN; iptables -P FORWARD ACCEPT; ip6tables -P FORWARD ACCEPT");
    for to in others {
        host.outside().tcp(to).unwrap();
    }
}

fn the_way_in_follows_the_mappings(host: Host) {
    let firewall_last = dual_stack()
        .without("firewall")
        .then(json!({"type": "firewall", "allowPublishedPorts": true}));
    for network in [allowing(), firewall_last, allowing().inside_checkpoint()] {
        host.drop_forwarding();
        let many = (0..20).fold(web_on(&network), |web, n| web.port(9000 + n, 100 + n));
        let web = host.launch(many);
        web.container.serve(119);
        let assert_open = || {
            host.check_only(&web.attachment).unwrap();
            for port in [8080, 9019] {
                host.outside().assert_reaches((HOST_V4, port), "web");
                host.outside().assert_reaches((HOST_V6, port), "web");
            }
        };
        assert_open();

        host.sh("$(iptables -S CNI-FORWARD | sed -n '/DNAT/{s/^-A/iptables -D/p;q}')");
        host.check_only(&web.attachment).unwrap_err();
        host.check_and_repair(&web.attachment).unwrap();
        assert_open();

        host.flush_firewall();
        host.drop_forwarding();
        host.sh("exec holdfast repair");
        assert_open();

        host.del(&web.attachment.bare()).unwrap();
        assert_no_admission(&host);
        host.assert_clean();
        web.kill();
    }

    let mut web = host.launch(web_on(&allowing()));
    web.attachment = web.attachment.without_runtime_config();
    host.add(&mut web.attachment).unwrap();
    assert_no_admission(&host);
}

fn a_lost_journal_shuts_no_port(host: Host) {
    host.drop_forwarding();
    let web = host.launch(web_on(&allowing()));
    lose_the_journal(&host);

    let look_between_plugins = |call: &Call| {
        let output = call.clone().with_env("HOLDFAST_REPAIR", "always").output();
        host.outside().assert_reaches((HOST_V4, 8080), "web");
        output
    };
    (host.check_with(&web.attachment, look_between_plugins)).unwrap();

    lose_the_journal(&host);
    host.del(&web.attachment.bare()).unwrap();
    assert_no_admission(&host);
}

#[test]
fn the_way_in_is_still_ours_after_nft_has_saved_and_loaded_it() {
    let host = need!(Host::new());
    host.drop_forwarding();
    let web = host.launch(web_on(&allowing()).port(8081, PRIVATE_PORT));
    host.sh("nft list ruleset > /run/saved; nft flush ruleset; nft -f /run/saved");
    assert!(
        host.sh("exec nft list ruleset")
            .contains("dport { 80, 81 }")
    );

    host.del(&web.attachment).unwrap();

    let left = host.sh("exec nft list chain ip filter CNI-FORWARD");
    assert!(!left.contains("dport"), "{left}");
}
