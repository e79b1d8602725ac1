//! `host-device`: the device always comes back as it was.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::lists::*;

const PCI_DEVICE: &str = "/sys/bus/pci/devices/0000:00:09.0";

fn network() -> Network {
    Network::standalone("host-device", 9)
}

/// With settings that no new link has.
fn equipped() -> Result<Host, Missing> {
    let host = Host::new()?;
    host.equip(&network());
    host.sh("exec ip link set lan mtu 1450 txqueuelen 77 alias 'to the LAN' up");
    Ok(host)
}

fn settings(host: &Host) -> [Value; 6] {
    let link = host.link(DEVICE).expect("the device on the host");
    ["address", "mtu", "txqlen", "ifalias", "flags", "altnames"].map(|key| link[key].clone())
}

fn rearrange(web: &Workload) {
    web.container
        .sh("exec ip link set eth0 mtu 1300 txqueuelen 5 address 02:00:00:00:dd:02 promisc on");
}

#[test]
fn it_comes_back_with_its_name_and_settings_although_del_has_no_namespace() {
    let host = need!(equipped());
    let before = settings(&host);
    for is_mounted in [true, false] {
        let web = host.launch(web_on(&network()));
        assert_eq!((host.link(DEVICE), web.result().mac()), (None, DEVICE_MAC));
        rearrange(&web);
        if !is_mounted {
            host.sh("umount --lazy /run/netns/web; rm /run/netns/web");
        }
        host.del(&web.attachment.bare()).unwrap();
        assert_eq!(settings(&host), before);
        assert_gone(&host, &web.container);
        assert!(!web.container.sh("exec ip link show").contains("holdfast"));
        if is_mounted {
            web.kill();
        }
    }
}

#[test]
fn one_that_the_kernel_has_returned_gets_them_back_from_del_gc_or_the_next_add() {
    let host = need!(equipped());
    let before = settings(&host);
    let next = || {
        let next = host.launch(Attachment::new(&network(), "next"));
        assert_eq!(next.result().mac(), DEVICE_MAC);
        next
    };
    for cure in ["DEL", "gc", "ADD"] {
        let web = host.launch(web_on(&network()));
        rearrange(&web);
        host.take_interface(&web.container);
        let dead = web.kill();
        match cure {
            "DEL" => host.del(&dead.bare()).unwrap(),
            "gc" => wait_until("gc to find it dead", || {
                host.sh("exec holdfast gc");
                host.journals().is_empty()
            }),
            _ => {
                let next = next();
                host.del(&dead).unwrap();
                assert_has_traffic(&host, &next);
                host.del(&next.attachment).unwrap();
            }
        }
        assert_eq!(settings(&host), before, "after {cure}");
        host.assert_clean();
    }
}

#[test]
fn a_failed_add_leaves_it_as_it_was() {
    let host = need!(equipped());
    let before = settings(&host);
    let unreachable = json!([{"dst": "198.51.100.0/24", "gw": "203.0.113.1"}]);
    let (_container, network) = (
        host.container("web"),
        network().set("host-device", "ipam.routes", unreachable),
    );
    host.add(&mut web_on(&network))
        .unwrap_err()
        .assert_mentions(&["198.51.100.0/24"]);
    assert_eq!(settings(&host), before);
    host.assert_clean();
}

#[test]
fn a_device_that_is_lent_is_neither_lent_again_nor_taken_by_a_strangers_del() {
    let host = need!(equipped());
    let network = network().set("host-device", "ipam", json!({}));
    let web = host.launch(web_on(&network));
    let _container = host.container("second");
    let mut second = Attachment::new(&network, "second");
    host.add(&mut second)
        .unwrap_err()
        .assert_mentions(&["lent it to net/web/eth0"]);
    host.del(&second.in_netns(&web.container.path())).unwrap();
    host.check_only(&web.attachment).unwrap();
}

#[test]
fn if_another_link_has_taken_its_name_del_says_so_and_a_retry_ends_right() {
    let host = need!(equipped());
    let before = settings(&host);
    let web = host.launch(web_on(&network()));
    host.sh("exec ip link add lan type bridge");
    host.del(&web.attachment)
        .unwrap_err()
        .assert_mentions(&["lan is back as dev", "rename"]);
    host.sh("exec ip link delete lan");
    host.del(&web.attachment).unwrap();
    assert_eq!(settings(&host), before);
    host.assert_clean();
}

/// Only the files that the plugin reads are real.
fn plug_into_pci_bus(host: &Host, driver: &str) {
    host.sh(&format!(
        "mount -t tmpfs tmpfs /sys/bus
         mkdir -p {PCI_DEVICE}/virtio3/net/lan
         echo DRIVER={driver} > {PCI_DEVICE}/uevent"
    ));
}

#[test]
fn it_is_found_by_its_mac_its_path_or_its_place_on_a_bus() {
    let host = need!(equipped());
    plug_into_pci_bus(&host, "virtio-pci");
    host.sh("mount -t tmpfs tmpfs /sys/devices; mkdir -p /sys/devices/slot/net/lan");
    let unnamed = network().set("host-device", "device", "").set(
        "host-device",
        "capabilities.deviceID",
        true,
    );
    let by = |key, value| web_on(&unnamed.clone().set("host-device", key, value));
    for attachment in [
        by("hwaddr", DEVICE_MAC),
        by("kernelpath", "/sys/devices/slot"),
        by("pciBusID", "0000:00:09.0"),
        web_on(&unnamed).capability("deviceID", json!("0000:00:09.0")),
    ] {
        let web = host.launch(attachment);
        assert_has_traffic(&host, &web);
        host.check_only(&web.attachment).unwrap();
        host.del(&web.attachment).unwrap();
        web.kill();
    }
    host.assert_clean();
}

#[test]
fn a_device_that_a_program_drives_keeps_its_address_while_its_container_lives() {
    let host = need!(Host::new());
    plug_into_pci_bus(&host, "vfio-pci");
    let network =
        Network::stacked("net", "host-device", 1).set("host-device", "pciBusID", "0000:00:09.0");
    let web = host.launch(web_on(&network));
    assert_eq!(web.container.link("eth0"), None);
    assert_eq!(host.attach(web.attachment.clone()).added(), web.result());
    host.sh("exec holdfast gc");
    host.check_only(&web.attachment).unwrap();
    assert_eq!(host.findings("error"), [""; 0]);

    let (address, dead) = (web.result().ipv4(), web.kill());
    let next = host.launch(Attachment::new(&network, "next"));
    assert_eq!(next.result().ipv4(), address);
    for attachment in [dead, next.attachment] {
        host.del(&attachment).unwrap();
    }
    host.assert_clean();
}
