//! The causes that are not a firewall's.

use std::net::{IpAddr, TcpListener};

use holdfast_integration::*;

use crate::support::*;

#[test]
fn an_overlapping_route() {
    for (routes, words) in [
        ("ip route add 10.1.0.0/25 dev vpn", "10.1.0.0/25"),
        (
            "ip route add 10.0.0.0/8 dev vpn table 52; ip rule add table 52",
            "in table 52",
        ),
    ] {
        let host = need!(Host::new());
        let (_web, _vpn) = (launch(&host), host.neighbour("vpn", 1));
        host.sh(routes);
        assert!(!is_reached(&host));
        Why::of(&host, "8080").fails("route", &[words, "to vpn"]);
    }
}

#[test]
fn forwarding_that_is_off_for_the_host_or_for_one_link() {
    for (sysctl, words) in [
        ("ip_forward", "the whole host"),
        ("conf/eth0/forwarding", "off for eth0"),
        ("conf/net/forwarding", "off for net"),
    ] {
        let host = need!(Host::new());
        host.add_tool(&need!(tools::SYSCTL.get()));
        let _web = launch(&host);
        host.set_sysctl(&format!("ipv4/{sysctl}"), "0");
        let why = Why::of(&host, "8080");
        why.fails("forwarding", &[words])
            .is_mended_by_its_command(&host);
    }
}

#[test]
fn a_host_ip_that_the_host_no_longer_has() {
    let host = need!(Host::new());
    host.sh("exec ip address add 192.0.2.7/24 dev eth0");
    let web = Attachment::new(&network(), "web").port_on("192.0.2.7", 8080, SERVED_PORT);
    let _web = host.launch(web);
    Why::of(&host, "8080").is_clear_through("reply");
    host.sh("exec ip address delete 192.0.2.7/24 dev eth0");
    Why::of(&host, "8080").fails("host-ip", &["192.0.2.7", "no longer has", "192.0.2.1"]);
}

#[test]
fn nothing_that_listens_or_a_listener_on_localhost_alone() {
    for target in ["8080", "8080/udp"] {
        let host = need!(Host::new());
        let container = host.container("web");
        host.attach(web_on(&network()));
        Why::of(&host, target).fails("not-listening", &["10.1.0.2:80"]);
        container.sh("exec ip link set lo up");
        container.serve_on((LOCALHOST, SERVED_PORT));
        assert!(!is_reached(&host));
        Why::of(&host, target).fails("loopback-only", &["127.0.0.1:80", "0.0.0.0:80"]);
    }
}

#[test]
fn a_claim_that_waits() {
    let host = need!(Host::new());
    let _web = launch(&host);
    let _newer = host.launch(Attachment::new(&network(), "newer").port(8080, SERVED_PORT));
    Why::of(&host, "newer").fails("displaced", &["net/web/eth0"]);
    let why = Why::of(&host, "8080");
    why.is_clear_through("reply");
    assert_mentions(&why.0.to_string(), &["the claim of net/newer/eth0 waits"]);
}

#[test]
fn a_host_process_that_the_port_hides() {
    let host = need!(Host::new());
    let _web = launch(&host);
    let everywhere = (IpAddr::from([0; 4]), 8080);
    let _hidden = host.enter(|| TcpListener::bind(everywhere)).unwrap();
    let pid = format!("pid {}", std::process::id());
    Why::of(&host, "8080").fails("hidden-process", &["0.0.0.0:8080", &pid]);
}

#[test]
fn an_uplink_with_a_smaller_mtu() {
    let host = need!(Host::new());
    let _web = launch(&host);
    host.sh("exec ip link set eth0 mtu 1400");
    Why::of(&host, "8080").fails("mtu", &["eth0 has an MTU of 1400", "1500"]);
    let fitting = network().set("bridge", "mtu", 1400);
    let _small = host.launch(Attachment::new(&fitting, "small").port(8081, SERVED_PORT));
    Why::of(&host, "8081").is_clear_through("mtu");
}

/// The whole machine shares the limit, so the host is only shown a low one.
#[test]
fn a_full_conntrack_table() {
    let host = need!(Host::new());
    let web = launch(&host);
    host.assert_works(&web);
    let limit = "/proc/sys/net/netfilter/nf_conntrack_max";
    host.sh(&format!(
        "echo 3 > /run/limit; mount --bind /run/limit {limit}"
    ));
    Why::of(&host, "8080").fails("conntrack", &["of 3 entries", "nf_conntrack_max"]);
}

#[test]
fn any_difference_from_the_journal() {
    let host = need!(Host::new());
    let web = host.launch(Breakage::subject());
    let mut breakages = Breakage::all(&host, &web);
    // Each of these has a host of its own, since its probe may have to wait for silence.
    std::thread::scope(|scope| {
        for change in breakages.extract_if(.., |one| one.is_the_containers()) {
            scope.spawn(move || {
                let host = need!(Host::new());
                let web = host.launch(Breakage::subject());
                change.apply(&host, &web);
                let said = Why::of(&host, &web.attachment.id).0.to_string();
                assert_mentions(&said, &[&format!("holdfast repair {}", web.attachment.id)]);
            });
        }
    });
    for breakage in breakages {
        breakage.apply(&host, &web);
        let why = Why::of(&host, &web.attachment.id);
        assert_mentions(why.command(), &["holdfast repair"]);
        host.sh(why.command());
    }
    Why::of(&host, &web.attachment.id).is_clear_through("reply");
}

#[test]
fn a_port_that_nobody_publishes_or_whose_container_has_gone() {
    let host = need!(Host::new());
    let web = launch(&host);
    Why::of(&host, "80").fails("not-published", &["8080/tcp leads to 10.1.0.2:80"]);
    web.kill();
    Why::of(&host, "8080").fails("not-running", &["net/web/eth0 has gone"]);
}
