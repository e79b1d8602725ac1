use serde_json::{Value, json};

use super::*;
use crate::testing::{Scene, dual_stack, in_words};

fn route(destination: &str, gateway: Option<&str>) -> Route {
    let gateway = gateway.map(|one| one.parse().unwrap());
    Route::to(destination.parse().unwrap(), gateway)
}

fn scene(keys: Value) -> Scene {
    let mut scene = Scene::new(&DEFINITION, keys);
    scene.previous = Some(dual_stack());
    scene.host.routes = vec![
        route("0.0.0.0/0", Some("10.1.0.1")),
        route("10.9.0.0/16", Some("10.2.0.1")),
        route("10.1.0.0/24", None),
        route("fd00::/64", None),
    ];
    scene
}

#[test]
fn each_address_gets_the_next_free_table_with_its_routes_and_a_default() {
    let mut scene = scene(json!({}));
    let taken = RoutingRule::from([10, 7, 0, 2].into(), 101);
    scene.host.routing_rules.push(taken);
    let routing = scene.spec().policy_routing.unwrap();
    assert_eq!(
        in_words(&routing.rules),
        ["from 10.1.0.2 lookup 100", "from fd00::2 lookup 102"]
    );
    assert_eq!(
        in_words(&routing.routes),
        [
            "10.1.0.0/24 in table 100",
            "0.0.0.0/0 via 10.1.0.1 in table 100",
            "fd00::/64 in table 102",
            "::/0 via fd00::1 in table 102",
        ]
    );
    assert_eq!(routing.moved.len(), 4);
}

#[test]
fn a_repeat_plans_the_same_from_the_record_or_without_one_from_the_kernel() {
    let mut scene = scene(json!({}));
    let first = scene.spec();
    let routing = first.policy_routing.clone().unwrap();
    scene.host.routes.clone_from(&routing.routes);
    scene.host.routing_rules.clone_from(&routing.rules);
    let adopted = scene.spec().policy_routing.unwrap();
    assert_eq!(
        (adopted.rules, adopted.routes),
        (routing.rules, routing.routes)
    );
    scene.host.routes.clear();
    scene.recorded = first.clone();
    assert_eq!(scene.spec(), first);
}

#[test]
fn with_a_table_named_it_adds_only_rules() {
    assert_eq!(
        scene(json!({"table": 5000})).spec().adjustments_in_words(),
        [
            "rule from 10.1.0.2 lookup 5000",
            "rule from fd00::2 lookup 5000"
        ]
    );
}

fn main_routes_kept(routing: &PolicyRouting) -> Vec<String> {
    let kept = routing
        .routes
        .iter()
        .filter(|route| route.table() == MAIN_TABLE);
    kept.map(ToString::to_string).collect()
}

#[test]
fn gateways_and_source_hints_come_and_go_with_their_keys() {
    let keys = json!({"gateways": ["10.1.0.9"], "addSourceHints": true});
    let (mut plain, mut keyed) = (scene(json!({})), scene(keys));
    let (without, with) = (plain.spec(), keyed.spec());
    (plain.recorded, keyed.recorded) = (with.clone(), without.clone());
    let words = |spec: model::Spec| {
        let routing = spec.policy_routing.unwrap();
        [routing.routes, routing.moved]
            .map(|routes| std::collections::BTreeSet::from_iter(in_words(&routes)))
    };
    assert_eq!(words(plain.spec()), words(without));
    assert_eq!(words(keyed.spec()), words(with.clone()));

    let routing = with.policy_routing.unwrap();
    let mut defaults = in_words(&routing.routes);
    defaults.retain(|route| route.contains("/0 "));
    assert_eq!(
        defaults,
        [
            "0.0.0.0/0 via 10.1.0.9 in table 100",
            "::/0 via fd00::1 in table 101"
        ]
    );
    assert_eq!(main_routes_kept(&routing), ["10.1.0.0/24", "fd00::/64"]);
}
