use kernel::Link;
use serde_json::{Value, json};

use super::*;
use crate::testing::{Scene, dual_stack, in_words, link, refusal};

fn scene(keys: Value) -> Scene {
    let mut scene = Scene::new(&DEFINITION, keys);
    scene.previous = Some(dual_stack());
    let red = Link {
        table: Some(1),
        ..link("red")
    };
    scene.host.links = vec![(LinkId::Container, link("eth0")), (LinkId::Loopback, red)];
    scene
}

#[test]
fn it_takes_the_listed_table_or_else_the_vrfs_own_or_else_a_free_one() {
    for (keys, table) in [
        (json!({"vrfname": "blue", "table": 7}), 7),
        (json!({"vrfname": "red"}), 1),
        (json!({"vrfname": "blue"}), 2),
    ] {
        assert_eq!(
            scene(keys)
                .spec()
                .policy_routing
                .unwrap()
                .vrf
                .unwrap()
                .table,
            table
        );
    }
    assert!(refusal(&DEFINITION, json!({})).starts_with("vrfname is missing"));
}

#[test]
fn only_the_routes_that_the_kernel_does_not_make_are_moved() {
    let mut scene = scene(json!({"vrfname": "blue"}));
    let route = |to: &str, via: &str| Route::to(to.parse().unwrap(), via.parse().ok());
    scene.host.addresses = vec!["10.1.0.2/24".parse().unwrap()];
    scene.host.routes = vec![
        route("0.0.0.0/0", "10.1.0.1"),
        route("10.1.0.0/24", ""),
        route("10.1.0.1/32", ""),
        route("10.1.0.255/32", "").in_table(255),
        route("10.2.0.0/16", "10.1.0.1").in_table(9),
    ];
    let expected = [
        "10.1.0.1/32 in table 2",
        "0.0.0.0/0 via 10.1.0.1 in table 2",
        "10.2.0.0/16 via 10.1.0.1 in table 9",
    ];
    assert_eq!(
        in_words(&scene.spec().policy_routing.unwrap().routes),
        expected
    );
}
