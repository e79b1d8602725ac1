//! Who holds a port, for any set of claims.

use std::collections::HashSet;

use cni::AttachmentId;
use holdfast_model::{Claim, ClaimTimes, Claims, Stamp, Standing};
use netfilter::{HostPort, Protocol};
use proptest::prelude::*;

const PORTS: [u16; 3] = [80, 81, 82];

fn port(number: u16) -> HostPort {
    HostPort {
        protocol: Protocol::Tcp,
        port: number,
        address: [0, 0, 0, 0].into(),
    }
}

fn at(uptime_ms: u64) -> Stamp {
    Stamp {
        uptime_ms,
        ..Stamp::default()
    }
}

fn some_ports() -> impl Strategy<Value = HashSet<HostPort>> {
    prop::collection::hash_set(prop::sample::select(&PORTS[..]).prop_map(port), 0..=3)
}

/// Each is on a network of its own, and few containers share them. Times may be equal.
fn claims() -> impl Strategy<Value = Vec<Claim>> {
    let forgone = prop_oneof![3 => Just(HashSet::new()), 1 => some_ports()];
    let one = (0..3_u64, 0..6_u64, 0..6_u64, some_ports(), forgone);
    prop::collection::vec(one, 1..6).prop_map(|all| {
        let claim = |(place, (container, first, later, ports, forgone))| Claim {
            id: AttachmentId {
                network: format!("net{place}"),
                container: format!("c{container}"),
                ifname: "eth0".into(),
            },
            namespace: Some(container),
            times: ClaimTimes {
                first: at(first),
                latest: at(first + later),
            },
            ports,
            forgone,
            behind: Default::default(),
        };
        all.into_iter().enumerate().map(claim).collect()
    })
}

fn collect<'a>(all: impl IntoIterator<Item = &'a Claim>) -> Claims {
    let mut claims = Claims::default();
    all.into_iter()
        .for_each(|claim| claims.insert(claim.clone()));
    claims
}

fn holder(claims: &Claims, port: HostPort) -> Option<AttachmentId> {
    claims.holder(port).map(|claim| claim.id.clone())
}

fn can_have(claim: &Claim, port: HostPort) -> bool {
    claim.ports.contains(&port) && !claim.forgone.contains(&port)
}

proptest! {
    #[test]
    fn a_port_that_anyone_can_have_has_one_holder_in_the_container_that_asked_last(all in claims()) {
        let claims = collect(&all);
        for port in PORTS.map(port) {
            let able = || all.iter().filter(|claim| can_have(claim, port));
            let holders = Vec::from_iter(all.iter().filter(|claim| claims.standing(claim, port) == Standing::Holds));
            prop_assert_eq!(holders.len(), able().count().min(1));
            for holder in holders {
                prop_assert!(can_have(holder, port));
                let siblings = || able().filter(|claim| claim.id.container == holder.id.container);
                let latest = |claim: &Claim| claim.times.latest;
                prop_assert_eq!(siblings().map(latest).max(), able().map(latest).max());
                prop_assert!(siblings().all(|sibling| sibling.times.first >= holder.times.first));
            }
        }
    }

    #[test]
    fn the_order_in_which_journals_are_read_decides_nothing(all in claims()) {
        for port in PORTS.map(port) {
            prop_assert_eq!(holder(&collect(&all), port), holder(&collect(all.iter().rev()), port));
        }
    }

    #[test]
    fn only_another_container_makes_a_claim_wait(all in claims()) {
        let claims = collect(&all);
        for claim in &all {
            let waits = claims.waits_of(claim);
            for &port in &claim.ports {
                let holder = claims.holder(port);
                let is_served = holder.is_some_and(|holder| holder.id.container == claim.id.container);
                let named = waits.get(&holder.map(|holder| holder.id.to_string()));
                prop_assert_eq!(named.is_some_and(|ports| ports.contains(&port)), !is_served);
            }
        }
    }

    #[test]
    fn a_new_container_takes_just_the_ports_that_it_asks_for(all in claims(), ports in some_ports()) {
        let newcomer = Claim {
            id: AttachmentId { container: "new".into(), ..all[0].id.clone() },
            namespace: None,
            times: ClaimTimes { first: at(99), latest: at(99) },
            ports: ports.clone(),
            forgone: HashSet::new(),
            behind: Default::default(),
        };
        let (before, after) = (collect(&all), collect(all.iter().chain([&newcomer])));
        for port in PORTS.map(port) {
            let expected = if ports.contains(&port) { Some(newcomer.id.clone()) } else { holder(&before, port) };
            prop_assert_eq!(holder(&after, port), expected);
        }
    }
}

#[test]
fn a_claim_that_has_deferred_waits_for_that_holder_and_no_other() {
    let claim = |name: &str, time, behind: Option<&Claim>| Claim {
        id: AttachmentId::new("net", name, "eth0").unwrap(),
        namespace: Some(time),
        times: ClaimTimes {
            first: at(time),
            latest: at(time),
        },
        ports: [port(80)].into(),
        forgone: [].into(),
        behind: FromIterator::from_iter(behind.map(|one| (port(80), one.id.to_string()))),
    };
    let (oldest, serving) = (claim("oldest", 1, None), claim("serving", 2, None));
    let newest = claim("newest", 3, Some(&serving));
    let among = |all: &[&Claim]| holder(&collect(all.iter().copied()), port(80)).unwrap();

    assert_eq!(among(&[&oldest, &serving, &newest]), serving.id);
    assert_eq!(among(&[&oldest, &newest]), newest.id);
}
