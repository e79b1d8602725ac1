//! A rule is known by what it does, and not by its comment.

use holdfast_integration::*;

use crate::support::*;

const IPTABLES: [Backend; 2] = [Backend::IptablesNft, Backend::IptablesLegacy];

/// Puts each variant of each of our chains in its place, one at a time.
#[track_caller]
fn assert_each_is_noticed_and_mended(variants_of: impl Fn(&NftChain) -> Vec<NftChain>) {
    let host = need!(Host::on_nftables());
    let gated = Gated::launch(&host);
    let original = host.our_chains();
    let variants: Vec<_> = original.iter().flat_map(variants_of).collect();
    assert!(!variants.is_empty(), "nothing to change in {original:#?}");
    for variant in variants {
        let what = format!("{variant:#?}");
        assert_noticed_and_mended(&host, &gated.web, &what, || host.rewrite_chain(&variant));
        assert_eq!(host.our_chains(), original, "after the repair of {what}");
    }
    gated.assert_works(&host);
}

/// A copy of the chain for each rule that `edit` changes, with its comment kept.
fn editing_each_rule(chain: &NftChain, edit: impl Fn(&str) -> String) -> Vec<NftChain> {
    let variant = |index: usize| {
        let mut variant = chain.clone();
        variant.rules[index].statements = edit(&chain.rules[index].statements);
        variant
    };
    (0..chain.rules.len())
        .map(variant)
        .filter(|variant| variant != chain)
        .collect()
}

/// A copy of a base chain with its declaration edited, and none of any other chain.
fn editing_the_hook(chain: &NftChain, edit: impl Fn(&str) -> String) -> Vec<NftChain> {
    let variant = |hook: &String| NftChain {
        hook: Some(edit(hook)),
        ..chain.clone()
    };
    chain.hook.iter().map(variant).collect()
}

#[test]
fn a_rule_that_only_counts_is_noticed_and_mended() {
    assert_each_is_noticed_and_mended(|chain| editing_each_rule(chain, |_| "counter".to_owned()));
}

#[test]
fn a_rule_with_one_more_match_is_noticed_and_mended() {
    assert_each_is_noticed_and_mended(|chain| {
        editing_each_rule(chain, |rule| format!("meta length 1 {rule}"))
    });
}

#[test]
fn changed_conditions_in_nftables_are_noticed_and_mended() {
    for (from, to) in [
        ("198.18.1.2", "198.18.1.99"),
        ("!= 198.18.1.2", "198.18.1.2"),
    ] {
        assert_each_is_noticed_and_mended(|chain| {
            editing_each_rule(chain, |rule| rule.replace(from, to))
        });
    }
}

#[test]
fn a_policy_of_drop_is_noticed_and_mended() {
    assert_each_is_noticed_and_mended(|chain| {
        editing_the_hook(chain, |hook| hook.replace("policy accept", "policy drop"))
    });
}

#[test]
fn another_priority_is_noticed_and_mended() {
    assert_each_is_noticed_and_mended(|chain| {
        editing_the_hook(chain, |hook| {
            let (kind_and_hook, _) = hook.split_once(" priority ").unwrap();
            format!("{kind_and_hook} priority 77; policy accept;")
        })
    });
}

#[test]
fn counters_added_to_our_rules_pass_check() {
    let host = need!(Host::on_nftables());
    let gated = Gated::launch(&host);
    for mut chain in host.our_chains() {
        for rule in &mut chain.rules {
            rule.statements.insert_str(0, "counter ");
        }
        host.rewrite_chain(&chain);
    }

    gated.assert_works(&host);
    host.check_only(&gated.web.attachment).unwrap();
}

/// Runs the saved IPv4 rules through each `sed` script in turn, and loads them again.
#[track_caller]
fn assert_each_edit_is_noticed_and_mended(edits: &[&str]) {
    for backend in IPTABLES {
        let host = need!(Host::options().backend(backend).start());
        let gated = Gated::launch(&host);
        for edit in edits {
            assert_noticed_and_mended(&host, &gated.web, edit, || {
                let saved = host.sh("iptables-save | tee /run/saved");
                let edited = host.sh(&format!("sed -E '{edit}' /run/saved | tee /run/edited"));
                assert_ne!(edited, saved, "`{edit}` changes nothing");
                host.sh("exec iptables-restore /run/edited");
            });
            gated.assert_works(&host);
        }
    }
}

#[test]
fn changed_conditions_in_iptables_are_noticed_and_mended() {
    assert_each_edit_is_noticed_and_mended(&[
        "s/198.18.1.2/198.18.1.99/",
        "s/! -s 198.18.1.2/-s 198.18.1.2/",
        "s/! -s 198.18.1.2.32//",
    ]);
}

#[test]
fn a_negated_match_in_iptables_is_noticed_and_mended() {
    assert_each_edit_is_noticed_and_mended(&[
        "/-j DNAT/ s/--dport 8080/! &/",
        "/-j CNI-DN-/ s/--dports/! &/",
        "/-j MASQUERADE/ s/! -d 224/-d 224/",
        "/-j ACCEPT/ s/-d 10.1.0.0/! &/",
        "/^-A POSTROUTING/ s/-s 10.1.0.2/! &/",
        "/^-A CNI-FORWARD/ s/conntrack --ctstate/conntrack ! --ctstate/",
    ]);
}

#[test]
fn reordered_rules_in_iptables_are_noticed_and_mended() {
    // Inserting a rule where it was appended puts it at the head of its chain.
    assert_each_edit_is_noticed_and_mended(&[
        "/-j DNAT/ s/^-A/-I/",
        "/224.*-j MASQUERADE/ s/^-A/-I/",
    ]);
}

#[test]
fn a_map_of_another_type_is_noticed_and_mended() {
    let host = need!(Host::on_nftables());
    let web = host.launch(web_on(&ipv4()));
    assert_noticed_and_mended(&host, &web, "maps whose elements expire", || {
        let table = host.sh("exec nft list table ip holdfast");
        let expiring = table.replace(" : verdict\n", " : verdict; flags timeout\n");
        assert_ne!(expiring, table);
        host.load_nftables(&format!("delete table ip holdfast\n{expiring}"));
    });
}

#[test]
fn route_localnet_for_all_links_serves_as_well_as_the_bridges_own() {
    let host = need!(Host::new());
    let web = host.launch(web_on(&ipv4()));
    host.set_sysctl("ipv4/conf/all/route_localnet", "1");
    host.set_sysctl("ipv4/conf/net/route_localnet", "0");

    host.assert_works(&web);
    host.check_only(&web.attachment).unwrap();
}
