//! Random transitions on a fake kernel, with a failure at each change in turn.

mod fake;
mod list;
mod object;

use fastrand::Rng;
use kernel::{Route, RoutingRule};
use model::{LinkId, Mandate, Mode, Part, Scope};

use self::fake::{Failure, Fake};
use self::list::{FIRST_STEP, List, empty_record, network};
use self::object::Object;
use super::attempt::{Attempt, Presence};
use super::{Kernel, Policy, Report, Write, transition};
use crate::Result;

const SEEDS: u64 = 100;
const LISTS_IN_A_LIFE: usize = 4;

/// Calls `test` with each host in the lives of many containers, the list that it has, and the next one.
fn for_each_step(mut test: impl FnMut(&Fake, Option<&List>, &List, &mut Rng)) {
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let (mut host, mut former) = (Fake::new(empty_record()), None);
        for _ in 0..LISTS_IN_A_LIFE {
            let list = List::random(&mut rng, former.as_ref());
            test(&host, former.as_ref(), &list, &mut rng);
            host = host.next_call(Failure::Never);
            add(&mut host, &list).unwrap();
            former = Some(list);
        }
    }
}

/// The hosts that `call` leaves, for each of its changes at which it may fail.
fn after_each_failure<T>(
    host: &Fake,
    failure: fn(usize) -> Failure,
    call: impl Fn(&mut Fake) -> Result<T>,
) -> Vec<Fake> {
    let mut whole = host.next_call(Failure::Never);
    assert!(call(&mut whole).is_ok());
    let fail_at = |change| {
        let mut host = host.next_call(failure(change));
        assert!(
            call(&mut host).is_err(),
            "the failure of change {change} was swallowed"
        );
        host.next_call(Failure::Never)
    };
    (1..=whole.changes).map(fail_at).collect()
}

fn add(host: &mut Fake, list: &List) -> Result<()> {
    let presence = if host.record.is_empty() {
        Presence::Dead
    } else {
        Presence::Live
    };
    let mut attempt = Attempt::on(host.record.clone());
    let outcome = try_add(host, list, &mut attempt);
    outcome.map_err(|error| error.after_undoing(attempt.undo(host, presence)))
}

fn try_add(host: &mut Fake, list: &List, attempt: &mut Attempt) -> Result<()> {
    attempt.touch(Part::Interface);
    if let Some(ipam) = list.external_ipam() {
        if host.record.is_empty() {
            host.record.set_edits(FIRST_STEP, vec![ipam]);
            host.write(Write::Save)?;
        }
        host.put(Object::Grant);
    }
    let next = list.record();
    let scope = Scope::of(host.record.edits().chain(next.edits()));
    let lease_directories = &attempt.lease_directories(&next);
    let policy = Policy {
        lease_directories,
        ..Policy::new(Mode::Add, &scope, Write::Commit)
    };
    attempt.advance(host, next, policy)
}

/// By the record alone, with nothing cleared by name.
fn delete(host: &mut Fake) -> Result<Report> {
    transition(
        host,
        empty_record(),
        Policy::removal(Mode::Delete, Write::Save),
    )
}

fn converge(host: &mut Fake, mode: Mode, mandate: Mandate) -> Report {
    host.mandate = mandate;
    let record = host.record.clone();
    let scope = Scope::of(record.edits());
    transition(host, record, Policy::new(mode, &scope, Write::Later)).unwrap()
}

/// Shared objects may be there besides.
#[track_caller]
fn assert_has(host: &Fake, wanted: &[Object]) {
    let missing = Vec::from_iter(wanted.iter().filter(|one| !host.has(one)));
    let extra = Vec::from_iter(
        host.objects
            .iter()
            .filter(|one| !one.is_shared() && !wanted.contains(one)),
    );
    assert!(
        missing.is_empty() && extra.is_empty(),
        "missing: {missing:?}\nextra: {extra:?}"
    );
}

#[track_caller]
fn assert_is(host: &Fake, list: Option<&List>) {
    assert_has(host, &list.map(List::objects).unwrap_or_default());
    assert_eq!(host.journal, list.map_or_else(empty_record, List::record));
}

#[test]
fn the_kernel_ends_as_the_record_says() {
    for_each_step(|host, _, list, _| {
        let mut host = host.next_call(Failure::Never);
        add(&mut host, list).unwrap();
        assert_is(&host, Some(list));
        let mut host = host.next_call(Failure::From(1));
        assert_eq!(converge(&mut host, Mode::Check, Mandate::Heal).left, []);
        converge(&mut host, Mode::Repair, Mandate::Restore)
            .into_result()
            .unwrap();
    });
}

#[test]
fn undoing_a_failed_add_restores_the_kernel_and_the_record() {
    for_each_step(|host, former, list, _| {
        for host in after_each_failure(host, Failure::Only, |host| add(host, list)) {
            assert_is(&host, former);
        }
    });
}

#[test]
fn after_a_killed_add_del_leaves_nothing_and_add_leaves_all() {
    for_each_step(|host, _, list, _| {
        for mut host in after_each_failure(host, Failure::From, |host| add(host, list)) {
            let mut deleted = host.clone();
            delete(&mut deleted).unwrap();
            assert_is(&deleted, None);
            add(&mut host, list).unwrap();
            assert_is(&host, Some(list));
        }
    });
}

#[test]
fn what_a_del_fails_to_remove_is_left_to_the_next() {
    for_each_step(|host, _, _, _| {
        let leased = host.leased();
        for failure in [Failure::Only, Failure::From] {
            for mut host in after_each_failure(host, failure, delete) {
                let is_in_use = |ip| {
                    host.objects
                        .iter()
                        .any(|one| matches!(one, Object::Address(_, network) if network.ip() == ip))
                };
                for &ip in &leased {
                    assert!(
                        host.has(&Object::Lease(ip)) || !is_in_use(ip),
                        "{ip} was freed too soon"
                    );
                }
                delete(&mut host).unwrap();
                assert_is(&host, None);
            }
        }
    });
}

/// Deletes some objects, and adds some of another owner's. Returns the latter.
fn damage(host: &mut Fake, rng: &mut Rng) -> Vec<Object> {
    // No repair owes these: they are set only at first, or are another program's.
    let is_spared = |one: &Object| {
        matches!(
            one,
            Object::Mtu(LinkId::Container, _) | Object::Backup | Object::Grant
        )
    };
    for object in host.objects.clone() {
        if !is_spared(&object) && rng.u8(0..8) == 0 {
            host.delete(&object);
        }
    }
    let address = network("192.0.2.9/24");
    let mut foreign = vec![
        Object::Address(LinkId::Container, address),
        Object::Route(
            LinkId::Container,
            Route::to(network("198.51.100.0/24"), None),
        ),
        Object::Route(LinkId::HostEnd, Route::to(network("203.0.113.0/24"), None)),
        Object::RoutingRule(RoutingRule::from(address.ip(), 7)),
        Object::Sysctl("ipv4/tcp_sack".into(), "3".into()),
    ];
    foreign.iter().for_each(|object| host.put(object.clone()));
    foreign.retain(|object| host.has(object));
    foreign
}

#[test]
fn a_repair_puts_back_all_that_it_owns_and_touches_nothing_else() {
    for_each_step(|host, former, _, rng| {
        let Some(list) = former else { return };
        let mut host = host.next_call(Failure::Never);
        let whole = [damage(&mut host, rng), list.objects()].concat();

        let mut healed = host.clone();
        converge(&mut healed, Mode::Repair, Mandate::Heal);
        let is_rebuilt = !host.has(&Object::Link(LinkId::Container));
        let is_owed = |one: &&Object| is_rebuilt || !one.is_inside() || host.has(one);
        assert_has(
            &healed,
            &Vec::from_iter(whole.iter().filter(is_owed).cloned()),
        );

        let restore =
            |host: &mut Fake| converge(host, Mode::Repair, Mandate::Restore).into_result();
        for mut host in after_each_failure(&host, Failure::Only, restore) {
            restore(&mut host).unwrap();
            assert_has(&host, &whole);
        }
    });
}
