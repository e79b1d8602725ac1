//! Packet marks and conntrack labels belong to the host's other software.

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(
    a_vpn_that_masquerades_by_mark_keeps_working,
    a_containers_packets_keep_the_mark_that_they_were_given,
    flows_to_the_hosts_own_services_get_no_label,
);

fn a_vpn_that_masquerades_by_mark_keeps_working(host: Host) {
    let peer = host.neighbour("vpn", 1);
    host.set_sysctl("ipv4/ip_forward", "1");
    host.set_sysctl("ipv6/conf/all/forwarding", "1");
    host.load_nftables(
        "table inet vpn {
            chain classify { type filter hook prerouting priority mangle; iif vpn meta mark set 0x1bd21; }
            chain translate { type nat hook postrouting priority srcnat; meta mark 0x1bd21 masquerade; }
        }",
    );
    let assert_masqueraded = |when: &str| {
        for address in [HOST_V4, HOST_V6] {
            let seen = peer.assert_reaches(host.outside_server(address), "outside");
            assert_eq!(seen, address, "the peer's address {when}");
        }
    };
    assert_masqueraded("before ADD");

    let web = host.launch(web_on(&dual_stack()));
    assert_masqueraded("after ADD");
    host.assert_works(&web);

    host.del(&web.attachment).unwrap();
    assert_masqueraded("after DEL");
}

fn a_containers_packets_keep_the_mark_that_they_were_given(host: Host) {
    host.drop_forwarding();
    let web = host.launch(web_on(&dual_stack()));
    // Every bit but the one on which the reference's portmap masquerades.
    for mark in [0, !0x2000_u32] {
        host.load_nftables(&format!(
            "table inet audit
            delete table inet audit
            table inet audit {{
                chain give {{ type filter hook prerouting priority mangle; meta mark set {mark}; }}
                chain during {{ type filter hook forward priority filter; meta mark != {mark} reject; }}
                chain after {{ type filter hook forward priority 1000; meta mark != {mark} reject; }}
            }}"
        ));
        for address in [HOST_V4, HOST_V6] {
            web.container
                .assert_reaches(host.outside_server(address), "outside");
        }
    }
}

fn flows_to_the_hosts_own_services_get_no_label(host: Host) {
    host.serve(22);
    host.load_nftables(
        "table inet audit { chain input { type filter hook input priority filter; }; }",
    );
    let refuse = |label| format!("add rule inet audit input th dport 22 ct label {label} reject\n");
    host.load_nftables(&(0..128).map(refuse).collect::<String>());

    let web = host.launch(web_on(&dual_stack()));

    for address in [HOST_V4, HOST_V6] {
        host.outside().assert_reaches((address, 22), "host");
        host.assert_reaches((address, 22), "host");
    }
    host.assert_works(&web);
}
