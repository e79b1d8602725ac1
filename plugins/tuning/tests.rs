use kernel::Mac;
use serde_json::{Value, json};

use super::*;
use crate::testing::{Scene, dual_stack, link, refusal};

fn scene(keys: Value) -> Scene {
    let mut scene = Scene::new(&DEFINITION, keys);
    scene.previous = Some(dual_stack());
    scene.host.links.push((LinkId::Container, link("eth0")));
    scene
}

fn overrides(scene: &Scene) -> Overrides {
    scene.spec().overrides.unwrap()
}

#[test]
fn args_win_over_keys_and_the_result_has_the_new_mac() {
    let args = json!({"cni": {"mtu": 1300, "promisc": false, "mac": "02:00:00:00:00:0a"}});
    let scene = scene(json!({"mtu": 1400, "promisc": true, "txQLen": 0, "args": args}));
    let mac = Mac([2, 0, 0, 0, 0, 0xa]);
    assert_eq!(
        overrides(&scene).settings,
        [
            LinkSetting::Mac(mac),
            LinkSetting::Mtu(1300),
            LinkSetting::QueueLength(0)
        ]
    );
    assert_eq!(scene.result().inside("eth0").unwrap().ethernet(), Some(mac));
}

#[test]
fn what_was_replaced_first_is_remembered_through_later_calls() {
    let mut second = scene(json!({"mtu": 1300}));
    let first = scene(json!({"mtu": 1400, "allmulti": true}));
    second.recorded = first.spec();
    second.host.links[0].1.mtu = 1400;
    assert_eq!(overrides(&second).replaced, [LinkSetting::Mtu(1500)]);

    let edits = [first, second].map(|entry| entry.plan().unwrap()).concat();
    let Overrides {
        settings, replaced, ..
    } = model::Spec::of(&edits).overrides.unwrap();
    assert_eq!(
        settings,
        [LinkSetting::AllMulticast(true), LinkSetting::Mtu(1300)]
    );
    assert_eq!(
        replaced,
        [LinkSetting::Mtu(1500), LinkSetting::AllMulticast(false)]
    );
}

#[test]
fn a_backup_counts_only_for_a_setting_that_is_already_made() {
    let replaced = |mtu: u32| {
        let mut scene = scene(json!({"mtu": mtu}));
        scene.host.backup = vec![LinkSetting::Mtu(9000)];
        overrides(&scene).replaced
    };
    assert_eq!(replaced(1500), [LinkSetting::Mtu(9000)]);
    assert_eq!(replaced(1400), [LinkSetting::Mtu(1500)]);
}

#[test]
fn sysctls_for_every_link_go_before_those_for_one() {
    let sysctls =
        json!({"net.ipv4.conf.IFNAME.forwarding": "0", "net/ipv4/conf/all/forwarding": "1"});
    let paths = overrides(&scene(json!({"sysctl": sysctls}))).sysctls;
    let paths = paths.iter().map(|one| &one.path);
    assert!(paths.eq(["ipv4/conf/all/forwarding", "ipv4/conf/eth0/forwarding"]));
}

#[test]
fn no_key_leads_out_of_the_containers_network_sysctls() {
    for key in ["kernel.hostname", "net", "../../etc/passwd", "network.x"] {
        let refusal = refusal(&DEFINITION, json!({"sysctl": {key: "1"}}));
        assert!(refusal.contains(key), "{refusal}");
    }
    let climbing = scene(json!({"sysctl": {"net/../kernel/hostname": "x"}}));
    assert_eq!(overrides(&climbing).sysctls[0].path, "kernel/hostname");
    for key in ["net.netfilter.nf_conntrack_IFNAME", "net.core.unknown"] {
        let mut scene = scene(json!({"sysctl": {key: "7"}}));
        scene.target.id.ifname = "max".into();
        let refusal = scene.plan().unwrap_err().message;
        assert!(refusal.contains(&format!("{key:?} to \"7\"")), "{refusal}");
    }
}

#[test]
fn with_an_allow_list_each_key_must_match_a_line() {
    let mut scene = scene(json!({"sysctl": {"net.ipv4.conf.IFNAME.arp_filter": "1"}}));
    for (list, is_allowed) in [
        (
            "\r\n^net\\.core\n  ^net\\.ipv4\\.conf\\.IFNAME\\.[a-z_]*$\r\n",
            true,
        ),
        ("^net\\.core", false),
        ("", false),
        ("(", false),
    ] {
        scene.host.file = Some(list.into());
        match scene.plan() {
            Ok(_) => assert!(is_allowed, "{list}"),
            Err(error) => assert!(!is_allowed && error.message.contains(sysctls::ALLOW_LIST)),
        }
    }
}
