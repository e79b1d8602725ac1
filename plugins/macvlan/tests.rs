use serde_json::json;

use super::*;
use crate::testing::{RANDOM_MAC, Scene, refusal};

#[test]
fn with_no_keys_it_stands_on_the_default_routes_link_in_bridge_mode() {
    let spec = Scene::new(&DEFINITION, json!({})).spec();
    assert_eq!(
        spec.wiring_in_words().unwrap(),
        "macvlan in bridge mode on uplink"
    );
    assert_eq!(spec.container_mac(), Some(RANDOM_MAC));
}

#[test]
fn the_capabilitys_mac_wins_over_the_arguments_and_that_over_the_key() {
    let mac = |keys, args| {
        Scene::with_args(&DEFINITION, keys, args)
            .spec()
            .container_mac()
    };
    let last = |keys, args| mac(keys, args).unwrap().0[5];
    let (key, argument) = ("02:00:00:00:00:0a", "MAC=02:00:00:00:00:0b");
    assert_eq!(last(json!({"mac": key}), ""), 0xa);
    assert_eq!(last(json!({"mac": key}), argument), 0xb);
    assert_eq!(
        last(
            json!({"runtimeConfig": {"mac": "02:00:00:00:00:0c"}}),
            argument
        ),
        0xc
    );
    // It would become the parent's.
    assert_eq!(mac(json!({"mac": key, "mode": "passthru"}), ""), None);
}

#[test]
fn a_bad_key_is_named_with_its_value() {
    assert!(refusal(&DEFINITION, json!({"mode": "l2"})).starts_with("mode is \"l2\""));
    for (keys, start) in [
        (json!({"master": "eth9"}), "master is \"eth9\""),
        (json!({"mtu": 9000}), "mtu is 9000: expected at most 1500"),
        (json!({"linkInContainer": true}), "master is missing"),
    ] {
        let error = Scene::new(&DEFINITION, keys).plan().unwrap_err();
        assert!(error.message.starts_with(start), "{error}");
    }
}
