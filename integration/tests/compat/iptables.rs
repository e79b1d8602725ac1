//! The iptables back end writes the reference's rules, which nerdctl and Nomad read.

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

/// A host's rules in order, without the additions that `docs/migration.md` lists.
fn rules(host: &Host) -> Vec<String> {
    let mut rules = host.iptables_rules();
    let additions = ["HOLDFAST-OWNERS", " raw ", "CNI-HOSTPORT-DNAT -d ::1/128"];
    rules.retain(|rule| !additions.iter().any(|addition| rule.contains(addition)));
    // Whether an empty built-in chain is listed depends on who has looked at its table.
    rules.retain(|rule| !(rule.contains(" :") && rule.ends_with(" ACCEPT")));
    // Releases before v1.7 knew one policy, and named it on the rules that all now share.
    let same_in_every_release = |rule: String| rule.replace("same-bridge|isolated", "same-bridge");
    rules.into_iter().map(same_in_every_release).collect()
}

#[track_caller]
fn assert_same_rules(attachment: Attachment) {
    for backend in [Backend::IptablesNft, Backend::IptablesLegacy] {
        let ours = need!(Host::options().backend(backend).start());
        let theirs = need!(reference::host(ours.flavour()));
        let [our_web, their_web] = [&ours, &theirs].map(|host| {
            host.sh("iptables -t nat -N KUBE-MARK-MASQ
                     iptables -t nat -A POSTROUTING -o elsewhere -j RETURN
                     iptables -t nat -A PREROUTING -i elsewhere -j RETURN
                     iptables -A FORWARD -i elsewhere -j RETURN");
            host.start(attachment.clone())
        });
        assert_eq!(
            rules(&ours).join("\n"),
            rules(&theirs).join("\n"),
            "after ADD"
        );
        assert_eq!(ours.leftovers().nftables, [""; 0]);
        ours.check(&our_web.attachment).unwrap();

        ours.del(&our_web.attachment).unwrap();
        theirs.del(&their_web.attachment).unwrap();
        assert_eq!(
            rules(&ours).join("\n"),
            rules(&theirs).join("\n"),
            "after DEL"
        );
    }
}

#[test]
fn for_nomads_own_list() {
    let allocation = Attachment::nomad("0b5c1e6e-3f0a-4c3b-9d53-6f1d2a7c8e90");
    assert_same_rules(allocation.port(8080, 80));
}

#[test]
fn for_dual_stack_with_host_ips_and_conditions() {
    let conditions = json!({"conditionsV6": ["!", "-s", "2001:db8::9"], "markMasqBit": 31});
    let web = Attachment::new(&dual_network().with("portmap", conditions), "web")
        .mapping("udp", "192.0.2.1", 53, 5353)
        .mapping("tcp", "2001:db8::1", 443, 8443)
        .mapping("tcp", "0.0.0.0", 80, 80)
        .mapping("sctp", "", 9, 9);
    assert_same_rules(web);
}

#[test]
fn for_more_ports_than_one_match_holds_and_a_long_id() {
    let network = ipv4_network().set("portmap", "snat", false);
    let web = Attachment::new(&network, &"c".repeat(230));
    assert_same_rules((8000..8017).fold(web, |web, port| web.mapping("tcp", "", port, 80)));
}

#[test]
fn for_masq_all_an_external_chain_and_an_ingress_policy() {
    let settings = json!({"masqAll": true, "externalSetMarkChain": "KUBE-MARK-MASQ"});
    let network = ipv4_network().with("portmap", settings);
    let network = network.set("firewall", "ingressPolicy", "same-bridge");
    assert_same_rules(Attachment::new(&network, "web").port(8080, 80));
}
