//! Bridges that the operator made, and the host's own namespace as a container.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

fn bridge_mac(host: &Host) -> Value {
    host.link("net").expect("the bridge")["address"].take()
}

/// Starts containers and removes them one by one. Returns the MAC that the bridge had throughout.
#[track_caller]
fn mac_while_containers_come_and_go(host: &Host) -> Value {
    let launch = |id| host.launch(Attachment::new(&ipv4(), id));
    let mut workloads = vec![launch("first")];
    let mac = bridge_mac(host);
    workloads.extend(["second", "third", "fourth"].map(launch));
    while !workloads.is_empty() {
        assert_eq!(bridge_mac(host), mac, "with {} containers", workloads.len());
        workloads
            .iter()
            .for_each(|workload| host.assert_works(workload));
        host.del(&workloads.remove(0).attachment).unwrap();
    }
    mac
}

#[test]
fn a_gateway_bridge_made_with_no_mac_keeps_one() {
    let host = need!(Host::new());
    host.sh("exec ip link add net type bridge");
    let mac = mac_while_containers_come_and_go(&host);
    assert_eq!(bridge_mac(&host), mac);
}

#[test]
fn a_gateway_bridge_keeps_the_mac_that_it_took_from_its_uplink() {
    let host = need!(Host::new());
    // A bridge follows its lowest port, and any container's would be lower than this.
    let mac = "fe:ff:ff:ff:ff:fe";
    host.sh(&format!(
        "ip link add net type bridge
         ip link add uplink address {mac} master net type veth peer name switch"
    ));
    assert_eq!(mac_while_containers_come_and_go(&host), mac);
}

#[test]
fn a_gateway_bridge_keeps_the_mac_that_the_operator_gave_it() {
    let host = need!(Host::new());
    let mac = "02:00:00:00:00:77";
    host.sh(&format!("exec ip link add net address {mac} type bridge"));
    assert_eq!(mac_while_containers_come_and_go(&host), mac);
}

#[test]
fn the_hosts_own_namespace_is_attached_when_the_override_is_set() {
    for value in ["1", "true"] {
        let host = need!(Host::options().env("CNI_NETNS_OVERRIDE", value).start());
        let ipam = json!({"type": "host-local", "subnet": SUBNET_V4});
        let network = Network::new(
            "net",
            "1.0.0",
            [json!({"type": "bridge", "bridge": "net", "ipam": ipam})],
        );
        let web = host.launch(Attachment::new(&network, "web"));
        let own_namespace = host.network_path().display().to_string();

        let own = host.attach(
            Attachment::new(&network, "own")
                .ifname("own0")
                .in_netns(&own_namespace),
        );

        let seen = host.assert_reaches((web.result().ipv4(), SERVED_PORT), "web");
        assert_eq!(seen, own.added().ipv4());
        host.check(&own).unwrap();
        host.del(&own).unwrap();
        host.del(&web.attachment).unwrap();
        host.assert_clean();
        host.assert_reaches(host.outside_server(HOST_V4), "outside");
    }
}
