//! Our rules beside other people's rules, tools and traffic.

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(
    rules_that_were_saved_and_restored_mean_the_same,
    traffic_that_passes_through_is_not_captured,
    every_address_of_a_container_is_masqueraded,
);

fn rules_that_were_saved_and_restored_mean_the_same(host: Host) {
    host.serve(81);
    host.outside().serve(80);
    host.drop_forwarding();
    let web = host.start_web(&dual_network());
    host.sh("iptables -A CNI-ADMIN -i eth0 -j ACCEPT
             iptables-save > /run/v4; ip6tables-save > /run/v6
             nft list tables | grep holdfast | while read table; do nft list $table; done > /run/nft");
    host.flush_firewall();
    host.sh("iptables-restore < /run/v4; ip6tables-restore < /run/v6; nft -f /run/nft");

    host.check(&web.attachment).unwrap();
    assert_eq!(
        host.outside().assert_reaches((HOST_V4, 8080), "web"),
        OUTSIDE_V4
    );
    assert_eq!(host.assert_reaches((LOCALHOST, 81), "host"), LOCALHOST);
    host.assert_reaches((LOCALHOST, 8080), "web");
    assert_eq!(web.assert_reaches((OUTSIDE_V6, 80), "outside"), HOST_V6);
    host.assert_removes(&[&web]);
}

#[test]
fn a_service_address_keeps_its_own_rule_in_either_iptables() {
    let same_flavour = [
        (Backend::IptablesNft, Flavour::Nft),
        (Backend::IptablesLegacy, Flavour::Legacy),
    ];
    let either_flavour = Flavour::ALL.map(|flavour| (Backend::Nftables, flavour));
    for (backend, flavour) in [same_flavour, either_flavour].concat() {
        let host = need!(Host::options().backend(backend).start());
        host.serve(6443);
        // kube-proxy in IPVS mode makes service addresses local.
        host.sh(&format!(
            "ip address add 10.96.0.1/32 dev lo
             for chain in PREROUTING OUTPUT; do for protocol in tcp udp; do
                 iptables-{} -t nat -A $chain -d 10.96.0.1 -p $protocol --dport 443 \
                     -j DNAT --to 192.0.2.1:6443
             done; done",
            flavour.name()
        ));
        let _web = host.start(Attachment::new(&ipv4_network(), "web").port(443, 80));
        for client in [&*host, host.outside()] {
            client.assert_reaches((ip("10.96.0.1"), 443), "host");
            client.assert_reaches((HOST_V4, 443), "web");
        }
    }
}

fn traffic_that_passes_through_is_not_captured(host: Host) {
    host.outside().serve(53);
    let network = dual_network();
    let client = host.start_on(&network, "client");
    let assert_passes = || {
        for from in [&*client, &host] {
            from.assert_reaches((OUTSIDE_V4, 53), "outside");
            from.assert_reaches((OUTSIDE_V6, 53), "outside");
        }
    };
    let _everywhere = host.start(Attachment::new(&network, "everywhere").port(53, 80));
    assert_passes();
    let elsewhere = Attachment::new(&network, "elsewhere").port_on(OUTSIDE_V4, 53, 80);
    let _elsewhere = host.start(elsewhere.port_on(OUTSIDE_V6, 53, 80));
    assert_passes();
}

fn every_address_of_a_container_is_masqueraded(host: Host) {
    host.outside().serve(80);
    let network = Network::bridged("net", &[SUBNET_V4, "10.2.0.0/24", SUBNET_V6]);
    let [gone, web] = ["gone", "web"].map(|id| host.start_on(&network, id));
    host.del(&gone.attachment).unwrap();
    host.check(&web.attachment).unwrap();

    let addresses = web.attachment.added().addresses();
    let paths = [
        (OUTSIDE_V4, HOST_V4),
        (OUTSIDE_V4, HOST_V4),
        (OUTSIDE_V6, HOST_V6),
    ];
    assert_eq!(addresses.len(), paths.len());
    for (from, (to, seen)) in addresses.into_iter().zip(paths) {
        assert_eq!(
            web.ask_from(from, Protocol::Tcp, (to, 80)).unwrap().peer,
            seen
        );
    }
}
