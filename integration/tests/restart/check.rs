//! CHECK notices all that the traffic has lost, and nothing else.

use holdfast_integration::*;

use crate::{Identity, dual_stack, ipv4};

on_each_backend!(
    check_notices_each_broken_link_and_repair_mends_it,
    check_notices_each_lost_rule_and_repair_mends_it,
    harmless_changes_by_others_pass,
    check_without_repair_changes_nothing,
);

fn assert_noticed_and_mended(host: &Host, web: &Workload, breakages: Vec<Breakage>) {
    assert!(!breakages.is_empty());
    let identity = Identity::promised(&web.attachment);
    let held = host.leftovers();
    let mut unnoticed = Vec::new();
    for breakage in breakages {
        println!("{}", breakage.script);
        breakage.apply(host, web);
        match host.check(&web.attachment) {
            Err(error) if error.mentions(&breakage.mention) => {}
            outcome => unnoticed.push((breakage.clone(), outcome)),
        }

        host.set_env("HOLDFAST_REPAIR", "always");
        let outcome = host.check(&web.attachment);
        host.unset_env("HOLDFAST_REPAIR");
        assert_eq!(
            outcome.is_err(),
            breakage.is_the_containers(),
            "{outcome:?}"
        );
        if breakage.is_the_containers() {
            host.sh(&format!("exec holdfast repair {}", web.attachment.id));
        }

        host.check(&web.attachment).expect(&breakage.script);
        host.assert_works(web);
        assert_eq!(Identity::actual(host, web), identity);
        assert_eq!(host.leftovers(), held);
    }
    assert!(unnoticed.is_empty(), "{unnoticed:#?}");
}

fn check_notices_each_broken_link_and_repair_mends_it(host: Host) {
    let web = host.launch(Breakage::subject());
    assert_noticed_and_mended(&host, &web, Breakage::of_links(&web));
}

fn check_notices_each_lost_rule_and_repair_mends_it(host: Host) {
    let web = host.launch(Breakage::subject());
    assert_noticed_and_mended(&host, &web, Breakage::of_rules(&host));
}

#[test]
fn nftables_beside_iptables_legacy_is_checked_and_mended_too() {
    let host = need!(Host::options().flavour(Flavour::Legacy).start());
    check_notices_each_lost_rule_and_repair_mends_it(host);
}

fn harmless_changes_by_others_pass(host: Host) {
    let web = Attachment::new(&dual_stack().with_checkpoint(), "web");
    let web = host.launch(web.port(8080, 80).port_on(HOST_V4, 8081, 80));
    let veth = web.result().host_veth();
    let neighbour = host.launch(Attachment::new(&dual_stack(), "neighbour").port(9000, 80));
    host.del(&neighbour.attachment).unwrap();
    web.container.sh("ip address add 10.7.0.1/24 dev eth0
         ip route add 10.8.0.0/16 via 10.1.0.1
         ip link add extra type bridge
         ip link set eth0 txqueuelen 50 promisc on
         iptables -t nat -A OUTPUT -p tcp --dport 1 -j REDIRECT --to-ports 2");
    host.sh(&format!(
        "ip link set {veth} alias noted
         ip link property add dev {veth} altname nickname
         ip address add fd00:7::1/64 dev net nodad
         ip link add guest master net type veth peer name guest-peer
         iptables -I FORWARD -s 10.9.0.0/16 -j ACCEPT
         iptables -A CNI-ADMIN -s 10.9.0.0/16 -j DROP
         iptables -t nat -I POSTROUTING -s 10.9.0.0/16 -j MASQUERADE
         iptables-save > /run/saved; iptables-restore < /run/saved
         nft add table ip other"
    ));
    host.check(&web.attachment).unwrap();
    host.assert_works(&web);
}

fn check_without_repair_changes_nothing(host: Host) {
    let web = host.launch(Attachment::new(&dual_stack().with_checkpoint(), "web").port(8080, 80));
    let files = || host.sh("find /var/lib -printf '%p %s %T@\n' | sort");
    let before = files();
    host.check(&web.attachment).unwrap();

    host.flush_firewall();
    let rules = (host.sh("nft list ruleset"), host.iptables_rules());
    for plugin in ["bridge", "firewall", "portmap"] {
        host.run(&host.call(plugin, Verb::Check, &web.attachment))
            .unwrap_err();
    }
    assert_eq!((host.sh("nft list ruleset"), host.iptables_rules()), rules);
    assert_eq!(files(), before);
}

#[test]
fn check_names_every_difference_and_not_just_the_first() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::new(&dual_stack(), "web"));
    web.container.sh("ip address delete fd00:1::2/64 dev eth0");
    host.sh("ip address delete 10.1.0.1/24 dev net; echo 0 > /proc/sys/net/ipv4/ip_forward");
    let error = host.check(&web.attachment).unwrap_err();
    error.assert_mentions(&["fd00:1::2", "10.1.0.1", "forward"]);
}

#[test]
fn check_is_not_fooled_by_a_lookalike_interface() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::new(&ipv4(), "web"));
    let other = host.container("other");
    other.sh(&format!(
        "ip link set lo up
         ip link add eth0 address {} type veth peer name peer
         ip link set eth0 up; ip link set peer up
         ip address add 10.1.0.2/24 dev eth0
         ip route add default via 10.1.0.1",
        web.result().mac()
    ));
    for repair in ["never", "always"] {
        host.set_env("HOLDFAST_REPAIR", repair);
        host.check(&web.attachment.in_netns(&other.path()))
            .unwrap_err();
        host.assert_works(&web);
    }
}
