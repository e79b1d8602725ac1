//! The host has the forwarding rules and the marker of an address's former holder, as after an old
//! saved ruleset has been loaded.

use holdfast_netfilter::*;

use crate::support::*;

fn forwarding(owner: &Owner, flavour: Flavour) -> Ruleset {
    Ruleset::forward(
        &Forwarding {
            addresses: owner.addresses.clone(),
            zone: None,
            admin_chain: ChainName::try_from("CNI-ADMIN".to_owned()).unwrap(),
            passages: vec![Passage {
                flavour,
                admin_accepts: Vec::new(),
            }],
            bridge: None,
            policy: IngressPolicy::Open,
            admits_published: false,
        },
        &[],
    )
}

fn release(plan: &mut Plan, owner: &Owner) {
    plan.release(owner, Purpose::Forward, None, None).unwrap();
}

fn release_markers(plan: &mut Plan, owner: &Owner) {
    let mut markers = plan.owner_markers().unwrap();
    markers.retain(|marker| marker.key == owner.key);
    plan.release_markers(&markers).unwrap();
}

/// Calls `test` with the former holder, the present one and its rules, and a way to remove the former.
fn in_each_case(test: impl Fn(&Netfilter, &Owner, &Owner, &Ruleset, fn(&mut Plan, &Owner))) {
    isolated(|netfilter| {
        for backend in backends() {
            let Backend::Iptables(flavour) = backend else {
                continue;
            };
            let [gone, heir] = ["net/gone/eth0", "net/heir/eth0"]
                .map(|name| Attachment::new(name, 2, backend, &[]).owner);
            let rules = forwarding(&heir, flavour);
            let faults = || {
                let mut plan = netfilter.plan();
                plan.want(&heir, &rules, false).unwrap();
                plan.faults
            };
            for remove in [release, release_markers] {
                change(netfilter, |plan| plan.want(&gone, &rules, false).unwrap());
                assert_eq!(faults().len(), 1, "only the heir's marker is missing");
                test(netfilter, &gone, &heir, &rules, remove);
                assert_eq!(faults(), []);
                change(netfilter, |plan| release(plan, &heir));
                assert_eq!(faults().len(), 2, "the rules go with the heir");
                assert!(netfilter.plan().owner_markers().unwrap().is_empty());
            }
        }
    });
}

#[test]
fn a_repaired_heir_keeps_its_forwarding_rules() {
    in_each_case(|netfilter, gone, heir, rules, remove| {
        change(netfilter, |plan| plan.want(heir, rules, false).unwrap());
        let mut again = netfilter.plan();
        again.want(heir, rules, false).unwrap();
        assert!(again.is_empty() && again.faults.is_empty());
        change(netfilter, |plan| remove(plan, gone));
    });
}

#[test]
fn a_spared_heir_keeps_its_forwarding_rules_before_any_repair() {
    in_each_case(|netfilter, gone, heir, _, remove| {
        change(netfilter, |plan| {
            let addresses = plan.forwarded_addresses(&gone.key).unwrap();
            assert_eq!(Vec::from_iter(addresses.clone()), heir.addresses);
            plan.spare_forwarding(addresses);
            remove(plan, gone);
        });
    });
}
