use kernel::Link;
use kernel::Mac;
use model::{Resource, Scope};
use netfilter::{Backend, Flavour};
use serde_json::{Value, json};

use super::*;
use crate::testing::{HOST_END_MAC, RANDOM_MAC, Scene, result_of};

/// With one address, for which IPAM has named no gateway.
fn scene(mut keys: Value) -> Scene {
    keys["ipam"] = json!({"type": "dhcp"});
    let mut scene = Scene::new(&DEFINITION, keys);
    scene.granted = Some(result_of(&json!({"ips": [{"address": "10.1.0.7/24"}]})));
    scene
}

fn shared(name: &str) -> LinkId {
    LinkId::Shared(LinkName::new(name).unwrap())
}

fn link_with(mac: Mac) -> Link {
    Link {
        mac,
        ..Link::default()
    }
}

#[test]
fn without_is_gateway_the_host_gets_no_address_and_does_not_forward() {
    let spec = scene(json!({})).spec();
    assert_eq!(spec.container_networks(), ["10.1.0.7/24".parse().unwrap()]);
    assert_eq!(spec.bridge().map(|name| &**name), Some("cni0"));
    assert!(spec.gateway().is_none() && spec.ip_forwarding.is_empty() && spec.masquerade.is_none());
}

#[test]
fn a_default_gateway_is_the_subnets_first_address_and_gives_a_route() {
    let scene =
        scene(json!({"isDefaultGateway": true, "ipMasq": true, "ipMasqBackend": "iptables"}));
    let (spec, gateway) = (scene.spec(), "10.1.0.1".parse().ok());
    assert!(
        spec.gateway()
            .unwrap()
            .1
            .networks()
            .eq(["10.1.0.1/24".parse().unwrap()])
    );
    assert!(spec.ip_forwarding.iter().eq(&[Family::V4]));
    assert_eq!(spec.masquerade, Some(Backend::Iptables(Flavour::Nft)));
    let route = Route::to(Family::V4.everything(), gateway);
    assert_eq!(spec.link(&LinkId::Container).unwrap().routes, [route]);
    let result = scene.result();
    assert_eq!(
        (result.routes, result.ips[0].gateway),
        (vec![route], gateway)
    );
    assert_eq!(
        result.interfaces[result.ips[0].interface.unwrap()].name,
        "eth0"
    );
    assert_eq!(result.interfaces[1].ethernet(), Some(HOST_END_MAC));
}

#[test]
fn before_an_external_ipam_has_answered_there_are_links_and_no_addresses() {
    let mut scene = scene(json!({"isGateway": true}));
    scene.granted = None;
    let spec = scene.spec();
    assert!(spec.link(&LinkId::Container).unwrap().up);
    assert!(
        spec.container_networks().is_empty() && spec.gateway().is_none() && spec.granted.is_none()
    );
}

#[test]
fn a_vlans_gateway_is_a_port_of_its_own_that_is_built_after_the_bridge() {
    let keys = json!({"isGateway": true, "hairpinMode": true, "vlan": 7, "vlanTrunk": [{"id": 9}]});
    let scene = scene(keys);
    let (edits, spec) = (scene.plan().unwrap(), scene.spec());
    let name = spec.gateway().unwrap().0.clone();
    assert_eq!(&*name, "cni0.7");
    let port = spec
        .link(&LinkId::PeerOf(name.clone()))
        .unwrap()
        .port
        .clone()
        .unwrap();
    assert_eq!(
        (port.flags.hairpin, port.vlans.unwrap().memberships().len()),
        (false, 1)
    );
    let order = Scope::of(&edits).build_order(&spec);
    let links = order
        .iter()
        .filter(|one| matches!(one, Resource::Link(_)))
        .filter_map(Resource::link);
    let expected = [
        shared("cni0"),
        LinkId::PeerOf(name),
        shared("cni0.7"),
        LinkId::HostEnd,
        LinkId::Container,
    ];
    assert!(links.eq(&expected));
    assert_eq!(scene.result().interfaces[3].name, "cni0.7");
}

#[test]
fn the_containers_mac_is_the_asked_the_recorded_the_present_or_a_new_one() {
    let [asked, recorded, present] = [3, 4, 5].map(|last| Mac([2, 0, 0, 0, 0, last]));
    let mut plain = scene(json!({}));
    assert_eq!(plain.spec().container_mac(), Some(RANDOM_MAC));
    plain
        .host
        .links
        .push((LinkId::Container, link_with(present)));
    assert_eq!(plain.spec().container_mac(), Some(present));
    plain.recorded.apply(Edit::Set(
        LinkId::Container,
        Attribute::Mac(recorded, Hold::AtFirst),
    ));
    assert_eq!(plain.spec().container_mac(), Some(recorded));

    let mut asking = scene(json!({"runtimeConfig": {"mac": asked.to_string()}}));
    asking.recorded = plain.recorded;
    assert_eq!(asking.spec().container_mac(), Some(asked));
}

#[test]
fn a_bridge_that_has_gone_comes_back_with_the_mac_that_it_had() {
    let mac = Mac([2, 0, 0, 0, 0, 9]);
    let mut scene = scene(json!({}));
    scene.host.links.push((shared("cni0"), link_with(mac)));
    scene.recorded = scene.spec();
    scene.host.links.clear();
    let kind = scene.spec().link(&shared("cni0")).unwrap().kind.clone();
    assert_eq!(kind, Some(LinkKind::Bridge { mac, mtu: None }));
}
