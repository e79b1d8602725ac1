//! What the operator has shut in FORWARD and the admin chains stays shut.

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(
    an_add_after_a_reload_admits_no_other_network,
    nothing_is_added_to_an_admin_chain_that_only_looks_like_nomads,
    repair_puts_the_jump_first_in_forward,
    doctor_warns_of_a_drop_that_container_traffic_never_reaches,
);

fn an_add_after_a_reload_admits_no_other_network(host: Host) {
    let outside = host.outside_server(HOST_V4);
    let reload = || {
        host.sh("exec iptables-restore <<END
*filter
:FORWARD DROP
:LOCKED-ADMIN -
-A LOCKED-ADMIN -s 10.2.0.0/24 -j DROP
COMMIT
END")
    };
    reload();
    let network = Network::bridged("locked", &["10.2.0.0/24"]).at_version("1.0.0");
    let network = network.set("firewall", "iptablesAdminChainName", "LOCKED-ADMIN");
    let locked = host.launch(Attachment::new(&network, "locked"));
    locked.container.assert_unreachable(outside);

    reload();
    let open = host.launch(Attachment::new(&ipv4(), "open"));
    open.container.assert_reaches(outside, "outside");
    locked.container.assert_unreachable(outside);

    reload();
    host.check_and_repair(&open.attachment).unwrap();
    open.container.assert_reaches(outside, "outside");
    locked.container.assert_unreachable(outside);

    host.check_and_repair(&locked.attachment).unwrap();
    locked.container.assert_unreachable(outside);
}

fn nothing_is_added_to_an_admin_chain_that_only_looks_like_nomads(host: Host) {
    // Each has the values of Nomad's `-d 172.26.64.0/20 -o nomad`, and none lets anyone in.
    let lookalikes = [
        "-s 172.26.64.0/20 -i nomad",
        "-s 172.26.64.0/20 -o nomad",
        "-d 172.26.64.0/20 -i nomad",
        "! -d 172.26.64.0/20 -o nomad",
        "-d 172.26.64.0/20 ! -o nomad",
    ];
    host.drop_forwarding();
    host.sh("exec iptables -N NOMAD-ADMIN");
    for (number, matches) in lookalikes.into_iter().enumerate() {
        host.sh(&format!(
            "iptables -F NOMAD-ADMIN; iptables -A NOMAD-ADMIN {matches} -j ACCEPT"
        ));
        let before = host.sh("exec iptables -S NOMAD-ADMIN");

        let job = host.launch(Attachment::nomad(&format!("job-{number}")));
        host.check(&job.attachment).unwrap();

        assert_eq!(host.sh("exec iptables -S NOMAD-ADMIN"), before);
        host.outside()
            .assert_unreachable((job.result().ipv4(), SERVED_PORT));
        host.del(&job.attachment).unwrap();
    }
}

fn repair_puts_the_jump_first_in_forward(host: Host) {
    let web = host.launch(web_on(&ipv4()));
    let refuse_the_rest = "iptables -F FORWARD; iptables -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT; iptables -A FORWARD -j REJECT";
    assert_noticed_and_mended(&host, &web, refuse_the_rest, || {
        drop(host.sh(refuse_the_rest))
    });
    let first = host.sh("exec iptables -S FORWARD 1");
    assert!(first.ends_with("-j CNI-FORWARD\n"), "{first}");
}

fn doctor_warns_of_a_drop_that_container_traffic_never_reaches(host: Host) {
    let _web = host.launch(web_on(&dual_stack()));
    let warns_of = |program: &str, placement: &str, rule: &str| {
        host.sh(&format!("exec {program} {placement} FORWARD {rule}"));
        let warnings = host.findings("warning");
        host.sh(&format!("exec {program} -D FORWARD {rule}"));
        warnings
            .iter()
            .any(|warning| warning["kind"] == "drop-behind-jump")
    };
    assert!(warns_of(
        "iptables",
        "-A",
        "-s 10.1.0.0/24 -d 192.168.0.0/16 -j DROP"
    ));
    assert!(warns_of("iptables", "-A", "-i net -j REJECT"));
    assert!(warns_of("ip6tables", "-A", "-s fd00:1::/64 -j DROP"));

    assert!(!warns_of(
        "iptables",
        "-I",
        "-s 10.1.0.0/24 -d 192.168.0.0/16 -j DROP"
    ));
    assert!(!warns_of("iptables", "-A", "-s 10.9.0.0/24 -j DROP"));
    assert!(!warns_of("iptables", "-A", "-i elsewhere -j REJECT"));
}
