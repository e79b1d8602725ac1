//! When CHECK repairs, and what it leaves alone.

use holdfast_integration::*;
use serde_json::json;

use crate::{Identity, dual_stack, ipv4, one_address};

on_each_backend!(
    repair_after_a_flush_keeps_the_link_and_open_connections,
    repair_puts_back_nomads_own_admin_rule,
    each_container_finds_its_way_back_to_a_deleted_bridge,
    repair_rebuilds_the_attachment_in_an_empty_namespace_at_a_new_path,
    repair_redirects_udp_flows_that_began_while_the_rules_were_gone,
    repair_masquerades_udp_flows_that_began_while_the_rules_were_gone,
    repair_leaves_a_foreign_plugins_rules_alone,
);

fn repair_after_a_flush_keeps_the_link_and_open_connections(host: Host) {
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    let neighbour = host.launch(Attachment::nomad("neighbour").port(9090, 80));
    let inbound = host
        .outside()
        .connect(Protocol::Tcp, (HOST_V4, 8080))
        .unwrap();
    let outbound = web
        .container
        .connect(Protocol::Tcp, host.outside_server(HOST_V4))
        .unwrap();
    let assert_connected = || {
        assert_eq!(inbound.ask().unwrap().server, "web");
        assert_eq!(outbound.ask().unwrap().server, "outside");
    };
    assert_connected();
    let link = web.container.link("eth0");
    host.flush_firewall();
    host.outside().assert_unreachable((HOST_V4, 8080));

    host.check(&web.attachment).unwrap();
    host.check(&neighbour.attachment).unwrap();

    assert_connected();
    assert_eq!(web.container.link("eth0"), link);
    host.assert_works(&web);
    host.assert_works(&neighbour);
}

fn repair_puts_back_nomads_own_admin_rule(host: Host) {
    host.add_nomad_admin_rule();
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    host.flush_firewall();
    host.drop_forwarding();

    host.check(&web.attachment).unwrap();

    host.assert_works(&web);
    host.sh("iptables -C NOMAD-ADMIN -o nomad -d 172.26.64.0/20 -j ACCEPT");
}

fn each_container_finds_its_way_back_to_a_deleted_bridge(host: Host) {
    let workloads = [("a", 8081), ("b", 8082)]
        .map(|(id, port)| host.launch(Attachment::nomad_on(&dual_stack(), id).port(port, 80)));
    // They now remember the gateway's MAC.
    workloads
        .iter()
        .for_each(|workload| host.assert_works(workload));
    host.sh("ip link delete net");
    for workload in &workloads {
        host.check(&workload.attachment).unwrap();
    }
    workloads
        .iter()
        .for_each(|workload| host.assert_works(workload));
}

#[test]
fn repair_invents_no_admin_rule() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    host.flush_firewall();
    host.check(&web.attachment).unwrap();
    assert_eq!(host.sh("iptables -S NOMAD-ADMIN"), "-N NOMAD-ADMIN\n");
}

fn repair_rebuilds_the_attachment_in_an_empty_namespace_at_a_new_path(mut host: Host) {
    let mut attachment = host
        .launch(Attachment::nomad_on(&dual_stack().with_checkpoint(), "web").port(8080, 80))
        .kill();
    for path in ["after-dockerd-restart", "after-reboot"] {
        let container = host.container(path);
        container.serve(SERVED_PORT);
        let web = Workload {
            attachment: attachment.in_netns(&container.path()),
            container,
        };

        host.check(&web.attachment).unwrap();

        assert_eq!(
            Identity::actual(&host, &web),
            Identity::promised(&attachment)
        );
        host.assert_works(&web);
        host.check(&web.attachment).unwrap();
        attachment = web.attachment;
        host.reboot();
    }
    host.del(&attachment).unwrap();
    host.assert_clean();
}

fn repair_redirects_udp_flows_that_began_while_the_rules_were_gone(host: Host) {
    host.serve(8080);
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    host.flush_firewall();
    // The reloaded firewall is a stateful one.
    host.sh("iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT");
    let flow = host
        .outside()
        .connect(Protocol::Udp, (HOST_V4, 8080))
        .unwrap();
    assert_eq!(flow.ask().unwrap().server, "host");

    host.check(&web.attachment).unwrap();

    assert_eq!(flow.ask().unwrap().server, "web");
}

fn repair_masquerades_udp_flows_that_began_while_the_rules_were_gone(host: Host) {
    let web = host.launch(Attachment::nomad("web"));
    host.flush_firewall();
    host.sh("iptables -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT");
    let flow = web
        .container
        .connect(Protocol::Udp, host.outside_server(HOST_V4))
        .unwrap();
    assert_eq!(flow.ask().unwrap().peer, web.result().ipv4());

    host.check(&web.attachment).unwrap();

    assert_eq!(flow.ask().unwrap().peer, HOST_V4);
}

/// Stands in for Consul's plugin: it is last, takes JSON in `CNI_ARGS`, writes rules inside
/// the namespace, and passes the result on.
fn repair_leaves_a_foreign_plugins_rules_alone(host: Host) {
    host.install_script(
        "consul-cni",
        r#"input=$(cat)
           [ "$CNI_COMMAND" = ADD ] || exit 0
           port=$(echo "$CNI_ARGS" | sed 's/.*"ProxyInboundPort":\([0-9]*\).*/\1/')
           ip netns exec web iptables -t nat -A PREROUTING -p tcp --dport 81 -j REDIRECT --to-ports "$port"
           echo "$input" | sed 's/.*"prevResult"://; s/,"type":"consul-cni"//; s/}$//'"#,
    );
    let network = Network::nomad()
        .set("bridge", "hairpinMode", true)
        .then(json!({"type": "consul-cni"}));
    let proxy =
        json!({"ProxyUserID": "101", "ProxyInboundPort": 80, "ExcludeUIDs": null, "NetNS": "a=b"});
    let web = Attachment::nomad_on(&network, "web").arg(&format!("CONSUL_IPTABLES_CONFIG={proxy}"));
    let web = host.launch(web.port(8080, 81));
    let rules = web.container.sh("iptables -t nat -S");
    assert_eq!(host.outside().tcp((HOST_V4, 8080)).unwrap().server, "web");

    host.flush_firewall();
    web.container.sh("ip link delete eth0");
    host.check(&web.attachment).unwrap();

    assert_eq!(web.container.sh("iptables -t nat -S"), rules);
    assert_eq!(host.outside().tcp((HOST_V4, 8080)).unwrap().server, "web");
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn repair_is_on_for_nomad_or_by_checkpoint_unless_the_environment_decides() {
    let plain = Attachment::new(&ipv4().with_checkpoint(), "web");
    let asking = Attachment::new(
        &ipv4().then(json!({"type": "checkpoint", "repair": true})),
        "web",
    );
    let nomad = Attachment::nomad("web");
    let cases = [
        (&plain, "", false),
        (&asking, "", true),
        (&nomad, "", true),
        (&plain, "always", true),
        (&asking, "never", false),
        (&nomad, "never", false),
    ];
    for (attachment, setting, repairs) in cases {
        let host = need!(Host::options().env("HOLDFAST_REPAIR", setting).start());
        let web = host.launch(attachment.clone().port(8080, 80));
        host.flush_firewall();
        assert_eq!(
            host.check(&web.attachment).is_ok(),
            repairs,
            "{setting:?}, {attachment:?}"
        );
        if repairs {
            host.assert_works(&web);
        } else {
            host.outside().assert_unreachable((HOST_V4, 8080));
        }
    }
}

#[test]
fn repair_does_not_revive_what_del_has_begun_to_remove() {
    let host = need!(Host::new());
    let web = host.launch(Attachment::nomad("web").port(8080, 80));
    host.run(&host.call("portmap", Verb::Del, &web.attachment))
        .unwrap();
    host.check(&web.attachment).unwrap_err();
    host.outside().assert_unreachable((HOST_V4, 8080));

    host.del(&web.attachment).unwrap();
    host.check(&web.attachment).unwrap_err();
    host.assert_clean();

    // The next ADD makes it an ordinary attachment again.
    let web = Workload {
        attachment: host.attach(web.attachment),
        ..web
    };
    host.flush_firewall();
    host.check(&web.attachment).unwrap();
    host.assert_works(&web);
}

#[test]
fn repair_does_not_take_back_an_address_that_the_living_now_hold() {
    let host = need!(Host::new());
    let old = host.launch(Attachment::nomad_on(&one_address(), "old").port(8080, 80));
    let emptied = old.container.replace();
    let new = host.launch(Attachment::nomad_on(&one_address(), "new").port(8080, 80));

    host.check(&old.attachment).unwrap_err();

    assert_eq!(emptied.link("eth0"), None);
    host.assert_works(&new);
}

#[test]
fn repeats_and_repairs_do_not_grow_the_journal_without_bound() {
    let host = need!(Host::new());
    let mut web =
        host.launch(Attachment::nomad_on(&ipv4().with_checkpoint(), "web").port(8080, 80));
    let mut largest_in_fifty_rounds = || {
        let sizes = (0..50).map(|_| {
            web.container.sh("ip route delete default");
            host.check(&web.attachment).unwrap();
            host.add(&mut web.attachment).unwrap();
            host.read(&host.journals()[0]).len()
        });
        sizes.max().unwrap()
    };
    let (early, late) = (largest_in_fifty_rounds(), largest_in_fifty_rounds());
    assert!(late < early + early / 4, "from {early} to {late} bytes");
}
