//! `--outbound`.

use holdfast_integration::*;

use crate::support::*;

const ASK: &str = "web --outbound 192.0.2.2:7";

on_each_backend!(the_way_out_shows_the_address_that_the_far_side_would_see);

fn the_way_out_shows_the_address_that_the_far_side_would_see(host: Host) {
    let _web = launch(&host);
    let why = Why::of(&host, ASK);
    why.is_clear_through("mtu");
    assert_mentions(&why.0.to_string(), &["it leaves as 192.0.2.1"]);
}

#[test]
fn a_drop_on_the_way_out_is_named() {
    let host = need!(Host::new());
    let web = launch(&host);
    let server = host.outside_server(HOST_V4);
    host.sh("exec iptables -A CNI-ADMIN -d 192.0.2.2 -p tcp -j DROP");
    assert!(web.container.ask_briefly(Protocol::Tcp, server).is_err());

    host.sh(Why::of(&host, ASK)
        .fails("drop", &["rule 1 in chain CNI-ADMIN"])
        .command());

    web.container.tcp(server).unwrap();
}

#[test]
fn a_missing_route_is_named_on_either_side() {
    let host = need!(Host::new());
    let _web = launch(&host);
    Why::of(&host, "web --outbound 2001:db8::2").fails("route", &["no IPv6 address"]);
    host.sh("exec ip route add unreachable 192.0.2.2");
    Why::of(&host, ASK).fails("route", &["the host has no route to 192.0.2.2"]);
}
