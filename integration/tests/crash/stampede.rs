//! Many calls at once, on a host that has seen none before.

use std::sync::Barrier;
use std::thread;

use holdfast_integration::{Backend, Call, Host, need};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::scene::{
    Chain, Guest, Job, assert_no_address_twice, assert_no_rule_twice, serve_outside,
};
use crate::sweep::is_full;
use crate::tracer::{DumpSpoiler, Syncs, trace};

const HERD: u8 = 250;

enum Errand {
    Add,
    Check,
    Repair,
    Del,
}

/// Releases every errand at the same moment, and returns the guests that still have a network.
fn all_at_once(host: &Host, mut errands: Vec<(Errand, Guest)>) -> Vec<Guest> {
    let gate = &Barrier::new(errands.len());
    thread::scope(|scope| {
        for (errand, guest) in &mut errands {
            scope.spawn(move || {
                gate.wait();
                match errand {
                    Errand::Add => guest.add(host),
                    Errand::Check => host.check(&guest.job.attachment).unwrap(),
                    Errand::Repair => guest.repair(host),
                    Errand::Del => guest.job.del(host),
                }
            });
        }
    });
    errands.retain(|(errand, _)| !matches!(errand, Errand::Del));
    errands.into_iter().map(|(_, guest)| guest).collect()
}

fn assert_in_order(host: &Host, guests: &[Guest]) {
    assert_no_address_twice(guests);
    assert_no_rule_twice(host);
    assert_eq!(host.leftovers().links.len(), guests.len());
    for guest in guests {
        guest.assert_published(host);
    }
}

fn stampede(backend: Backend, herd: u8) {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let host = need!(Host::options().backend(backend).start());
    // IPv4 alone, since all namespaces of a machine share one small table of neighbours.
    let network = Chain::Nomad.network(herd).with_checkpoint();
    let mut ports = 10_000..;
    let mut arrival = || {
        let port = ports.next().unwrap();
        let job = Job::new(&network, &format!("job-{port}"), port);
        (Errand::Add, job.place(&host))
    };

    let guests = all_at_once(&host, (0..herd).map(|_| arrival()).collect());
    assert_in_order(&host, &guests);

    // The range is full, and twice as many arrive as leave, so half of them must reclaim.
    let (mut errands, mut dead) = (Vec::new(), Vec::new());
    for (index, guest) in guests.into_iter().enumerate() {
        match index % 5 {
            0 => errands.push((Errand::Del, guest)),
            1 => errands.push((Errand::Check, guest)),
            2 => {
                let veth = guest.job.attachment.added().host_veth();
                host.sh(&format!("exec ip link set {veth} nomaster"));
                errands.push((Errand::Repair, guest));
            }
            _ => {
                dead.push(guest.die());
                errands.push(arrival());
            }
        }
    }
    let guests = all_at_once(&host, errands);
    assert_in_order(&host, &guests);

    let everyone = guests
        .into_iter()
        .chain(dead.into_iter().map(|job| job.place(&host)));
    all_at_once(&host, everyone.map(|guest| (Errand::Del, guest)).collect());
    host.assert_clean();
}

#[test]
fn a_stampede_has_no_failure_and_no_duplicate() {
    stampede(Backend::IptablesNft, HERD);
}

#[test]
fn a_stampede_has_no_failure_and_no_duplicate_on_the_other_back_ends() {
    for backend in [Backend::Nftables, Backend::IptablesLegacy] {
        stampede(backend, if is_full() { HERD } else { 25 });
    }
}

#[test]
fn an_interrupted_dump_is_asked_for_again() {
    let host = need!(Host::new());
    serve_outside(&host);
    host.drop_forwarding();
    host.sh("for program in iptables ip6tables; do
               $program -N NOMAD-ADMIN; $program -A NOMAD-ADMIN -i eth0 -j ACCEPT
             done");
    let network = Chain::Last.network(2);
    let elder = Job::new(&network, "elder", 8081).start(&host);
    let mut web = Job::new(&network, "web", 8080).place(&host);

    let mut spoiled = 0;
    let mut launch = |call: &Call| {
        let mut spoiler = DumpSpoiler::default();
        let output = trace(call, Syncs::Honoured, &mut spoiler);
        let believed = spoiler.unrepeated;
        assert!(believed.is_empty(), "{} believed {believed:?}", call.plugin);
        spoiled += spoiler.spoiled;
        output
    };
    host.add_with(&mut web.job.attachment, &mut launch).unwrap();
    host.check_with(&web.job.attachment, &mut launch).unwrap();
    web.assert_well(&host);
    assert_no_rule_twice(&host);
    host.del_with(&web.job.attachment.bare(), &mut launch)
        .unwrap();

    assert!(spoiled > 0, "no dump was seen");
    elder.assert_well(&host);
    elder.job.del(&host);
    host.assert_clean();
}
