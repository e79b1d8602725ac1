use serde_json::json;

use super::*;
use crate::testing::{Scene, refusal};

#[test]
fn it_has_its_parents_mac() {
    let keys = json!({"master": "up0", "vlanId": 7, "ipam": {"type": "other"}});
    let spec = Scene::new(&DEFINITION, keys).spec();
    assert_eq!(spec.wiring_in_words().unwrap(), "VLAN 7 on up0");
    assert_eq!(spec.container_mac(), None);
}

#[test]
fn it_needs_a_parent_an_ipam_plugin_and_a_valid_id() {
    for (keys, start) in [
        (json!({"ipam": {"type": "other"}}), "master is missing"),
        (json!({"master": "up0"}), "ipam.type is missing"),
        (json!({"vlanId": 4095}), "vlanId is 4095"),
    ] {
        assert!(refusal(&DEFINITION, keys).starts_with(start), "{start}");
    }
}
