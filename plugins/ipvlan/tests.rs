use serde_json::json;

use super::*;
use crate::testing::{Scene, dual_stack, in_words, result_of};

#[test]
fn an_earlier_plugin_may_supply_the_parent_and_the_addresses() {
    let mut scene = Scene::new(&DEFINITION, json!({"mode": "l3s"}));
    assert!(
        scene
            .plan()
            .unwrap_err()
            .message
            .starts_with("ipam.type is missing")
    );
    let earlier = json!({"interfaces": [{"name": "up7"}], "ips": [{"address": "10.1.0.2/24"}]});
    scene.previous = Some(result_of(&earlier));
    let spec = scene.spec();
    assert_eq!(spec.wiring_in_words().unwrap(), "ipvlan in l3s mode on up7");
    assert_eq!(in_words(&spec.container_networks()), ["10.1.0.2/24"]);
    assert_eq!(spec.container_mac(), None);
    assert_eq!(scene.result().ips[0].interface, Some(0));
}

#[test]
fn its_own_interface_in_a_result_is_not_taken_for_the_parent() {
    let mut scene = Scene::new(&DEFINITION, json!({}));
    scene.previous = Some(dual_stack());
    assert_eq!(scene.spec().stacked().unwrap().parent.to_string(), "uplink");
}
