//! A steady UDP sender follows a port to its new container, at any address that is the host's.

use std::net::Ipv4Addr;

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(
    a_flow_to_a_second_loopback_address_follows_the_port,
    a_flow_to_an_address_of_a_local_route_follows_the_port,
);

#[track_caller]
fn assert_flow_follows_the_port(host: &Host, client: &Node, address: Ipv4Addr) {
    let launch = |id| host.launch(Attachment::new(&ipv4(), id).port(8080, SERVED_PORT));
    let first = launch("first");
    let flow = client.connect(Protocol::Udp, (address, 8080)).unwrap();
    assert_eq!(flow.ask().unwrap().server, "first");

    host.del(&first.attachment).unwrap();
    let second = launch("second");
    assert_eq!(flow.ask().unwrap().server, "second");

    host.del(&second.attachment).unwrap();
    // While nobody has the port, this is tracked as a flow to the host itself.
    flow.ask_briefly().unwrap_err();
    let _third = launch("third");
    // The refusal of that datagram may still be waiting on the socket.
    let answer = flow.ask().or_else(|_| flow.ask());
    assert_eq!(answer.unwrap().server, "third");
}

fn a_flow_to_a_second_loopback_address_follows_the_port(host: Host) {
    assert_flow_follows_the_port(&host, &host, Ipv4Addr::new(127, 0, 0, 2));
}

fn a_flow_to_an_address_of_a_local_route_follows_the_port(host: Host) {
    host.sh("exec ip route add local 203.0.113.0/24 dev lo");
    assert_flow_follows_the_port(&host, host.outside(), Ipv4Addr::new(203, 0, 113, 9));
}
