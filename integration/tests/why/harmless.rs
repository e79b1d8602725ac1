//! No application and no other machine sees a probe, and nothing outlasts the command.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use holdfast_integration::*;

use crate::support::*;
use crate::waiting::start_waiting;

/// All that a run could leave, on the host and in the container.
fn state(host: &Host, container: &Node) -> [String; 2] {
    let script = "nft list tables; ip -o link show | cut -d: -f2; ip route; ip rule; ls /run/netns";
    [host.sh(script), container.sh(script)]
}

/// Counts the TCP and UDP packets that reach a machine.
fn count_arrivals(node: &Node) -> impl Fn() -> bool {
    node.sh("exec nft 'table inet seen { chain arrivals {
        type filter hook prerouting priority -400; meta l4proto { tcp, udp } counter; }; }'");
    || {
        !node
            .sh("exec nft list table inet seen")
            .contains("packets 0 ")
    }
}

#[test]
fn the_application_sees_no_probe() {
    let host = need!(Host::new());
    let container = host.container("web");
    let address = (IpAddr::from([0; 4]), SERVED_PORT);
    let tcp = container.enter(|| TcpListener::bind(address)).unwrap();
    let udp = container.enter(|| UdpSocket::bind(address)).unwrap();
    host.attach(web_on(&network()));

    for target in ["8080", "8080/udp", "127.0.0.1:8080"] {
        Why::of(&host, target).is_clear_through("reply");
    }

    tcp.set_nonblocking(true)
        .and(udp.set_nonblocking(true))
        .unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(
        udp.recv(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    host.add_tool(&need!(tools::CONNTRACK.get()));
    assert_eq!(host.sh("conntrack -L -p tcp; conntrack -L -p udp"), "");
}

#[test]
fn no_probe_leaves_the_host_even_if_a_rule_sends_it_elsewhere() {
    let host = need!(Host::new());
    let web = launch(&host);
    let has_had_any = count_arrivals(host.outside());

    Why::of(&host, "web --outbound 192.0.2.2:7").is_clear_through("nat");
    Why::of(&host, "web --outbound 192.0.2.2:7/udp").is_clear_through("nat");
    host.sh("exec iptables -t nat -I PREROUTING -p tcp --dport 8080 -j DNAT --to 192.0.2.2");
    Why::of(&host, "8080").fails("foreign-dnat", &[]);

    assert!(!has_had_any());
    web.container.tcp(host.outside_server(HOST_V4)).unwrap();
    assert!(has_had_any());
}

#[test]
fn a_kill_at_any_moment_leaves_nothing_behind() {
    const KILLS: u32 = 40;
    let host = need!(Host::new());
    let web = launch(&host);
    let before = state(&host, &web.container);
    let start = || {
        let mut command = host.command("holdfast");
        command
            .args(["why", "8080"])
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    let began = Instant::now();
    assert!(start().wait().unwrap().success());
    let whole_run: Duration = began.elapsed();
    assert_eq!(state(&host, &web.container), before);

    let mut waiting = start_waiting(&host);
    assert_ne!(state(&host, &web.container), before);
    waiting.kill().and_then(|()| waiting.wait()).unwrap();
    for step in 0..KILLS {
        let mut child = start();
        thread::sleep(whole_run * step / KILLS);
        child.kill().and_then(|()| child.wait()).unwrap();
    }

    wait_until("the kernel to clear up", || {
        state(&host, &web.container) == before
    });
    host.assert_works(&web);
}
