use netfilter::{Backend, Flavour};
use serde_json::{Value, json};

use super::*;
use crate::testing::{Scene, dual_stack};

fn scene(mut keys: Value, host_ports: &[u16]) -> Scene {
    let mapping = |port| json!({"hostPort": port, "containerPort": 80});
    keys["runtimeConfig"] = json!({"portMappings": Vec::from_iter(host_ports.iter().map(mapping))});
    let mut scene = Scene::new(&DEFINITION, keys);
    scene.previous = Some(dual_stack());
    scene
}

#[test]
fn a_port_leads_to_the_first_address_of_each_family() {
    let mut scene = scene(json!({}), &[8080]);
    let previous = scene.previous.as_mut().unwrap();
    let second = cni::IpConfig {
        address: "10.2.0.2/24".parse().unwrap(),
        ..previous.ips[0]
    };
    previous.ips.push(second);
    let ports = scene.spec().ports.remove(0);
    let routes = ports.routes().map(|(port, to)| format!("{port} {to}"));
    assert!(routes.eq(["0.0.0.0:8080/tcp 10.1.0.2:80", "[::]:8080/tcp [fd00::2]:80"]));
}

#[test]
fn without_ports_it_plans_nothing() {
    assert_eq!(scene(json!({}), &[]).plan().unwrap(), []);
}

#[test]
fn a_key_that_only_iptables_has_chooses_it() {
    let backend = |keys| scene(keys, &[8080]).spec().ports[0].backend;
    assert_eq!(backend(json!({})), Backend::Nftables);
    assert_eq!(
        backend(json!({"markMasqBit": 3})),
        Backend::Iptables(Flavour::Nft)
    );
}

#[test]
fn check_revises_the_record_only_for_other_ports_and_keeps_its_back_end() {
    let recorded = scene(json!({"backend": "iptables"}), &[1, 2]).spec();
    let revised = |host_ports: &[u16]| {
        let mut scene = scene(json!({}), host_ports);
        scene.recorded = recorded.clone();
        scene
            .revise()
            .and_then(|edits| model::Spec::of(&edits).ports.pop())
    };
    assert_eq!((revised(&[2, 1]), revised(&[])), (None, None));
    let other = revised(&[3]).unwrap();
    assert_eq!(
        (other.backend, other.mappings.len()),
        (Backend::Iptables(Flavour::Nft), 1)
    );
}
