//! The host's routes, and those of a container on two networks.

use std::net::{Ipv6Addr, SocketAddrV6};
use std::process::Stdio;

use holdfast_integration::*;
use socket2::{Domain, Socket, Type};

use crate::support::*;

/// Two ways in which a VPN claims the containers' addresses.
const DETOURS: [&str; 2] = [
    "ip route add 10.1.0.0/25 via 192.0.2.2",
    "ip route add 10.1.0.0/24 via 192.0.2.2 table 52; ip rule add lookup 52",
];

on_each_backend!(a_deleted_subnet_route_is_restored);

#[track_caller]
fn assert_uplink_untouched(host: &Host) {
    for link in ["eth0", "all"] {
        let setting = format!("ipv4/conf/{link}/route_localnet");
        assert_eq!(host.sysctl(&setting), "0", "{setting}");
    }
}

fn a_deleted_subnet_route_is_restored(host: Host) {
    let web = host.launch(web_on(&dual_stack()));
    for subnet in [SUBNET_V4, SUBNET_V6] {
        let delete = format!("ip route delete {subnet} dev net");
        host.sh(&delete);
        host.sh("exec holdfast repair");
        assert_uplink_untouched(&host);
        host.assert_works(&web);

        assert_noticed_and_mended(&host, &web, &delete, || drop(host.sh(&delete)));
        assert_uplink_untouched(&host);
    }
}

#[test]
fn watch_restores_a_deleted_subnet_route() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&ipv4()));
    host.sh(&format!("exec ip route delete {SUBNET_V4} dev net"));

    let mut watch = host.command(format!("{BIN_DIR}/holdfast"));
    let _watch = Background::start(watch.arg("watch").stdout(Stdio::null()));

    wait_until("the route", || {
        assert_uplink_untouched(&host);
        !host
            .ip(&format!("route show {SUBNET_V4} dev net"))
            .is_empty()
    });
    host.assert_works(&web);
}

#[test]
fn a_foreign_route_to_the_containers_is_named_and_left_alone() {
    for detour in DETOURS {
        let host = need!(Host::new());
        let web = host.launch(web_on(&ipv4()));
        host.sh(detour);
        let routes = host.ip("-4 route show table all");

        let repair = host.try_sh("exec holdfast repair");

        assert_uplink_untouched(&host);
        assert_eq!(host.ip("-4 route show table all"), routes);
        assert!(!repair.status.success(), "{repair:?}");
        let said = String::from_utf8([repair.stdout, repair.stderr].concat()).unwrap();
        assert!(said.contains("route"), "{said}");
        let errors = host.findings("error");
        assert!(
            errors
                .iter()
                .any(|error| error.to_string().contains("route")),
            "{errors:#?}"
        );
        host.check_only(&web.attachment).unwrap();
        host.check_and_repair(&web.attachment).unwrap();
        assert_uplink_untouched(&host);
    }
}

/// An operator may do so to shut a network in, and the reference never undoes it.
#[test]
fn forwarding_that_is_off_for_the_bridge_alone_is_named_and_left_alone() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&ipv4()));
    host.set_sysctl("ipv4/conf/net/forwarding", "0");

    let _later = host.launch(Attachment::new(&ipv4(), "later"));
    host.check_and_repair(&web.attachment).unwrap();
    let repair = host.try_sh("exec holdfast repair");

    assert_eq!(host.sysctl("ipv4/conf/net/forwarding"), "0");
    assert!(!repair.status.success(), "{repair:?}");
    let errors = host.findings("error");
    let details: Vec<_> = errors.iter().map(|error| &error["details"][0]).collect();
    assert_eq!(details, ["the sysctl net.ipv4.conf.net.forwarding is off"]);
}

#[test]
fn add_under_a_foreign_route_sets_up_the_bridge_and_not_the_uplink() {
    let host = need!(Host::new());
    host.sh("exec ip route add 10.1.0.0/25 via 192.0.2.2");

    let web = host.launch(web_on(&ipv4()));

    assert_uplink_untouched(&host);
    host.sh("exec ip route delete 10.1.0.0/25");
    host.assert_works(&web);
}

#[test]
fn the_last_network_to_give_a_default_route_carries_the_traffic() {
    let host = need!(Host::new());
    let [first, second] =
        [("first", SUBNET_V4), ("second", "10.2.0.0/24")].map(|(name, subnet)| {
            let network = Network::bridged(name, &[subnet]).at_version("1.0.0");
            Attachment::new(&network.set("bridge", "ipMasq", false), "web")
        });
    let web = host.launch(first);
    let second = host.attach(second.ifname("eth1"));
    let source = || {
        web.container
            .assert_reaches(host.outside_server(HOST_V4), "outside")
    };
    assert_eq!(source(), second.added().ipv4());

    host.check_and_repair(&web.attachment).unwrap();
    host.check_and_repair(&second).unwrap();
    assert_eq!(source(), second.added().ipv4());

    host.del(&second).unwrap();
    assert_eq!(source(), web.result().ipv4());
}

/// Offers the node as a default router, for half an hour, to whoever is on its `eth0`.
fn advertise_router(router: &Node) {
    const ADVERTISEMENT: [u8; 16] = [134, 0, 0, 0, 64, 0, 0x07, 0x08, 0, 0, 0, 0, 0, 0, 0, 0];
    let sent = router.enter(|| {
        let raw = Type::from(libc::SOCK_RAW);
        let socket = Socket::new(Domain::IPV6, raw, Some(socket2::Protocol::ICMPV6))?;
        socket.set_multicast_hops_v6(255)?;
        socket.set_multicast_loop_v6(false)?;
        let link = nix::net::if_::if_nametoindex("eth0")?;
        let all_nodes = SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), 0, 0, link);
        socket.send_to(&ADVERTISEMENT, &all_nodes.into())
    });
    sent.expect("sending a router advertisement");
}

#[test]
fn the_host_keeps_a_default_route_that_a_router_advertised() {
    let host = need!(Host::new());
    let far_away: Ipv6Addr = "2001:db8:ffff::1".parse().unwrap();
    host.outside()
        .sh(&format!("exec ip address add {far_away} dev lo"));
    host.outside().serve(80);
    // The host drops a router whose answers to neighbour discovery say that it is none.
    host.outside().set_sysctl("ipv6/conf/all/forwarding", "1");
    let has_route = || !host.ip("-6 route show default").is_empty();
    let learn_route_afresh = || {
        host.sh("exec ip -6 route delete default");
        wait_until("the advertised route", || {
            advertise_router(host.outside());
            has_route()
        });
    };
    host.set_sysctl("ipv6/conf/eth0/accept_ra", "1");
    learn_route_afresh();

    let web = host.launch(web_on(&dual_stack()));

    assert!(has_route(), "ADD took the host's default route");
    host.assert_reaches((far_away, 80), "outside");
    web.container.assert_reaches((far_away, 80), "outside");
    // The route would expire unless later advertisements are heard as well.
    learn_route_afresh();
}

#[test]
fn a_link_that_ignored_advertisements_still_does() {
    let host = need!(Host::new());
    host.set_sysctl("ipv6/conf/eth0/accept_ra", "0");

    host.launch(web_on(&dual_stack()));

    assert_eq!(host.sysctl("ipv6/conf/eth0/accept_ra"), "0");
    // With forwarding on, only the value 2 would let a container be the host's router.
    assert_ne!(host.sysctl("ipv6/conf/net/accept_ra"), "2");
}
