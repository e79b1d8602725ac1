//! The dead give up their addresses when they are needed. The living never do.

use holdfast_integration::*;
use serde_json::json;

use crate::{five_addresses, ipv4, one_address};

on_each_backend!(a_reclaimed_address_comes_without_its_old_rules);

fn fill(host: &Host, prefix: &str) -> Vec<Workload> {
    let launch = |n| host.launch(Attachment::new(&five_addresses(), &format!("{prefix}{n}")));
    (0..5).map(launch).collect()
}

#[track_caller]
fn assert_full(host: &Host, network: &Network) {
    let container = host.container("one-too-many");
    let error = host
        .add(&mut Attachment::new(network, container.name()))
        .unwrap_err();
    error.assert_mentions(&["10.1.0."]);
    assert_eq!(container.link("eth0"), None);
    container.destroy();
}

#[test]
fn reboots_strand_no_address() {
    let mut host = need!(Host::new());
    for boot in ["a", "b", "c"] {
        for workload in fill(&host, boot) {
            host.assert_works(&workload);
        }
        assert_eq!((host.leases().len(), host.journals().len()), (5, 5));
        host.reboot();
    }
}

#[test]
fn a_full_range_of_the_living_refuses_a_newcomer() {
    let host = need!(Host::new());
    let living = fill(&host, "c");
    let before = host.leftovers();
    assert_full(&host, &five_addresses());
    assert_eq!(host.leftovers(), before);
    living
        .iter()
        .for_each(|workload| host.assert_works(workload));
}

#[test]
fn a_live_container_is_known_by_its_link_whatever_happens_to_names_and_paths() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::new(&one_address(), "web"));
    let veth = web.result().host_veth();
    host.sh(&format!(
        "ip link set {veth} down; ip link set {veth} name renamed up; ip netns delete web"
    ));
    assert_full(&host, &one_address());
    host.assert_works(&web);

    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn the_dead_keep_their_addresses_while_others_are_free() {
    let host = need!(Host::new());
    let dead = host
        .launch(Attachment::new(&five_addresses(), "dead"))
        .kill();
    for _ in 0..10 {
        let passing = host.launch(Attachment::new(&five_addresses(), "passing"));
        assert_ne!(passing.result().ipv4(), dead.added().ipv4());
        host.del(&passing.kill()).unwrap();
    }
    assert_eq!(
        host.launch(dead.clone()).result().ipv4(),
        dead.added().ipv4()
    );
}

#[test]
fn the_oldest_of_the_dead_gives_way_first() {
    let mut host = need!(Host::new());
    let launch = |host: &Host, id: &str| host.launch(Attachment::new(&five_addresses(), id));
    let addresses = ["a", "b", "c", "d", "e"].map(|id| launch(&host, id).result().ipv4());
    host.reboot();
    for id in ["a", "b", "d", "e"] {
        launch(&host, id);
    }
    host.reboot();

    assert_eq!(launch(&host, "new").result().ipv4(), addresses[2]);
    assert_eq!(launch(&host, "a").result().ipv4(), addresses[0]);
    // The one that lost its address comes back to another.
    host.assert_works(&launch(&host, "c"));
}

/// Runs an ADD and its DEL in a time namespace, where the host has been up `days` longer.
fn visit_after(host: &Host, days: u64) {
    let later = |call: &Call| call.output_days_later(days);
    let container = host.container("visitor");
    let mut visitor = Attachment::new(&ipv4(), "visitor");
    host.add_with(&mut visitor, later).unwrap();
    host.del_with(&visitor, later).unwrap();
    container.destroy();
}

#[test]
fn the_dead_are_forgotten_seven_days_after_they_are_first_seen_dead() {
    need!(std::fs::metadata("/proc/self/ns/time").map_err(|e| Missing::new("time namespaces", e)));
    let host = need!(Host::new());
    let living = host.launch(Attachment::new(&ipv4(), "living").port(9090, 80));
    let kept = host.leftovers();
    host.launch(Attachment::new(&ipv4(), "dead").port(8080, 80))
        .kill();

    for days in [30, 36] {
        visit_after(&host, days);
        assert_eq!(host.leases().len(), 2, "after {days} days");
    }
    visit_after(&host, 38);

    assert_eq!(host.leftovers(), kept);
    host.assert_works(&living);
}

#[test]
fn an_address_that_is_asked_for_is_taken_from_the_dead_only() {
    let host = need!(Host::new());
    let holder = host.launch(Attachment::new(&ipv4(), "holder"));
    let address = holder.result().ipv4();
    let _container = host.container("asker");
    let mut asker = Attachment::new(&ipv4(), "asker").arg(&format!("IgnoreUnknown=1;IP={address}"));
    host.add(&mut asker)
        .unwrap_err()
        .assert_mentions(&[&address.to_string()]);

    holder.kill();
    assert_eq!(host.add(&mut asker).unwrap().ipv4(), address);
}

fn a_reclaimed_address_comes_without_its_old_rules(host: Host) {
    let old = host
        .launch(Attachment::new(&one_address(), "old").port(8080, 80))
        .kill();
    let new = host.launch(Attachment::new(&one_address(), "new").port(9090, 80));
    host.outside().assert_unreachable((HOST_V4, 8080));

    host.del(&old).unwrap();
    host.assert_works(&new);
    host.check(&new.attachment).unwrap();
    host.del(&new.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn a_plugin_that_fails_both_add_and_del_does_not_drain_the_range() {
    let host = need!(Host::new());
    host.install_script(
        "broken",
        r#"echo '{"code":999,"msg":"always fails"}'; exit 1"#,
    );
    let network = five_addresses().then(json!({"type": "broken"}));
    for attempt in 0..8 {
        let container = host.container(&format!("pod{attempt}"));
        let mut pod = Attachment::new(&network, container.name()).port(8080, 80);
        assert_eq!(host.add(&mut pod).unwrap_err().plugin, "broken");
        assert_eq!(host.del(&pod).unwrap_err().plugin, "broken");
        container.destroy();
    }
    host.assert_works(&host.launch(Attachment::new(&five_addresses(), "good").port(8080, 80)));
}

#[test]
fn a_del_that_stops_between_plugins_never_puts_an_address_on_two_links() {
    let network = one_address().with_checkpoint();
    for plugins_reached in 0..=network.plugins().len() {
        let host = need!(Host::new());
        let old = host.launch(Attachment::new(&network, "old").port(8080, 80));
        for plugin in network.plugins().iter().rev().take(plugins_reached) {
            let call = host.call(plugin["type"].as_str().unwrap(), Verb::Del, &old.attachment);
            host.run(&call).unwrap();
        }
        let _container = host.container("new");
        let granted = host.add(&mut Attachment::new(&network, "new")).is_ok();
        assert_eq!(
            granted,
            old.container.link("eth0").is_none(),
            "after {plugins_reached}"
        );
    }
}

#[test]
fn addresses_under_a_foreign_interface_plugin_are_reclaimed_through_checkpoint() {
    let host = need!(Host::new());
    need!(host.install_reference(&["ptp"]));
    let ipam = json!({"type": "host-local", "subnet": "10.1.0.0/30"});
    let ptp = json!({"type": "ptp", "ipam": ipam});
    let network = Network::new("net", "1.0.0", [ptp]).with_checkpoint();
    let old = host.launch(Attachment::new(&network, "old"));
    assert_full(&host, &network);

    old.kill();
    let new = host.launch(Attachment::new(&network, "new"));
    host.assert_reaches((new.result().ipv4(), 80), "new");
}

fn pod(network: &Network, id: &str, namespace: &str, name: &str) -> Attachment {
    let args = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}");
    Attachment::new(network, id).arg(&args)
}

fn sticky() -> Network {
    let keys = json!(["K8S_POD_NAMESPACE", "K8S_POD_NAME"]);
    crate::dual_stack().set("bridge", "ipam.stickyBy", keys)
}

#[test]
fn sticky_by_lets_a_new_id_inherit_from_the_same_dead_pod_only() {
    let mut host = need!(Host::new());
    let old = host.launch(pod(&sticky(), "old", "shop", "db")).attachment;
    let addresses = old.added().addresses();
    host.reboot();

    let strangers = [
        pod(&sticky(), "other-name", "shop", "web"),
        pod(&sticky(), "other-namespace", "blog", "db"),
        pod(&sticky(), "same-letters", "shopd", "b"),
        Attachment::new(&sticky(), "no-args"),
    ];
    for stranger in strangers {
        assert_ne!(host.launch(stranger).result().ipv4(), addresses[0]);
    }
    let heir = host.launch(pod(&sticky(), "heir", "shop", "db"));
    assert_eq!(heir.result().addresses(), addresses);

    host.del(&old).unwrap();
    host.assert_works(&heir);
    host.check(&heir.attachment).unwrap();
}

#[test]
fn sticky_by_takes_nothing_from_the_living() {
    let host = need!(Host::new());
    let old = host.launch(pod(&sticky(), "old", "shop", "db"));
    let new = host.launch(pod(&sticky(), "new", "shop", "db"));
    assert_ne!(new.result().ipv4(), old.result().ipv4());
    host.assert_works(&old);
}

#[test]
fn nothing_is_inherited_without_sticky_by_or_without_its_keys() {
    let host = need!(Host::new());
    let pairs = [
        ["a", "b"].map(|id| pod(&ipv4(), id, "shop", "db")),
        ["c", "d"].map(|id| Attachment::new(&sticky(), id)),
    ];
    for [old, new] in pairs {
        let old = host.launch(old).kill();
        assert_ne!(host.launch(new).result().ipv4(), old.added().ipv4());
    }
}

#[test]
fn a_reclaim_for_one_family_frees_the_other_too() {
    let host = need!(Host::new());
    let network = Network::bridged("net", &["fd00:1::/64", "10.1.0.0/30"]);
    host.launch(Attachment::new(&network, "old").port(8080, 80))
        .kill();
    let new = host.launch(Attachment::new(&network, "new"));
    host.assert_works(&new);
    host.del(&new.attachment).unwrap();
    host.assert_clean();
}
