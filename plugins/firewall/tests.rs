use serde_json::{Value, json};

use super::*;
use crate::testing::{Scene, dual_stack};

fn scene(keys: Value) -> Scene {
    let mut scene = Scene::new(&DEFINITION, keys);
    scene.previous = Some(dual_stack());
    scene
}

fn forwarding(scene: &Scene) -> Forwarding {
    scene.spec().forwarding.unwrap()
}

#[test]
fn firewalld_is_used_where_it_answers_unless_iptables_is_named() {
    let uses = |keys, has_firewalld| {
        let mut scene = scene(keys);
        scene.host.has_firewalld = has_firewalld;
        let forwarding = forwarding(&scene);
        (forwarding.zone.is_some(), forwarding.passages.len())
    };
    assert_eq!(uses(json!({}), false), (false, 1));
    assert_eq!(uses(json!({}), true), (true, 0));
    assert_eq!(uses(json!({"backend": "iptables"}), true), (false, 1));
    assert_eq!(
        uses(json!({"ingressPolicy": "same-bridge"}), true),
        (true, 1)
    );
    assert!(scene(json!({"backend": "firewalld"})).plan().is_err());
}

#[test]
fn only_an_accept_rule_that_nomad_has_had_is_kept_in_the_admin_chain() {
    let accepts = |scene: &Scene| forwarding(scene).passages[0].admin_accepts.len();
    let mut others = scene(json!({}));
    others.host.admin_chain_accepts = true;
    assert_eq!(accepts(&others), 0);

    let mut nomads = scene(json!({"iptablesAdminChainName": NOMAD_ADMIN_CHAIN}));
    assert_eq!(accepts(&nomads), 0);
    nomads.host.admin_chain_accepts = true;
    nomads.recorded = nomads.spec();
    nomads.host.admin_chain_accepts = false;
    assert_eq!(accepts(&nomads), 2);
}
