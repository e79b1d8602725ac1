//! Another project's plugins, beside ours and inside `checkpoint`. The reference's stand in for them.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::lists::*;

/// `None` if this kernel cannot run it.
fn interface_plugin(host: &Host, name: &str) -> Option<Value> {
    let ipam = json!({"type": "host-local", "subnet": "10.1.0.0/24"});
    let has_links = ["host-device", "tap"].contains(&name) || host.has_links(name);
    has_links.then(
        || json!({"type": name, "master": "eth0", "vlanId": 5, "device": "lan", "ipam": ipam}),
    )
}

/// It is no real device, so it would not come back to the host by itself.
fn plug_in_a_device(host: &Host) {
    host.sh("exec ip link add lan up type veth peer name lan.far");
}

fn assert_keeps_its_address(name: &str) {
    for is_wrapped in [false, true] {
        let mut host = need!(Host::new());
        need!(host.install_reference(&[name]));
        let Some(plugin) = interface_plugin(&host, name) else {
            return;
        };
        let mut network = Network::new("net", "1.0.0", [plugin]).tuned();
        if is_wrapped {
            network = network.inside_checkpoint();
        }
        plug_in_a_device(&host);
        // On older kernels, the packaged `dummy` cannot use the name of a link on the host.
        let named = |id| Attachment::new(&network, id).ifname("net1");
        let earlier = host.launch(named("earlier"));
        host.del(&earlier.attachment).unwrap();
        let web = host.launch(named("web"));
        host.check_only(&web.attachment).unwrap();
        if is_wrapped {
            assert_eq!(host.attach(web.attachment.clone()).added(), web.result());
        }
        web.container.sh("exec ip link set net1 mtu 1300");
        for (repair, mtu) in [("repair", 1300), ("repair web", 1400)] {
            host.sh(&format!("exec holdfast {repair} >&2"));
            assert_eq!(web.container.link("net1").unwrap()["mtu"], mtu);
        }

        host.reboot();
        plug_in_a_device(&host);
        let again = host.launch(web.attachment.clone());
        assert_eq!(again.result().addresses(), web.result().addresses());
        again.kill();
        // Only a tag shows that it has died in this boot, or a veth, which our stand-in for a device is.
        let can_tell = is_wrapped || name == "host-device";
        wait_until("gc to tell", || {
            host.sh("exec holdfast gc");
            host.leases().is_empty() == can_tell
        });
    }
}

#[test]
fn host_device() {
    assert_keeps_its_address("host-device");
}

#[test]
fn a_veth_that_was_only_lent_to_a_container_serves_the_next_one() {
    for arrange in [Network::with_checkpoint, Network::inside_checkpoint] {
        let host = need!(Host::new());
        need!(host.install_reference(&["host-device"]));
        let plugin = interface_plugin(&host, "host-device").unwrap();
        let network = arrange(Network::new("net", "1.0.0", [plugin]));
        plug_in_a_device(&host);
        for name in ["earlier", "later"] {
            let attachment = Attachment::new(&network, name).arg("IP=10.1.0.7");
            let workload = host.launch(attachment);
            host.del(&workload.attachment).unwrap();
            assert!(!host.sh("exec ip link show lan.far").contains("holdfast"));
        }
    }
}

#[test]
fn vlan() {
    assert_keeps_its_address("vlan");
}

#[test]
fn tap() {
    assert_keeps_its_address("tap");
}

#[test]
fn dummy() {
    assert_keeps_its_address("dummy");
}

#[test]
fn vrf_passes_our_check_and_inside_checkpoint_is_run_again_on_a_rebuilt_link() {
    for is_wrapped in [false, true] {
        let host = need!(Host::new());
        need!(host.install_reference(&["vrf"]));
        if !host.has_links("vrf") {
            return;
        }
        // The packaged release loses the routes that have a gateway.
        let network = (bridge().set("bridge", "isDefaultGateway", false))
            .set("bridge", "isGateway", true)
            .then(json!({"type": "vrf", "vrfname": "blue"}));
        let network = if is_wrapped {
            network.inside_checkpoint()
        } else {
            network
        };
        let web = host.launch(Attachment::new(&network, "web"));
        host.check_only(&web.attachment).unwrap();
        assert_eq!(host.findings("error"), [""; 0]);

        web.container.sh("exec ip link delete eth0");
        host.sh("exec holdfast repair");
        assert_eq!(
            web.container.link("eth0").unwrap()["master"] == "blue",
            is_wrapped
        );
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}
