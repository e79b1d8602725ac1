//! One cause is one finding, and a cause that is not known is not stated.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

fn launch_three(host: &Host) -> [Workload; 3] {
    [("a", 8080), ("b", 8081), ("c", 8082)].map(|(name, port)| launch(host, name, port))
}

#[test]
fn what_breaks_every_container_is_one_error_with_its_own_cause() {
    for (damage, cause) in [
        ("echo 0 > /proc/sys/net/ipv4/ip_forward", "a sysctl"),
        ("ip link set net down", "the bridge"),
        ("ip link delete net", "the bridge"),
        ("ip address flush dev net", "the bridge"),
        ("nft flush ruleset", "the firewall"),
    ] {
        let host = need!(Host::new());
        let all = launch_three(&host);
        host.sh(damage);

        let diagnosis = Diagnosis::of(&host);

        let finding = diagnosis.only("error broken");
        assert_mentions(&finding["cause"].to_string(), &[cause]);
        assert_mentions(&finding["summary"].to_string(), &["3 attachments"]);
        diagnosis.follow(&host, "error broken");
        all.iter().for_each(|one| host.assert_works(one));
    }
}

#[test]
fn a_changed_or_shared_subnet_is_not_put_down_to_the_firewall() {
    let moved = Network::bridged("net", &["10.2.0.0/24"]).set("bridge", "forceAddress", true);
    let twin = Network::bridged("twin", &["10.1.0.0/24"]);
    for (network, cause) in [(moved, "another subnet"), (twin, "overlap")] {
        let host = need!(Host::new());
        let _old = launch(&host, "old", 8080);
        let _new = host.launch(Attachment::new(&network, "new").port(8081, SERVED_PORT));

        let errors = host.findings("error");

        assert!(!errors.is_empty());
        for error in &errors {
            assert_mentions(&error["cause"].to_string(), &[cause]);
        }
    }
}

#[test]
fn a_drop_behind_accepts_for_other_traffic_is_named() {
    for (rules, dropper) in [
        ("iptables -A FORWARD -p icmp -j ACCEPT", "the policy of chain FORWARD"),
        ("iptables -A FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT", "the policy of chain FORWARD"),
        (
            "iptables -P FORWARD ACCEPT
             nft 'table inet wall { chain f { type filter hook forward priority 0; tcp dport 80 drop; }; }'",
            "nftables table inet wall",
        ),
    ] {
        let host = need!(Host::new());
        host.drop_forwarding();
        host.sh(rules);
        let web = launch(&host, "web", 8080);
        let before = everything(&host);

        let diagnosis = Diagnosis::of(&host);

        assert_eq!(everything(&host), before);
        assert_mentions(&diagnosis.only("warning forward-drop").to_string(), &[dropper]);
        diagnosis.follow(&host, "warning forward-drop");
        let answer = host.outside().tcp((HOST_V4, 8080)).unwrap();
        assert_eq!(answer.server, web.container.name());
        assert_healthy(&host);
    }
}

#[test]
fn ports_that_the_list_lets_in_raise_nothing() {
    let host = need!(Host::new());
    host.drop_forwarding();
    let network = ipv4().set("firewall", "allowPublishedPorts", true);
    let _web = host.launch(Attachment::new(&network, "web").port(8080, SERVED_PORT));
    assert_healthy(&host);
}

#[test]
fn a_full_range_is_one_error_unless_it_is_meant_for_one_container() {
    for (last, expected) in [(10, &[][..]), (11, &["error range"])] {
        let host = need!(Host::new());
        let end = format!("10.1.0.{last}");
        let range =
            json!([[{"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.10", "rangeEnd": end}]]);
        let network = ipv4().set("bridge", "ipam.ranges", range);
        host.write(format!("{CONFIG_DIR}/net.conflist"), network.0.to_string());
        let launch = |number| host.launch(Attachment::new(&network, &format!("c{number}")));
        let _all = Vec::from_iter((10..=last).map(launch));
        assert_eq!(Diagnosis::of(&host).kinds(), expected);
    }
}

#[test]
fn a_pod_that_the_reference_has_deleted_is_dead_and_loses_its_port() {
    let routed = Network::routed("net", &[json!([{"subnet": "10.1.0.0/24"}])]);
    for (network, foreign) in [(ipv4().at_version("1.0.0"), &[][..]), (routed, &["ptp"])] {
        for is_watched in [false, true] {
            let host = need!(Host::on_nftables());
            need!(host.install_reference(foreign));
            let pod = host.launch(Attachment::new(&network, "pod").port(8080, SERVED_PORT));
            let address = format!("IgnoreUnknown=1;IP={}", pod.result().ipv4());
            need!(host.put_reference_back());
            // It may fail once, over a chain that it misses.
            host.del(&pod.attachment)
                .or_else(|_| host.del(&pod.attachment))
                .unwrap();
            pod.kill();
            let next = host.launch(Attachment::new(&network, "next").arg(&address));
            host.outside().assert_reaches((HOST_V4, 8080), "next");
            assert_eq!(listed(&host, "ls")[0]["state"], "dead");

            let _watch = is_watched.then(|| Background::watch(&host));
            if !is_watched {
                holdfast(&host, "gc");
            }

            wait_until("the port to close", || {
                host.outside()
                    .ask_briefly(Protocol::Tcp, (HOST_V4, 8080))
                    .is_err()
            });
            host.assert_works(&next);
            host.check(&next.attachment).unwrap();
        }
    }
}
