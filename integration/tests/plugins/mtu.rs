//! Both ends of a veth, its bridge and the result agree on the MTU.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::lists::*;

fn mtu_of(node: &Node, link: &str) -> Value {
    node.link(link).unwrap()["mtu"].take()
}

fn mtus_of_veth(host: &Host, web: &Workload) -> [Value; 2] {
    [
        mtu_of(host, web.result().host_veth()),
        mtu_of(&web.container, "eth0"),
    ]
}

fn tuned_to(mtu: u32, network: Network) -> Network {
    network.then(json!({"type": "tuning", "mtu": mtu}))
}

#[test]
fn a_list_with_no_mtu_leaves_a_jumbo_bridge_as_it_is() {
    let host = need!(Host::new());
    host.sh("ip link add jumbo type bridge
             ip link add uplink mtu 9000 master jumbo type veth peer name far");

    let web = host.launch(web_on(&bridge().set("bridge", "bridge", "jumbo")));

    assert_eq!(mtu_of(&host, "jumbo"), 9000);
    assert_eq!(mtus_of_veth(&host, &web), [9000, 9000]);
    host.check_only(&web.attachment).unwrap();
}

#[test]
fn a_tuned_mtu_raises_the_hosts_end_and_never_lowers_it() {
    let own_mtu = bridge().set("bridge", "mtu", 1400);
    for (network, expected) in [
        (tuned_to(9000, bridge()), [9000, 9000]),
        (tuned_to(9000, ptp()).inside_checkpoint(), [9000, 9000]),
        (tuned_to(1450, own_mtu), [1450, 1450]),
        (tuned_to(1300, bridge()), [1500, 1300]),
    ] {
        let host = need!(Host::new());
        let web = host.launch(web_on(&network));
        assert_eq!(mtus_of_veth(&host, &web), expected);
        host.check_only(&web.attachment).unwrap();

        web.container.sh("exec ip link delete eth0");
        host.sh("exec holdfast repair");
        assert_eq!(mtus_of_veth(&host, &web), expected, "after a rebuild");
    }
}

#[test]
fn a_result_of_version_1_1_has_each_interfaces_mtu() {
    for (network, expected) in [
        (bridge().at_version("1.1.0"), json!([1500, 1500, 1500])),
        (
            tuned_to(1300, ptp().at_version("1.1.0")),
            json!([1500, 1300]),
        ),
        (
            macvlan().at_version("1.1.0").inside_checkpoint(),
            json!([1500]),
        ),
        (bridge(), json!([null, null, null])),
    ] {
        let host = need!(Host::new());
        let web = host.launch(web_on(&network));
        let interfaces = web.result().0["interfaces"].as_array().unwrap();
        assert_eq!(
            Value::from_iter(interfaces.iter().map(|one| one["mtu"].clone())),
            expected
        );
    }
}
