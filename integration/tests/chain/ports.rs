//! Who reaches a published port, and as whom.

use std::net::{IpAddr, Ipv6Addr};

use holdfast_integration::*;

use crate::{dual_stack, ipv4, ipv6};

on_each_backend!(
    ipv4_ipv6_and_dual_stack_work_at_once_and_pass_check,
    a_family_that_the_container_lacks_is_not_captured,
    a_mapping_covers_its_own_protocol_only,
    sctp_is_mapped_in_both_families,
    host_ip_opens_one_address_only,
    an_unspecified_host_ip_opens_its_family_only,
    hairpin_lets_containers_use_published_ports,
    only_the_host_reaches_its_loopback_addresses,
    ipv6_localhost_is_left_to_the_host,
    ipv6_localhost_is_left_to_the_host_when_the_first_port_has_conditions,
    every_address_is_masqueraded,
);

fn ipv4_ipv6_and_dual_stack_work_at_once_and_pass_check(mut host: Host) {
    for (network, addresses) in [(ipv4(), 1), (ipv6(), 1), (dual_stack(), 2)] {
        let web = host.launch(Attachment::new(&network.with_checkpoint(), "web").port(8080, 80));
        host.assert_works(&web);
        assert_eq!(web.result().addresses().len(), addresses);
        assert_eq!(web.container.addresses("eth0"), web.result().addresses());
        host.check(&web.attachment).unwrap();
        host.del(&web.attachment).unwrap();
        host.assert_clean();
        host.reboot();
    }
}

fn a_family_that_the_container_lacks_is_not_captured(host: Host) {
    host.serve(8080);
    let _web = host.launch(Attachment::new(&ipv4(), "web").port(8080, 80));
    host.outside().assert_reaches((HOST_V4, 8080), "web");
    host.outside().assert_reaches((HOST_V6, 8080), "host");
}

fn a_mapping_covers_its_own_protocol_only(host: Host) {
    let _tcp = host.launch(Attachment::new(&ipv4(), "tcp").mapping("tcp", "", 8080, 80));
    assert!(
        host.outside()
            .ask_briefly(Protocol::Udp, (HOST_V4, 8080))
            .is_err()
    );

    let _udp = host.launch(Attachment::new(&ipv4(), "udp").mapping("udp", "", 8080, 80));
    assert_eq!(host.outside().tcp((HOST_V4, 8080)).unwrap().server, "tcp");
    assert_eq!(host.outside().udp((HOST_V4, 8080)).unwrap().server, "udp");
}

fn sctp_is_mapped_in_both_families(host: Host) {
    let attachment = Attachment::new(&dual_stack(), "web")
        .mapping("sctp", "", 9000, 90)
        .mapping("sctp", &HOST_V4.to_string(), 9001, 91);
    let web = host.launch(attachment);
    let arrival = |to| host.outside().sctp(to, &web.container).unwrap();
    assert_eq!(arrival((HOST_V4, 9000)), (OUTSIDE_V4, 90));
    assert_eq!(arrival((HOST_V6, 9000)), (OUTSIDE_V6, 90));
    assert_eq!(arrival((HOST_V4, 9001)), (OUTSIDE_V4, 91));
    assert!(
        host.outside()
            .sctp_briefly((HOST_V6, 9001), &web.container)
            .is_err()
    );
}

fn host_ip_opens_one_address_only(host: Host) {
    host.sh("ip address add 192.0.2.11/24 dev eth0; ip address add 2001:db8::11/64 dev eth0 nodad");
    let [second_v4, second_v6] =
        ["192.0.2.11", "2001:db8::11"].map(|a| a.parse::<IpAddr>().unwrap());
    let owners = [
        ("a", HOST_V4),
        ("b", second_v4),
        ("c", HOST_V6),
        ("d", LOCALHOST),
    ];
    let workloads = owners.map(|(name, address)| {
        host.launch(Attachment::new(&dual_stack(), name).port_on(address, 8080, 80))
    });

    for ((name, address), workload) in owners.into_iter().zip(&workloads) {
        host.assert_reaches((address, 8080), name);
        if !address.is_loopback() {
            host.outside().assert_reaches((address, 8080), name);
        }
        host.check(&workload.attachment).unwrap();
    }
    host.outside().assert_unreachable((second_v6, 8080));
}

fn an_unspecified_host_ip_opens_its_family_only(host: Host) {
    let _v4 = host.launch(Attachment::new(&dual_stack(), "v4").port_on("0.0.0.0", 8080, 80));
    let _v6 = host.launch(Attachment::new(&dual_stack(), "v6").port_on("::", 8080, 80));
    host.outside().assert_reaches((HOST_V4, 8080), "v4");
    host.outside().assert_reaches((HOST_V6, 8080), "v6");
}

fn hairpin_lets_containers_use_published_ports(host: Host) {
    let network = dual_stack().set("bridge", "hairpinMode", true);
    let web = host.launch(Attachment::new(&network, "web").port(8080, 80));
    let peer = host.launch(Attachment::new(&network, "peer"));
    // Without br_netfilter there is no such switch, and bridged packets always skip the rules.
    let has_switch = !host.files("/proc/sys/net/bridge").is_empty();

    for bridged_packets_meet_rules in ["1", "0"] {
        if has_switch {
            host.set_sysctl("bridge/bridge-nf-call-iptables", bridged_packets_meet_rules);
            host.set_sysctl(
                "bridge/bridge-nf-call-ip6tables",
                bridged_packets_meet_rules,
            );
        }
        for client in [&web, &peer] {
            for (address, gateway) in [HOST_V4, HOST_V6].into_iter().zip(web.result().gateways()) {
                assert_eq!(
                    client.container.assert_reaches((address, 8080), "web"),
                    gateway
                );
            }
        }
    }
}

fn only_the_host_reaches_its_loopback_addresses(host: Host) {
    host.serve_on((LOCALHOST, 9000));
    let private = Attachment::new(&ipv4(), "private").port_on(LOCALHOST, 8081, 80);
    let private = host.launch(private);
    let web = host.launch(Attachment::new(&ipv4(), "web").port(8080, 80));
    for (node, gateway) in [(&*web.container, "10.1.0.1"), (host.outside(), "192.0.2.1")] {
        node.set_sysctl("ipv4/conf/all/route_localnet", "1");
        node.sh(&format!(
            "ip address flush dev lo; ip route add 127.0.0.0/8 via {gateway}"
        ));
        node.assert_unreachable((LOCALHOST, 9000));
        node.assert_unreachable((LOCALHOST, 8081));
    }
    host.assert_reaches((LOCALHOST, 9000), "host");
    host.assert_reaches((LOCALHOST, 8080), "web");
    host.assert_reaches((LOCALHOST, 8081), "private");

    // `route_localnet` outlives the mappings, so its guard must too.
    for publisher in [&private, &web] {
        host.run(&host.call("portmap", Verb::Del, &publisher.attachment))
            .unwrap();
    }
    web.container.assert_unreachable((LOCALHOST, 9000));

    // It was the guard that stopped the container, and not the way this test routes.
    host.flush_firewall();
    web.container.assert_reaches((LOCALHOST, 9000), "host");
}

fn ipv6_localhost_is_left_to_the_host(host: Host) {
    host.serve(8080);
    let _web = host.launch(Attachment::new(&dual_stack(), "web").port(8080, 80));
    host.assert_reaches((Ipv6Addr::LOCALHOST, 8080), "host");
}

/// Another program writes a rule with conditions, before Holdfast writes the rest.
fn ipv6_localhost_is_left_to_the_host_when_the_first_port_has_conditions(host: Host) {
    host.serve(8080);
    let conditions = serde_json::json!(["!", "-s", "2001:db8::9"]);
    let network = dual_stack().set("portmap", "conditionsV6", conditions);
    let _web = host.launch(Attachment::new(&network, "web").port(8080, 80));
    host.outside().assert_reaches((HOST_V6, 8080), "web");
    host.assert_reaches((Ipv6Addr::LOCALHOST, 8080), "host");
}

fn every_address_is_masqueraded(host: Host) {
    let network = Network::bridged("net", &["10.1.0.0/24", "10.2.0.0/24", "fd00:1::/64"]);
    let first = host.launch(Attachment::new(&network, "first"));
    let second = host.launch(Attachment::new(&network, "second"));
    host.del(&first.attachment).unwrap();

    let addresses = second.result().addresses();
    assert_eq!(addresses.len(), 3);
    for (address, expected) in addresses.into_iter().zip([HOST_V4, HOST_V4, HOST_V6]) {
        let answer =
            second
                .container
                .ask_from(address, Protocol::Tcp, host.outside_server(address));
        assert_eq!(answer.unwrap().peer, expected, "from {address}");
    }
}

#[test]
fn without_ip_masq_the_outside_sees_the_container() {
    let host = need!(Host::new());
    let network = dual_stack().set("bridge", "ipMasq", false);
    let web = host.launch(Attachment::new(&network, "web").port(8080, 80));
    for address in web.result().addresses() {
        assert_eq!(
            web.container
                .assert_reaches(host.outside_server(address), "outside"),
            address
        );
    }
}

#[test]
fn nft_prints_our_tables_and_loads_them_again() {
    let host = need!(Host::on_nftables());
    // nft cannot reload iptables-nft's own tables faithfully, and firewall would make one.
    let network = dual_stack().without("firewall");
    let id = "long-".repeat(40);
    let web = Attachment::new(&network, &id)
        .port(8080, 80)
        .port_on(HOST_V6, 8081, 80);
    let web = host.launch(web.mapping("sctp", "", 9000, 90));
    let before = host.leftovers();
    assert!(!before.nftables.is_empty());

    host.sh("nft list ruleset > /run/saved; nft flush ruleset; nft -f /run/saved");

    host.assert_works(&web);
    assert_eq!(host.leftovers(), before);
    host.check(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}
