//! The keys of `portmap`.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

fn network(settings: Value) -> Network {
    dual_network().with("portmap", settings)
}

/// Asserts `holds`, and again after a flush and a repair. Then removes the container.
#[track_caller]
fn assert_lasts(host: &Host, web: &Running, holds: impl Fn()) {
    holds();
    host.assert_mends(web, "missing", || host.flush_firewall());
    holds();
    host.assert_removes(&[web]);
}

on_each_backend!(
    without_snat_no_source_is_rewritten,
    masq_all_hides_every_client,
    conditions_in_iptables_syntax_limit_who_is_forwarded,
    the_mark_bit_is_the_one_asked_for,
    an_external_chain_sets_the_mark,
    one_port_serves_a_container_for_each_host_ip,
    an_explicit_backend_is_obeyed,
);

fn without_snat_no_source_is_rewritten(host: Host) {
    let web = host.start_web(&network(json!({"snat": false})));
    assert_lasts(&host, &web, || {
        assert_eq!(host.assert_reaches((HOST_V4, 8080), "web"), HOST_V4);
        host.assert_unreachable((LOCALHOST, 8080));
        assert_eq!(host.sysctl("ipv4/conf/net/route_localnet"), "0");
    });
}

fn masq_all_hides_every_client(host: Host) {
    let web = host.start_web(&network(json!({"masqAll": true})));
    assert_lasts(&host, &web, || {
        let outside = host.outside();
        assert_eq!(
            outside.assert_reaches((HOST_V4, 8080), "web"),
            ip("10.1.0.1")
        );
        assert_eq!(
            outside.assert_reaches((HOST_V6, 8080), "web"),
            ip("fd00:1::1")
        );
        assert_eq!(outside.assert_reaches((web.ipv4(), 80), "web"), OUTSIDE_V4);
    });
}

/// The conditions must shut the outside out on IPv4, and all but the outside on IPv6.
fn assert_conditions_hold(host: &Host, conditions: Value) {
    let web = host.start_web(&network(conditions));
    let open = host.start(Attachment::new(&dual_network(), "open").port(9090, 80));
    let outside = host.outside();
    let holds = || {
        host.assert_reaches((HOST_V4, 8080), "web");
        outside.assert_unreachable((HOST_V4, 8080));
        outside.assert_reaches((HOST_V6, 8080), "web");
        host.assert_unreachable((HOST_V6, 8080));
    };
    holds();
    outside.assert_reaches((HOST_V4, 9090), "open");
    host.del(&open.attachment).unwrap();
    assert_lasts(host, &web, holds);
}

fn conditions_in_iptables_syntax_limit_who_is_forwarded(host: Host) {
    let conditions = json!({
        "conditionsV4": ["!", "-s", "192.0.2.2"],
        "conditionsV6": ["-s", "2001:db8::2", "-m", "comment", "--comment", "only \"them\""],
    });
    assert_conditions_hold(&host, conditions);
}

#[test]
fn conditions_in_nftables_syntax_limit_who_is_forwarded() {
    for backend in [json!("nftables"), json!(null)] {
        let conditions = json!({
            "backend": backend,
            "conditionsV4": ["ip", "saddr", "!=", "192.0.2.2"],
            "conditionsV6": ["ip6 saddr", "{ 2001:db8::2, 2001:db8::3 }"],
        });
        assert_conditions_hold(&need!(Host::new()), conditions);
    }
}

#[test]
fn conditions_that_were_lost_are_noticed_and_put_back() {
    let host = need!(Host::new());
    let conditions = json!({"conditionsV4": ["ip", "saddr", "!=", "192.0.2.2"]});
    let web = host.start_web(&network(conditions));
    host.assert_mends(&web, "missing", || {
        host.sh("nft flush chain ip holdfast $(nft list chains ip | grep -o 'ports_if_[^ ]*')");
        host.outside().assert_unreachable((HOST_V4, 8080));
    });
    host.assert_reaches((HOST_V4, 8080), "web");
    host.outside().assert_unreachable((HOST_V4, 8080));
}

fn the_mark_bit_is_the_one_asked_for(host: Host) {
    // Whoever else uses the default bit must not find it set.
    let guard = "nft 'table ip guard { chain leaving {
        type filter hook postrouting priority 50; meta mark & 0x2000 != 0 drop
        ip saddr 127.0.0.1 ip daddr 10.1.0.0/24 ct state new meta mark & 0x20 == 0 drop; }; }'";
    let web = host.start_web(&network(json!({"markMasqBit": 5})));
    assert_lasts(&host, &web, || {
        host.sh(guard);
        host.assert_reaches((LOCALHOST, 8080), "web");
    });
}

fn an_external_chain_sets_the_mark(host: Host) {
    let install_kube_proxys_chains = || {
        host.sh("for nat in 'iptables -t nat' 'ip6tables -t nat'; do
                     $nat -N KUBE-MARK-MASQ
                     $nat -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
                 done
                 iptables -t nat -A POSTROUTING -m mark --mark 0x4000 -j SNAT --to 192.0.2.1");
    };
    let network = network(json!({"externalSetMarkChain": "KUBE-MARK-MASQ"}));
    host.assert_refuses(
        Attachment::new(&network, "early").port(8080, 80),
        &["KUBE-MARK-MASQ"],
    );

    install_kube_proxys_chains();
    let web = host.start_web(&network);
    host.assert_mends(&web, "missing", || {
        host.flush_firewall();
        install_kube_proxys_chains();
    });
    assert_eq!(host.assert_reaches((LOCALHOST, 8080), "web"), HOST_V4);
    assert!(
        !host
            .sh("iptables -t nat -S")
            .contains("CNI-HOSTPORT-SETMARK")
    );
    host.assert_removes(&[&web]);
    assert!(
        host.sh("iptables -t nat -S KUBE-MARK-MASQ")
            .contains("0x4000")
    );
}

fn one_port_serves_a_container_for_each_host_ip(host: Host) {
    let places = [("v4", HOST_V4), ("v6", HOST_V6), ("local", LOCALHOST)];
    let containers = places.map(|(id, address)| {
        host.start(Attachment::new(&dual_network(), id).port_on(address, 8080, 80))
    });
    for (running, (id, address)) in containers.iter().zip(places) {
        host.assert_reaches((address, 8080), id);
        host.check(&running.attachment).unwrap();
    }
    host.assert_unreachable((ip("10.1.0.1"), 8080));
    host.assert_removes(&containers.each_ref());
}

fn an_explicit_backend_is_obeyed(host: Host) {
    for (backend, in_iptables) in [("iptables", true), ("nftables", false)] {
        let web = Attachment::new(&network(json!({"backend": backend})), backend);
        let _web = host.start(web.port(8080, 80));
        host.outside().assert_reaches((HOST_V4, 8080), backend);
        let nat = host.sh("iptables -t nat -S");
        assert_eq!(nat.contains("--dport 8080"), in_iptables, "{nat}");
        host.del(&Attachment::new(&dual_network(), backend))
            .unwrap();
        host.assert_clean();
    }
}

#[test]
fn the_newest_add_wins_a_port_across_back_ends() {
    for order in [["iptables", "nftables"], ["nftables", "iptables"]] {
        let host = need!(Host::new());
        let [old, new] = order.map(|backend| {
            let network = network(json!({"backend": backend}));
            host.start(
                Attachment::new(&network, backend)
                    .scheduled()
                    .port(8080, 80),
            )
        });
        host.outside().assert_reaches((HOST_V4, 8080), new.name());
        host.del(&old.attachment).unwrap();
        host.outside().assert_reaches((HOST_V6, 8080), new.name());
        host.assert_removes(&[&new]);
    }
}

#[test]
fn ports_lead_to_the_first_address_on_the_containers_interface() {
    let host = need!(Host::new());
    let mut web = host.start_on(&ipv4_network(), "web");
    let result = &mut web.attachment.result.as_mut().unwrap().0;
    let own = result["ips"][0].take();
    result["ips"] = json!([
        {"address": "10.1.0.1/24", "interface": 0},
        own,
        {"address": "10.1.0.99/24", "interface": 2},
    ]);
    let attachment = web.attachment.clone().port(8080, 80);
    let echoed = host.run(&host.call("portmap", Verb::Add, &attachment));
    assert_eq!(echoed.unwrap(), attachment.added().0);
    host.outside().assert_reaches((HOST_V4, 8080), "web");
}
