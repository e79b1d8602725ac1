//! The work of a plan is linear in its owners and its ports. Allocations stand for work: unlike
//! time, they do not depend on the machine's load.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use holdfast_netfilter::*;

use crate::support::*;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn work_of(job: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    job();
    ALLOCATIONS.load(Ordering::Relaxed) - before
}

/// `measure` gives the work of each step for a size.
fn assert_linear<const N: usize>(measure: impl Fn(&Netfilter, Backend, u16) -> [usize; N]) {
    isolated(|netfilter| {
        for backend in backends() {
            let [few, many] = [50, 400].map(|size| measure(netfilter, backend, size));
            for (step, (few, many)) in few.into_iter().zip(many).enumerate() {
                assert!(
                    many < few * 9,
                    "{backend:?}, step {step}: eight times as many take {many}, against {few}"
                );
            }
        }
    });
}

fn want_everything(plan: &mut Plan, attachment: &Attachment) {
    let Attachment {
        id,
        owner,
        mappings,
    } = attachment;
    let backend = mappings.backend;
    let flavour = match backend {
        Backend::Iptables(flavour) => flavour,
        Backend::Nftables => Flavour::Nft,
    };
    let forwarding = Forwarding {
        addresses: owner.addresses.clone(),
        zone: None,
        admin_chain: ChainName::default_admin(),
        passages: vec![Passage {
            flavour,
            admin_accepts: Vec::new(),
        }],
        bridge: None,
        policy: IngressPolicy::Open,
        admits_published: true,
    };
    let guard = Guard {
        backend,
        link: format!("veth{}", id.container),
        owner: Some(owner.key.clone()),
    };
    assert!(
        plan.port_conflicts(owner, &attachment.ports(), true)
            .unwrap()
            .is_empty()
    );
    attachment.want(plan, &[]);
    for rules in [
        Ruleset::masquerade(id, backend, &mappings.targets, &[]),
        Ruleset::forward(&forwarding, std::slice::from_ref(mappings)),
    ] {
        plan.want(owner, &rules, false).unwrap();
    }
    plan.want_guard(&guard, false).unwrap();
}

#[test]
fn many_owners_come_and_go_in_linear_work() {
    assert_linear(|netfilter, backend, size| {
        let attachment = |number| {
            let on_one_address = HostPort {
                address: [192, 0, 2, 1].into(),
                ..wildcard(20_000 + number)
            };
            let ports = [wildcard(1000 + number), on_one_address];
            Attachment::new(&format!("net/{number}/eth0"), number + 2, backend, &ports)
        };
        let survivor = attachment(size);
        let dead: Vec<_> = (0..size).map(attachment).collect();
        let all = || dead.iter().chain([&survivor]);
        let want_all = |plan: &mut Plan| all().for_each(|one| want_everything(plan, one));

        let adding = work_of(|| change(netfilter, want_all));
        let checking = work_of(|| {
            let mut plan = netfilter.plan();
            want_all(&mut plan);
            assert!(plan.is_empty());
        });
        let releasing = work_of(|| {
            change(netfilter, |plan| {
                let mut markers = plan.owner_markers().unwrap();
                markers.retain(|marker| marker.key != survivor.owner.key);
                plan.release_markers(&markers).unwrap();
                assert_eq!(plan.unguarded.len(), dead.len());
            });
        });

        let mut plan = netfilter.plan();
        want_everything(&mut plan, &survivor);
        assert!(plan.is_empty(), "{:?}", plan.faults);
        for purpose in Purpose::ALL {
            for one in &dead {
                plan.release(&one.owner, purpose, None, None).unwrap();
            }
        }
        assert!(plan.is_empty(), "{backend:?}: the dead have left rules");
        clear(netfilter);
        [adding, checking, releasing]
    });
}

#[test]
fn many_ports_are_handed_over_in_linear_work() {
    assert_linear(|netfilter, backend, size| {
        let ports: Vec<_> = (1000..1000 + size).map(wildcard).collect();
        let holder = Attachment::new("net/a/eth0", 2, backend, &ports);
        let next = Attachment::new("net/a/eth1", 3, backend, &ports);
        let adding = work_of(|| change(netfilter, |plan| holder.want(plan, &[])));
        let handing_over = work_of(|| {
            change(netfilter, |plan| {
                let conflicts = next.conflicts(plan);
                plan.evict(&conflicts).unwrap();
                next.want(plan, &[]);
            });
        });
        next.assert_holds(netfilter, &[], "after the handover");
        clear(netfilter);
        [adding, handing_over]
    });
}
