//! One plan takes a port from one attachment and gives it to another.

use holdfast_netfilter::*;

use crate::support::*;

/// Another container, the same on another network, and the same on the same network.
const SUCCESSORS: [&str; 3] = ["net/b/eth0", "other/a/eth1", "net/a/eth1"];

/// Calls `test` with each kind of pair that asks for these ports, once the first holds its own.
fn for_each_pair(
    ports: [&[HostPort]; 2],
    test: impl Fn(&Netfilter, &Attachment, &Attachment, &str),
) {
    isolated(|netfilter| {
        for from in backends() {
            for to in backends() {
                for name in SUCCESSORS {
                    let holder = Attachment::new("net/a/eth0", 2, from, ports[0]);
                    let next = Attachment::new(name, 3, to, ports[1]);
                    change(netfilter, |plan| holder.want(plan, &[]));
                    test(
                        netfilter,
                        &holder,
                        &next,
                        &format!("from {from:?} to {name} on {to:?}"),
                    );
                    clear(netfilter);
                }
            }
        }
    });
}

#[test]
fn a_released_port_goes_to_the_next() {
    let ports = [8080, 8081].map(wildcard);
    for_each_pair([&ports, &ports], |netfilter, holder, next, case| {
        change(netfilter, |plan| {
            holder.release(plan);
            assert!(next.conflicts(plan).is_empty(), "{case}");
            next.want(plan, &[]);
        });
        next.assert_holds(netfilter, &[], case);
    });
}

#[test]
fn the_holder_may_be_released_last() {
    let ports = [wildcard(8080)];
    for_each_pair([&ports, &ports], |netfilter, holder, next, case| {
        change(netfilter, |plan| {
            next.want(plan, &[]);
            holder.release(plan);
        });
        next.assert_holds(netfilter, &[], case);
    });
}

#[test]
fn an_evicted_holder_keeps_its_other_ports_and_gets_the_port_back() {
    let (kept, contested) = (wildcard(8080), wildcard(8081));
    for_each_pair(
        [&[kept, contested], &[contested, kept]],
        |netfilter, holder, next, case| {
            change(netfilter, |plan| {
                let mut conflicts = next.conflicts(plan);
                conflicts.retain(|conflict| conflict.port == contested);
                plan.evict(&conflicts).unwrap();
                next.want(plan, &[kept]);
            });
            holder.assert_holds(netfilter, &[contested], case);
            next.assert_holds(netfilter, &[kept], case);

            change(netfilter, |plan| {
                next.release(plan);
                holder.want(plan, &[]);
            });
            holder.assert_holds(netfilter, &[], case);
        },
    );
}

#[test]
fn interfaces_with_the_same_mappings_can_each_hold_some() {
    let ports = [8080, 8081].map(wildcard);
    for_each_pair([&ports, &ports], |netfilter, holder, next, case| {
        change(netfilter, |plan| {
            holder.want(plan, &ports[1..]);
            next.want(plan, &ports[..1]);
        });
        holder.assert_holds(netfilter, &ports[1..], case);
        next.assert_holds(netfilter, &ports[..1], case);
    });
}

#[test]
fn evicting_again_takes_nothing_from_the_next() {
    let ports = [wildcard(8080)];
    for_each_pair([&ports, &ports], |netfilter, holder, next, case| {
        change(netfilter, |plan| {
            let conflicts = next.conflicts(plan);
            assert_eq!(conflicts.len(), 1, "{case}");
            plan.evict(&conflicts).unwrap();
            next.want(plan, &[]);
            plan.evict(&conflicts).unwrap();
            holder.release(plan);
            plan.evict(&conflicts).unwrap();
        });
        next.assert_holds(netfilter, &[], case);
    });
}

#[test]
fn an_owner_that_has_come_back_keeps_its_rules() {
    let ports = [wildcard(8080)];
    isolated(|netfilter| {
        for backend in backends() {
            let mut web = Attachment::new("net/web/eth0", 2, backend, &ports);
            let guard = Guard {
                backend,
                link: "veth0".into(),
                owner: Some(web.owner.key.clone()),
            };
            change(netfilter, |plan| {
                web.want(plan, &[]);
                plan.want_guard(&guard, false).unwrap();
            });
            let old = netfilter.plan().owner_markers().unwrap();
            web.owner.origin = "second".into();
            change(netfilter, |plan| web.want(plan, &[]));

            let mut plan = netfilter.plan();
            plan.release_markers(&old).unwrap();
            assert!(plan.is_empty(), "{backend:?}");
            let current = plan.owner_markers().unwrap();
            plan.release_markers(&current).unwrap();
            assert_eq!(plan.unguarded, ["veth0"]);
            plan.apply().unwrap();
        }
    });
}
