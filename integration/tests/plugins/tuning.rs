use holdfast_integration::*;
use serde_json::{Value, json};

use crate::lists::*;

fn with_everything(network: Network) -> Network {
    (network.tuned().set("tuning", "mac", TUNED_MAC)).set("tuning", "promisc", true)
}

fn with_sysctls(sysctls: Value) -> Network {
    bridge().tuned().set("tuning", "sysctl", sysctls)
}

/// Runs one verb of the `tuning` in `network`, on a container that is already attached.
fn tune(host: &Host, web: &Workload, network: Network, verb: Verb) -> Result<Value, CniError> {
    let mut attachment = web.attachment.clone();
    attachment.network = network;
    host.run(&host.call("tuning", verb, &attachment))
}

#[test]
fn each_change_is_named_and_mended() {
    let host = need!(Host::new());
    // The packaged reference, with which other tests compare, does not know this key.
    let web = host.launch(web_on(
        &with_everything(bridge()).set("tuning", "txQLen", 42),
    ));
    assert_eq!(web.result().mac(), TUNED_MAC);
    for (script, words) in [
        ("ip link set eth0 mtu 1300", "MTU 1300, not MTU 1400"),
        ("ip link set eth0 address 02:00:00:00:aa:02", TUNED_MAC),
        ("ip link set eth0 promisc off", "promisc"),
        ("ip link set eth0 allmulticast off", "allmulti"),
        ("ip link set eth0 txqueuelen 7", "queue length 42"),
        (
            "echo 5 > /proc/sys/net/core/somaxconn",
            "net.core.somaxconn is \"5\", not \"77\"",
        ),
    ] {
        assert_restores(&host, &web, &[words], || drop(web.container.sh(script)));
        assert_eq!(web.container.link("eth0").unwrap()["txqlen"], 42);
    }
}

#[test]
fn del_puts_back_what_the_first_add_replaced_whoever_made_the_interface() {
    for foreign in [&[][..], &["bridge", "host-local"]] {
        let host = need!(Host::new());
        need!(host.install_reference(foreign));
        let web = host.launch(web_on(&bridge()));
        let untuned = host.outfit_of(&web.container);
        for mtu in [1400, 1300] {
            let network = with_everything(bridge()).set("tuning", "mtu", mtu);
            tune(&host, &web, network, Verb::Add).unwrap();
        }
        assert_ne!(host.outfit_of(&web.container), untuned);
        let bare = Attachment::new(&bridge().then(json!({"type": "tuning"})), "web").bare();
        host.run(&host.call("tuning", Verb::Del, &bare)).unwrap();
        assert_has(&host, &web, &untuned);
    }
}

#[test]
fn its_del_and_the_references_each_put_back_what_the_other_replaced() {
    let (ours, theirs) = (product::directory(), &*need!(tools::reference_plugins()));
    for (first, second) in [(ours, theirs), (theirs, ours)] {
        let host = need!(Host::new());
        let web = host.launch(web_on(&bridge()));
        let untuned = host.outfit_of(&web.container);
        let network = with_everything(bridge()).set("tuning", "sysctl", json!({}));
        for (directory, verb) in [(first, Verb::Add), (second, Verb::Del)] {
            host.install_plugins(directory, &["tuning"]);
            tune(&host, &web, network.clone(), verb).unwrap();
        }
        host.assert_outfit(&web.container, &untuned);
        assert_eq!(
            host.leftovers().backups,
            [""; 0].map(std::path::PathBuf::from)
        );
    }
}

#[test]
fn a_value_that_the_kernel_refuses_leaves_everything_as_it_was() {
    let host = need!(Host::new());
    let web = host.launch(web_on(
        &bridge().then(json!({"type": "tuning", "mtu": 1450})),
    ));
    let before = host.outfit_of(&web.container);
    let sysctls = json!({"net.core.somaxconn": "77", "net.ipv4.tcp_syn_retries": "many"});
    let refusal = tune(&host, &web, with_sysctls(sysctls), Verb::Add).unwrap_err();
    refusal.assert_mentions(&["net.ipv4.tcp_syn_retries", "many"]);
    assert_has(&host, &web, &before);
}

#[test]
fn nothing_outside_the_containers_network_namespace_can_be_set() {
    let host = need!(Host::new());
    let before = host.sysctl("core/somaxconn");
    for key in [
        "kernel.hostname",
        "net/../kernel/hostname",
        "net.netfilter.nf_conntrack_max",
    ] {
        assert_refused(&host, &with_sysctls(json!({key: "holdfast test"})), &[key]);
    }
    let web = host.launch(web_on(&bridge().tuned()));
    assert_eq!(web.container.sysctl("core/somaxconn"), "77");
    assert_eq!(host.sysctl("core/somaxconn"), before);
}

#[test]
fn only_what_the_allow_list_matches_is_set() {
    let host = need!(Host::new());
    host.detach_etc();
    let list = "/etc/cni/tuning/allowlist.conf";
    host.write(list, "^net\\.ipv4\\.conf\\.IFNAME\\.[a-z_]*$\n");
    assert_refused(&host, &bridge().tuned(), &["net.core.somaxconn", list]);
    let network = with_sysctls(json!({"net.ipv4.conf.IFNAME.arp_ignore": "1"}));
    let web = host.launch(web_on(&network));
    assert_eq!(web.container.sysctl("ipv4/conf/eth0/arp_ignore"), "1");
}

#[test]
fn a_sysctl_that_the_kernel_spells_otherwise_or_never_shows_passes_check() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&with_sysctls(json!({
        "net.ipv4.ip_local_port_range": "2000 3000",
        "net.ipv4.ip_local_reserved_ports": "9,7,8",
        "net.ipv4.route.flush": "1",
    }))));
    assert_eq!(web.container.sysctl("ipv4/ip_local_reserved_ports"), "7-9");
    host.check_only(&web.attachment).unwrap();
}

#[test]
fn a_sysctl_stays_while_another_network_serves_the_container() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&bridge().tuned()));
    let other = Network::stacked("other", "macvlan", 1).set("macvlan", "ipam.routes", json!([]));
    let second = host.attach(Attachment::new(&other.tuned(), "web").ifname("eth1"));
    host.del(&web.attachment).unwrap();
    host.check_only(&second).unwrap();
}

#[test]
fn two_entries_in_one_list_both_hold() {
    let host = need!(Host::new());
    let web = host.launch(web_on(
        &bridge()
            .tuned()
            .then(json!({"type": "tuning", "promisc": true})),
    ));
    assert_mends(&host, &web, &["eth0"], || {
        drop(web.container.sh("exec ip link delete eth0"))
    });
    let link = web.container.link("eth0").unwrap();
    assert_eq!(
        (&link["mtu"], &link["promiscuity"]),
        (&json!(1400), &json!(1))
    );
}

#[test]
fn the_spoof_check_follows_the_new_mac() {
    let host = need!(Host::new());
    let network = with_everything(bridge().set("bridge", "macspoofchk", true));
    let web = host.launch(web_on(&network));
    host.assert_works(&web);
    host.check_only(&web.attachment).unwrap();
}

#[test]
fn it_leaves_alone_what_an_earlier_foreign_plugin_has_set() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&bridge().set("bridge", "mtu", 1450)));
    (web.container).sh(&format!(
        "exec ip link set eth0 mtu 1300 address {TUNED_MAC}"
    ));
    let network = bridge().then(json!({"type": "tuning", "promisc": true}));
    tune(&host, &web, network, Verb::Add).unwrap();
    let link = web.container.link("eth0").unwrap();
    assert_eq!(
        (&link["mtu"], &link["address"]),
        (&json!(1300), &json!(TUNED_MAC))
    );
}
