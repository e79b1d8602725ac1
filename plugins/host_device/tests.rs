use serde_json::{Value, json};

use super::*;
use crate::testing::{Scene, dual_stack, refusal};

fn device_of(keys: Value, uevent: Option<&str>) -> Result<String> {
    let mut scene = Scene::new(&DEFINITION, keys);
    scene.host.file = uevent.map(String::from);
    scene
        .plan()
        .map(|_| scene.spec().wiring_in_words().unwrap())
}

#[test]
fn each_key_names_the_device() {
    let infiniband = ["AB"; 20].join(":");
    for (keys, device) in [
        (
            json!({"device": "ens5", "hwaddr": "02:00:00:00:00:01"}),
            "ens5",
        ),
        (json!({"hwaddr": "02-00-00-00-00-0A"}), "02:00:00:00:00:0a"),
        (json!({"hwaddr": infiniband}), &infiniband.to_lowercase()),
        (json!({"kernelpath": "/sys/devices/a"}), "/sys/devices/a"),
        (json!({"pciBusID": "0:1"}), "/sys/bus/pci/devices/0:1"),
        (
            json!({"pciBusID": "0:1", "runtimeConfig": {"deviceID": "0:2"}}),
            "/sys/bus/pci/devices/0:2",
        ),
    ] {
        assert_eq!(
            device_of(keys, Some("DRIVER=e1000")),
            Ok(format!("device {device}"))
        );
    }
    let error = device_of(json!({"device": "ens5", "pciBusID": "0:1"}), None).unwrap_err();
    assert!(error.message.starts_with("the host has no device at"));
}

#[test]
fn a_device_that_a_program_drives_has_its_addresses_only_in_the_result() {
    let mut scene = Scene::new(
        &DEFINITION,
        json!({"pciBusID": "0:1", "ipam": {"type": "other"}}),
    );
    scene.host.file = Some("PCI_ID=1\nDRIVER=vfio-pci\n".into());
    scene.granted = Some(dual_stack());
    assert!(scene.spec().container_addresses().is_empty());
    assert_eq!(scene.result().ips.len(), 2);
}

#[test]
fn a_bad_key_is_named() {
    for (keys, start) in [
        (json!({}), "device is missing"),
        (json!({"hwaddr": "02:00"}), "hwaddr is"),
        (json!({"kernelpath": "/proc"}), "kernelpath is"),
        (json!({"pciBusID": "../a"}), "pciBusID is"),
    ] {
        assert!(refusal(&DEFINITION, keys).starts_with(start), "{start}");
    }
}
