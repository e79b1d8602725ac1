use model::LinkId;
use serde_json::json;

use super::*;
use crate::testing::{Scene, dual_stack};

#[test]
fn root_is_an_owner_like_any_other() {
    let spec = Scene::new(&DEFINITION, json!({"owner": 0, "bridge": "br0"})).spec();
    let options = TapOptions {
        owner: Some(0),
        ..TapOptions::default()
    };
    assert_eq!(spec.standalone(), Some(&Standalone::Tap(options)));
    assert_eq!(
        spec.link(&LinkId::Container).unwrap().master,
        LinkName::new("br0")
    );
}

#[test]
fn without_ipam_it_takes_no_address_from_a_result() {
    let mut scene = Scene::new(&DEFINITION, json!({}));
    scene.granted = Some(dual_stack());
    assert!(scene.result().ips.is_empty());
}
