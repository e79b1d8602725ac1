use serde_json::json;

use super::*;
use crate::testing::{Scene, in_words, refusal, result_of};

fn scene(ip: &serde_json::Value) -> Scene {
    let mut scene = Scene::new(&DEFINITION, json!({"ipam": {"type": "static"}}));
    scene.granted = Some(result_of(
        &json!({"ips": [ip], "routes": [{"dst": "0.0.0.0/0"}]}),
    ));
    scene
}

#[test]
fn the_container_reaches_even_its_own_subnet_through_the_hosts_end() {
    let spec = scene(&json!({"address": "10.1.0.2/24", "gateway": "10.1.0.1"})).spec();
    let [outside, inside] = [LinkId::HostEnd, LinkId::Container].map(|id| spec.link(&id).unwrap());
    assert_eq!(
        in_words(&Vec::from_iter(outside.networks())),
        ["10.1.0.1/32"]
    );
    assert_eq!(in_words(&outside.routes), ["10.1.0.2/32"]);
    assert_eq!(
        in_words(&inside.routes),
        [
            "10.1.0.1/32",
            "0.0.0.0/0 via 10.1.0.1",
            "10.1.0.0/24 via 10.1.0.1"
        ]
    );
    assert_eq!(in_words(&inside.unwanted_routes), ["10.1.0.0/24"]);
    assert_eq!(spec.bridge(), None);
}

#[test]
fn the_result_lists_the_hosts_end_and_then_the_containers() {
    let result = scene(&json!({"address": "10.1.0.2/24", "gateway": "10.1.0.1"})).result();
    assert!(
        result
            .interfaces
            .iter()
            .map(|one| &one.name)
            .eq(["veth1", "eth0"])
    );
    assert_eq!(result.ips[0].interface, Some(1));
}

#[test]
fn it_needs_an_address_with_a_gateway() {
    assert!(refusal(&DEFINITION, json!({})).starts_with("ipam.type is missing"));
    let error = scene(&json!({"address": "10.1.0.2/24"}))
        .plan()
        .unwrap_err();
    assert!(error.message.contains("10.1.0.2/24 no gateway"), "{error}");
}
