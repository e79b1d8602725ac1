//! Containers that other programs attached, and lists that mix those programs with ours.

use holdfast_integration::*;

use crate::for_each_list;
use crate::lists::*;

for_each_list!(
    the_references_container_passes_check_and_stops_clean,
    the_references_container_can_be_added_again,
    the_references_container_is_repaired_once_a_check_has_adopted_it,
    a_chain_of_the_references_plugins_is_taken_over_by_check,
    a_chain_of_the_references_plugins_is_taken_over_by_the_command,
    a_chain_of_the_references_plugins_keeps_its_identity_over_a_reboot,
    the_reference_stops_our_container,
);

/// Older releases of the reference's vrf lose a link's routes.
fn for_the_reference(network: &Network) -> Network {
    if !network.has("vrf") {
        return network.clone();
    }
    let mut ipam = network.plugins()[1]["ipam"].clone();
    ipam["routes"] = serde_json::json!([]);
    network.clone().set("vlan", "ipam", ipam)
}

/// The reference's plugins alone attach it, and are then replaced.
fn theirs(host: &Host, network: &Network) -> Result<(Workload, Outfit), Missing> {
    let mut all = product::PLUGINS.to_vec();
    all.retain(|&name| name != "checkpoint");
    host.install_reference(&all)?;
    Ok(replaced(host, &for_the_reference(network)))
}

/// `checkpoint` runs the reference's plugins, which are then replaced.
fn wrapped(host: &Host, network: &Network) -> Result<(Workload, Outfit), Missing> {
    host.install_reference(&LESS_USUAL_PLUGINS)?;
    let network = &for_the_reference(network);
    Ok(match network.plugins() {
        [_] => replaced(host, network),
        _ => replaced(host, &network.clone().inside_checkpoint()),
    })
}

fn replaced(host: &Host, network: &Network) -> (Workload, Outfit) {
    let web = host.with_room_for(network, || {
        // A new lease would not be the old one by chance.
        let earlier = host.launch(Attachment::new(network, "earlier"));
        host.del(&earlier.attachment).unwrap();
        host.launch(web_on(network))
    });
    wait_until("addresses to be usable", || {
        host.sh("exec ip -6 address show tentative up").is_empty()
    });
    let outfit = host.outfit_of(&web.container);
    host.install_ours();
    (web, outfit)
}

#[track_caller]
fn assert_stops_clean(host: &Host, web: &Workload) {
    host.del(&web.attachment).unwrap();
    assert_gone(host, &web.container);
}

#[track_caller]
fn assert_is_rebuilt(host: &Host, web: &Workload, outfit: &Outfit) {
    host.flush_firewall();
    host.take_interface(&web.container);
    host.sh("exec holdfast repair");
    assert_has(host, web, outfit);
    assert_stops_clean(host, web);
}

fn the_references_container_passes_check_and_stops_clean(host: Host, network: Network) {
    let (web, outfit) = need!(theirs(&host, &network));
    assert_has(&host, &web, &outfit);
    assert_stops_clean(&host, &web);
}

fn the_references_container_can_be_added_again(host: Host, network: Network) {
    let (web, outfit) = need!(theirs(&host, &network));
    let index = index_of_eth0(&web);
    let again = host.attach(web.attachment.clone());
    assert_eq!(again.added().addresses(), web.result().addresses());
    assert_eq!(index_of_eth0(&web), index);
    assert_has(&host, &web, &outfit);
    assert_is_rebuilt(&host, &web, &outfit);
}

fn the_references_container_is_repaired_once_a_check_has_adopted_it(host: Host, network: Network) {
    let (web, outfit) = need!(theirs(&host, &network));
    host.check_and_repair(&web.attachment).unwrap();
    assert_has(&host, &web, &outfit);
    assert_is_rebuilt(&host, &web, &outfit);
}

fn a_chain_of_the_references_plugins_is_taken_over_by_check(host: Host, network: Network) {
    let (web, outfit) = need!(wrapped(&host, &network));
    assert_has(&host, &web, &outfit);
    host.take_interface(&web.container);
    host.check_and_repair(&web.attachment).unwrap();
    assert_has(&host, &web, &outfit);
    assert_is_rebuilt(&host, &web, &outfit);
}

fn a_chain_of_the_references_plugins_is_taken_over_by_the_command(host: Host, network: Network) {
    let (web, outfit) = need!(wrapped(&host, &network));
    let index = index_of_eth0(&web);
    host.flush_firewall();
    host.sh("exec holdfast repair");
    assert_has(&host, &web, &outfit);
    assert_eq!(index_of_eth0(&web), index);
    assert_is_rebuilt(&host, &web, &outfit);
}

fn a_chain_of_the_references_plugins_keeps_its_identity_over_a_reboot(
    mut host: Host,
    network: Network,
) {
    let (old, _) = need!(wrapped(&host, &network));
    let before = old.result().clone();
    host.reboot();
    host.equip(&network);
    let web = host.launch(old.attachment);
    assert_eq!(web.result().addresses(), before.addresses());
    assert_eq!(web.result().mac(), before.mac());
    assert_has_traffic(&host, &web);
    assert_stops_clean(&host, &web);
}

/// What it cannot remove, `holdfast gc` does.
fn the_reference_stops_our_container(host: Host, network: Network) {
    let web = host.launch(web_on(&network));
    need!(host.install_reference(&LESS_USUAL_PLUGINS));
    host.del(&web.attachment).unwrap();
    let container = web.container;
    assert_eq!(container.link("eth0"), None);
    container.destroy();
    host.sh("exec holdfast gc");
    host.assert_clean();
}

#[track_caller]
fn assert_is_adopted_and_handed_back(list: List) {
    let host = need!(Host::new());
    if !list.suits(&host) {
        return;
    }
    let network = for_the_reference(&list.network());
    need!(host.put_reference_back());
    let web = host.with_room_for(&network, || host.launch_cached(web_on(&network)));
    let outfit = host.outfit_of(&web.container);
    host.install_ours();

    assert!(
        host.sh("exec holdfast adopt")
            .contains("adopted 1 attachment")
    );
    host.take_interface(&web.container);
    host.sh("exec holdfast repair");
    assert_has(&host, &web, &outfit);

    need!(host.put_reference_back());
    assert!(
        host.sh("exec holdfast hand-back")
            .contains("handed back 1 attachment")
    );
    host.assert_holdfast_has_left();
    host.assert_outfit(&web.container, &outfit);
    assert_has_traffic(&host, &web);
    host.del(&web.attachment).unwrap();
    assert_gone(&host, &web.container);
}

#[test]
fn a_device_and_a_tap_are_adopted_and_handed_back() {
    assert_is_adopted_and_handed_back(List::HostDevice);
    assert_is_adopted_and_handed_back(List::Tap);
}

#[test]
fn a_dummy_and_a_vlan_in_a_vrf_are_adopted_and_handed_back() {
    assert_is_adopted_and_handed_back(List::Dummy);
    assert_is_adopted_and_handed_back(List::VlanInVrf);
}

/// With each choice of whose the interface's plugin is, and whose the others are.
fn mixed_lists() -> impl Iterator<Item = (Network, &'static [&'static str])> {
    let choices: [&[&str]; 2] = [
        &["bridge", "macvlan", "ptp"],
        &["bandwidth", "sbr", "tuning"],
    ];
    let lists = [
        List::AdjustedBridge,
        List::AdjustedPtp,
        List::AdjustedMacvlan,
    ];
    (lists.into_iter()).flat_map(move |list| choices.map(|foreign| (list.network(), foreign)))
}

#[test]
fn a_list_that_mixes_the_references_plugins_with_ours_gives_the_same() {
    for (network, foreign) in mixed_lists() {
        let network = network.set("tuning", "mac", TUNED_MAC);
        let (ours, mixed) = (need!(Host::new()), need!(Host::new()));
        need!(mixed.install_reference(foreign));
        let [expected, web] = [&ours, &mixed].map(|host| host.launch(web_on(&network)));
        mixed.assert_outfit(&web.container, &ours.outfit_of(&expected.container));
        assert_has_traffic(&mixed, &web);
        // The reference's own CHECK may fail over the routes that `sbr` has moved.
        let plugins = network
            .plugins()
            .iter()
            .filter_map(|one| one["type"].as_str());
        for plugin in plugins.filter(|plugin| !foreign.contains(plugin)) {
            mixed
                .run(&mixed.call(plugin, Verb::Check, &web.attachment))
                .unwrap();
        }
        assert_eq!(mixed.findings("error"), [""; 0]);
        assert_stops_clean(&mixed, &web);
    }
}

#[test]
fn an_interface_that_a_foreign_plugin_makes_again_is_adjusted_again() {
    let adjusted = |network: Network| network.tuned().shaped().routed_by_source();
    for network in [
        adjusted(ptp()).inside_checkpoint(),
        adjusted(ptp().inside_checkpoint()),
    ] {
        let host = need!(Host::new());
        need!(host.install_reference(&["ptp"]));
        let web = host.launch(web_on(&network));
        let outfit = host.outfit_of(&web.container);
        host.take_interface(&web.container);
        // The reference's CHECK fails over the routes that `sbr` has moved, and repair says so.
        host.try_sh("exec holdfast repair");
        host.assert_outfit(&web.container, &outfit);
        assert_has_traffic(&host, &web);
        assert_stops_clean(&host, &web);
    }
}
