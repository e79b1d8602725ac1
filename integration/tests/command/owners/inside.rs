//! The inside of a container is its own.

use std::os::fd::AsRawFd;

use holdfast_integration::*;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockProtocol, SockType, SockaddrLike};
use serde_json::json;

use super::{after_each_healer, dual_stack};
use crate::support::*;

fn allocation(host: &Host, network: &Network) -> Workload {
    host.launch(Attachment::nomad_on(network, "web").port(8080, SERVED_PORT))
}

fn each_list(test: impl Fn(&Host, Workload)) {
    for network in [dual_stack(), dual_stack().inside_checkpoint()] {
        let host = need!(Host::new());
        test(&host, allocation(&host, &network));
    }
}

#[test]
fn a_vpn_container_whose_tunnel_drops_has_no_way_out() {
    each_list(|host, web| {
        let outside = host.outside_server(HOST_V4);
        web.container.sh(
            "ip link add tun0 type veth peer name far; ip link set tun0 up; ip link set far up
             ip route replace default dev tun0",
        );
        let routes = || web.container.sh("ip -4 route show default");
        let tunnelled = routes();
        after_each_healer(host, &web, || assert_eq!(routes(), tunnelled));

        web.container.sh("ip link delete tun0");
        after_each_healer(host, &web, || web.container.assert_unreachable(outside));

        let note = Diagnosis::of(host).only("note changed").to_string();
        assert_mentions(&note, &["0.0.0.0/0", "holdfast repair ID"]);
        assert_mentions(&holdfast(host, "log"), &["change", "0.0.0.0/0"]);
        assert_mentions(
            &holdfast(host, "metrics"),
            &["holdfast_drifted_attachments{network=\"net\"} 0"],
        );
        let mut plain = web.attachment.clone();
        plain.args.clear();
        host.check(&plain)
            .unwrap_err()
            .assert_mentions(&["0.0.0.0/0"]);

        holdfast(host, "repair web");
        host.assert_works(&web);
        assert_healthy(host);
    });
}

/// As gVisor takes a link's frames.
fn packet_socket_on_eth0(container: &Node) -> std::os::fd::OwnedFd {
    container.enter(|| {
        let all = SockProtocol::EthAll;
        let descriptor = socket::socket(
            AddressFamily::Packet,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            all,
        )
        .unwrap();
        let mut links = nix::ifaddrs::getifaddrs()
            .unwrap()
            .filter(|one| one.interface_name == "eth0");
        let address = links.find_map(|one| {
            one.address
                .filter(|one| one.family() == Some(AddressFamily::Packet))
        });
        socket::bind(
            descriptor.as_raw_fd(),
            address.unwrap().as_link_addr().unwrap(),
        )
        .unwrap();
        descriptor
    })
}

#[test]
fn a_sandbox_that_serves_its_address_from_a_packet_socket_keeps_it_off_the_link() {
    each_list(|host, web| {
        web.container.sh("ip address flush dev eth0 scope global");
        let _stack = packet_socket_on_eth0(&web.container);
        // With the address back, the kernel would reset each connection that the sandbox accepts.
        let assert_left_alone = || assert!(web.container.addresses("eth0").is_empty());

        after_each_healer(host, &web, assert_left_alone);
        assert_mentions(
            &refusal(host, "repair web"),
            &["packet socket", "nomad alloc stop web"],
        );
        assert_left_alone();
        assert_eq!(Diagnosis::of(host).kinds(), ["note changed"]);
    });
}

#[test]
fn a_guest_that_was_given_the_link_keeps_answering() {
    for network in [
        dual_stack(),
        dual_stack().inside_checkpoint(),
        dual_stack().with_checkpoint(),
    ] {
        let host = &need!(Host::new());
        let web = allocation(host, &network);
        let guest = host.guest_in(&web);
        let assert_answers = || host.outside().assert_reaches((HOST_V4, 8080), guest.name());
        assert_answers();

        after_each_healer(host, &web, || _ = assert_answers());
        assert_mentions(&refusal(host, "repair web"), &["renamed"]);
        assert_answers();
    }
}

#[test]
fn default_routes_that_were_moved_to_a_second_network_stay_there() {
    each_list(|host, web| {
        let second = Network::bridged("second", &["10.2.0.0/24", "fd00:2::/64"]).set(
            "bridge",
            "isDefaultGateway",
            false,
        );
        host.attach(Attachment::new(&second, "web").ifname("net1"));
        web.container.sh(
            "ip -4 route delete default; ip -4 route add default via 10.2.0.1
             ip -6 route delete default; ip -6 route add default via fd00:2::1",
        );
        let defaults = || {
            web.container
                .sh("ip -4 route show default; ip -6 route show default")
        };
        let moved = defaults();

        after_each_healer(host, &web, || assert_eq!(defaults(), moved));
    });
}

#[test]
fn a_foreign_plugins_interface_is_not_made_again_over_a_missing_address() {
    let host = need!(Host::new());
    need!(host.install_reference(&["bridge", "host-local"]));
    let network = ipv4().at_version("1.0.0").inside_checkpoint();
    let web = allocation(&host, &network);
    web.container.sh("ip address flush dev eth0");
    let link = web.container.link("eth0").unwrap()["link_index"].clone();

    try_holdfast(&host, "repair");

    assert_eq!(web.container.link("eth0").unwrap()["link_index"], link);
    assert!(web.container.addresses("eth0").is_empty());
}

#[test]
fn containers_whose_ipv6_a_later_plugin_turned_off_keep_no_repair_waiting() {
    let host = need!(Host::new());
    let tuning = json!({"type": "tuning", "sysctl": {"net.ipv6.conf.IFNAME.disable_ipv6": "1"}});
    let web = allocation(&host, &dual_stack().then(tuning));
    let assert_answers = || host.outside().assert_reaches((HOST_V4, 8080), "web");

    host.flush_firewall();
    let report = holdfast(&host, "repair");
    assert!(
        !report.contains("eth0") || !report.contains("fd00:1::2/64"),
        "{report}"
    );
    assert_answers();
    assert_healthy(&host);

    web.container.sh("ip link delete eth0");
    holdfast(&host, "repair");
    assert_answers();
    assert_eq!(web.container.addresses("eth0"), [web.result().ipv4()]);
}

on_each_backend!(a_repair_stays_behind_the_operators_drop);

fn a_repair_stays_behind_the_operators_drop(host: Host) {
    let network = ipv4().set("firewall", "allowPublishedPorts", true);
    let web = allocation(&host, &network);
    let (blocked, open) = (host.neighbour("blocked", 1), host.outside_server(HOST_V4));
    blocked.serve(7);
    let to = (blocked.addresses("eth0")[0], 7);
    web.container.assert_reaches(to, "blocked");
    let watch = Background::watch(&host);

    for rules in [
        format!("-A FORWARD -s 10.1.0.0/24 -d {} -j DROP", to.0),
        format!(
            ":OWN -\n-A FORWARD -j OWN\n-A OWN -i net -d {} -j REJECT",
            to.0
        ),
    ] {
        let repairs = watch.output().matches("repaired").count();
        host.sh(&format!("iptables-restore <<END\n*filter\n:FORWARD ACCEPT\n{rules}\n-A FORWARD -j DROP\nCOMMIT\nEND"));
        wait_until("the repair", || {
            watch.output().matches("repaired").count() > repairs
        });

        web.container.assert_reaches(open, "outside");
        web.container.assert_unreachable(to);
    }
}
