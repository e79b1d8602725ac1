use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::lists::*;

const DATAGRAM: usize = 1000;
const SENT: usize = 80;
/// In bytes. As much again may wait in the queue.
const BURST: usize = 4000;
const BYTES_PER_SECOND: usize = 4000;

fn limit(direction: &str) -> Value {
    json!({format!("{direction}Rate"): BYTES_PER_SECOND * 8, format!("{direction}Burst"): BURST * 8})
}

fn with_capability(network: Network) -> Network {
    network.then(json!({"type": "bandwidth", "capabilities": {"bandwidth": true}}))
}

/// Sends a burst. Returns how many datagrams arrived, and how many a limit would have let through in
/// the time that it took.
fn flood(from: &Node, to: &Node, address: std::net::IpAddr) -> (usize, usize) {
    let receiver = to
        .enter(|| UdpSocket::bind(SocketAddr::new(address, 0)))
        .unwrap();
    receiver
        .set_read_timeout(Some(Duration::from_millis(600)))
        .unwrap();
    let sender = from.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let start = Instant::now();
    for _ in 0..SENT {
        sender
            .send_to(&[0; DATAGRAM], receiver.local_addr().unwrap())
            .unwrap();
    }
    let sending = start.elapsed().as_secs_f64() + 1.0;
    // A wait with a timeout is cut short when another test's child ends.
    let outcomes = std::iter::repeat_with(|| {
        receiver
            .recv(&mut [0; DATAGRAM])
            .map_err(|error| error.kind())
    });
    let outcomes = outcomes.filter(|outcome| *outcome != Err(std::io::ErrorKind::Interrupted));
    let arrived = outcomes.take(SENT).take_while(Result::is_ok);
    let allowed = 2 * BURST + (BYTES_PER_SECOND as f64 * sending) as usize;
    (arrived.count(), allowed / DATAGRAM)
}

#[track_caller]
fn assert_limits(host: &Host, web: &Workload, direction: &str) {
    // Each side learns the other's MAC.
    host.assert_reaches((web.result().ipv4(), SERVED_PORT), "web");
    let inward = flood(host, &web.container, web.result().ipv4());
    let outward = flood(&web.container, host, HOST_V4);
    let ((limited, allowed), (free, _)) = match direction {
        "ingress" => (inward, outward),
        _ => (outward, inward),
    };
    assert!(
        (1..=allowed).contains(&limited),
        "{limited} passed the {direction} limit"
    );
    assert_eq!(free, SENT, "the other way");
}

#[test]
fn each_limit_holds_back_real_traffic_also_on_a_rebuilt_link() {
    for (network, direction) in [(bridge(), "ingress"), (ptp(), "egress")] {
        let host = need!(Host::new());
        let web = web_on(&with_capability(network)).capability("bandwidth", limit(direction));
        let web = host.launch(web);
        assert_limits(&host, &web, direction);
        web.container.sh("exec ip link delete eth0");
        host.sh("exec holdfast repair");
        assert_limits(&host, &web, direction);
    }
}

#[test]
fn each_loss_is_named_and_mended() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&bridge().shaped()));
    let veth = web.result().host_veth();
    let ifb = &web.result().0["interfaces"][3]["name"];
    for (script, words) in [
        (
            format!("tc qdisc delete dev {veth} root"),
            "ingress limit of 80000000 bit/s on eth0 is missing",
        ),
        (
            format!("tc qdisc change dev {veth} root tbf rate 1mbit burst 9k limit 9k"),
            "set to 1000000 bit/s",
        ),
        (format!("tc qdisc delete dev {ifb} root"), "egress limit"),
        (
            format!("tc qdisc delete dev {veth} ingress"),
            "not redirected",
        ),
        (format!("ip link set {ifb} down"), "is down"),
        (format!("ip link delete {ifb}"), "is missing"),
    ] {
        assert_mends(&host, &web, &[words], || drop(host.sh(&script)));
    }
}

#[test]
fn its_del_alone_leaves_the_container_working_and_unlimited() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&bridge().shaped()));
    host.run(&host.call("bandwidth", Verb::Del, &web.attachment))
        .unwrap();
    host.assert_works(&web);
    let queues = host.sh("tc qdisc show; ip link show type ifb");
    assert!(
        !["tbf", "ingress", "bwp"]
            .iter()
            .any(|word| queues.contains(word)),
        "{queues}"
    );
}

#[test]
fn it_leaves_other_programs_queues_alone() {
    for (discipline, word) in [("root handle 5: pfifo", "pfifo"), ("clsact", "redirect")] {
        let host = need!(Host::new());
        let mut web = host.launch(web_on(&bridge()));
        host.sh(&format!(
            "exec tc qdisc add dev {} {discipline}",
            web.result().host_veth()
        ));
        let before = (host.sh("exec tc qdisc show"), host.leftovers());
        web.attachment.network = bridge().shaped();
        let refusal = host.run(&host.call("bandwidth", Verb::Add, &web.attachment));
        refusal.unwrap_err().assert_mentions(&[word]);
        assert_eq!((host.sh("exec tc qdisc show"), host.leftovers()), before);
        host.assert_works(&web);
    }
}

#[test]
fn two_interfaces_of_one_container_on_one_network_each_have_their_own_limits() {
    let host = need!(Host::new());
    let network = bridge().set("bridge", "isDefaultGateway", false).shaped();
    let first = host.launch(Attachment::new(&network, "web"));
    let second = host.attach(Attachment::new(&network, "web").ifname("eth1"));
    assert_eq!(
        host.ip("link show type ifb")
            .iter()
            .filter(|one| one["operstate"] != "DOWN")
            .count(),
        2
    );
    host.del(&second).unwrap();
    host.del(&second).unwrap();
    host.check_only(&first.attachment).unwrap();
    host.del(&first.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn a_container_that_returns_without_a_limit_has_none() {
    let host = need!(Host::new());
    let network = with_capability(bridge());
    let limited = host.launch(web_on(&network).capability("bandwidth", limit("egress")));
    let web = host.launch(limited.kill().without_runtime_config());
    assert_eq!(host.leftovers().links, [web.result().host_veth()]);
    assert_eq!(flood(&web.container, &host, HOST_V4).0, SENT);
}

#[test]
fn the_reference_accepts_the_limits_that_kubernetes_asks_for_once_they_are_handed_back() {
    let host = need!(Host::new());
    let burst = u32::MAX;
    let limits = json!({"IngressRate": 1_000_000, "IngressBurst": burst, "EgressRate": 40_000_000_000_u64, "EgressBurst": burst});
    let web = host.launch(web_on(&with_capability(bridge())).capability("bandwidth", limits));
    host.assert_works(&web);
    host.check_only(&web.attachment).unwrap();
    need!(host.put_reference_back());
    host.sh(&format!("exec holdfast hand-back --cni-path {CNI_PATH}"));
    host.check_only(&web.attachment).unwrap();
}

#[test]
fn it_refuses_half_a_limit_and_an_interface_with_no_end_on_the_host() {
    let host = need!(Host::new());
    let half = bridge().shaped().set("bandwidth", "egressBurst", 0);
    assert_refused(&host, &half, &["egressBurst is 0"]);
    assert_refused(&host, &macvlan().shaped(), &["eth0", "no veth"]);
}

#[test]
fn a_burst_too_long_for_the_kernel_does_not_wrap_round() {
    let limit = json!({"ingressRate": 1_000_000, "ingressBurst": 274_880_000});
    let web = web_on(&with_capability(bridge())).capability("bandwidth", limit);
    let host = need!(Host::new());
    let ours = host.launch(web.clone());
    host.assert_reaches((ours.result().ipv4(), SERVED_PORT), "web");
    assert_eq!(flood(&host, &ours.container, ours.result().ipv4()).0, SENT);

    let host = need!(Host::options().plugins(Plugins::Reference).start());
    let theirs = host.launch(web);
    host.install_ours();
    host.check_only(&theirs.attachment).unwrap();
}
