//! The dead, and other containers' ports, add no work. Work is counted, never timed.

use std::time::Duration;
use std::{fs, thread};

use holdfast_integration::daemons::Daemon;
use holdfast_integration::*;

use crate::support::*;

const DEAD: u16 = 40;

/// Fewer calls than this are noise, or a batch. One for each of the dead is growth.
const SLACK: usize = DEAD as usize / 2;

pub fn lean(network: Network) -> Network {
    network.without("loopback").without("firewall")
}

pub fn allocation(number: u16) -> String {
    format!("3f9c2a71-5d0e-4b8a-9c16-{number:012}")
}

/// Attaches so many allocations, each with a port.
fn crowd(host: &Host, network: &Network, count: u16) -> Vec<Container> {
    let attach = |number| {
        let id = allocation(number);
        let container = host.container(&id);
        host.attach(Attachment::nomad_on(network, &id).port(9000 + number, SERVED_PORT));
        container
    };
    (0..count).map(attach).collect()
}

fn trace_add(host: &Host, mut attachment: Attachment) -> Trace {
    let _container = host.container(&attachment.id);
    let mut trace = Trace::default();
    host.add_with(&mut attachment, trace.of_the_plugin())
        .unwrap();
    trace
}

/// Asserts that `crowded` asked no more of the kernel, the disk and other programs than `usual`,
/// but for indexing so many leases.
#[track_caller]
fn assert_changes_no_more(usual: &Trace, crowded: &Trace, leases: usize) {
    let calls_to = |names: &[&str]| [usual, crowded].map(|trace| trace.calls_to(names).count());
    let requests = [usual, crowded].map(|trace| trace.netlink_requests().len());
    let forks = calls_to(&["fork", "vfork", "clone", "clone3"]);
    for (what, [before, after], slack) in [
        ("netlink requests", requests, SLACK),
        ("writes", calls_to(&["write", "pwrite64"]), SLACK + leases),
        ("syncs", calls_to(&["fsync", "fdatasync"]), 1),
        ("programs run", forks, SLACK),
    ] {
        assert!(
            after < before + slack,
            "{what} went from {before} to {after}"
        );
    }
}

/// The first two ADDs on `network` after a reboot: with one dead attachment, and then with many.
fn adds_after_a_reboot(backend: Backend, network: &Network) -> Result<[[Trace; 2]; 2], Missing> {
    let after = |dead| {
        let mut host = traced(Host::options().backend(backend))?;
        crowd(&host, &lean(ipv4()), dead);
        host.reboot();
        let add = |(id, port)| trace_add(&host, Attachment::new(network, id).port(port, 80));
        Ok([("first", 8080), ("second", 8081)].map(add))
    };
    Ok([after(1)?, after(1 + DEAD)?])
}

/// The first ADD may read so many more journals, and index their leases. The second may not.
fn assert_the_dead_cost(reads: u16, backend: Backend, network: &Network) {
    let [usual, crowded] = need!(adds_after_a_reboot(backend, network));
    for ((usual, crowded), reads) in usual.iter().zip(&crowded).zip([reads, 0]) {
        let (before, after) = (usual.journals_opened(), crowded.journals_opened());
        assert!(before > 0, "the trace shows no journal");
        assert!(
            after <= before + usize::from(reads),
            "journals opened went from {before} to {after}"
        );
        assert_changes_no_more(usual, crowded, reads.into());
    }
}

#[test]
fn the_last_boots_dead_keep_no_other_networks_add_waiting() {
    assert_the_dead_cost(0, Backend::Nftables, &lean(elsewhere()));
}

#[test]
fn the_last_boots_dead_keep_no_other_networks_add_waiting_on_iptables() {
    assert_the_dead_cost(0, Backend::IptablesNft, &lean(elsewhere()));
    assert_the_dead_cost(0, Backend::IptablesLegacy, &lean(elsewhere()));
}

#[test]
fn the_last_boots_dead_cost_their_own_network_one_read_of_their_journals() {
    for backend in [Backend::IptablesNft, Backend::Nftables] {
        assert_the_dead_cost(DEAD, backend, &lean(ipv4()));
    }
}

const PORTS: u16 = 100;

fn on_many_ports(id: &str, host_ip: &str) -> Attachment {
    let publish =
        |attachment: Attachment, port| attachment.mapping("tcp", host_ip, port, SERVED_PORT);
    (9000..9000 + PORTS).fold(Attachment::new(&lean(ipv4()), id).scheduled(), publish)
}

/// Asserts that an ADD with many ports does about the same beside `other` as on a free host.
fn assert_costs_about_the_same_beside(backend: Backend, other: Attachment) {
    let host = need!(traced(Host::options().backend(backend)));
    host.launch(publishing(&ipv4(), "first"));
    let alone = trace_add(&host, on_many_ports("alone", ""));
    host.del(&on_many_ports("alone", "")).unwrap();
    let _other = host.launch(other);

    let beside = trace_add(&host, on_many_ports("beside", ""));

    let (before, after) = (alone.journals_opened(), beside.journals_opened());
    assert!(
        after < before + SLACK,
        "journals opened went from {before} to {after}"
    );
    let (before, after) = (alone.calls().count(), beside.calls().count());
    assert!(
        after < 2 * before,
        "system calls went from {before} to {after}"
    );
    let answer = host.tcp((LOCALHOST, 9000 + PORTS - 1));
    assert!(answer.is_err(), "the other container answers: {answer:?}");
}

#[test]
fn a_wildcard_on_ports_that_another_has_by_host_ip_reads_no_journal_for_each() {
    let exact = on_many_ports("exact", &HOST_V4.to_string());
    assert_costs_about_the_same_beside(Backend::Nftables, exact);
}

#[test]
fn a_wildcard_on_ports_that_another_has_by_host_ip_reads_no_journal_for_each_on_iptables() {
    let exact = on_many_ports("exact", &HOST_V4.to_string());
    assert_costs_about_the_same_beside(Backend::IptablesNft, exact);
}

#[test]
fn taking_many_ports_from_one_container_reads_no_journal_for_each() {
    for backend in [Backend::IptablesNft, Backend::Nftables] {
        assert_costs_about_the_same_beside(backend, on_many_ports("elder", ""));
    }
}

/// Attaches a crowd, and ends it with no DEL.
fn lose_a_crowd(host: &Host) {
    for container in crowd(host, &lean(ipv4()), DEAD) {
        container.destroy_without_waiting();
    }
    wait_until("the veths to go", || {
        host.ip("link show master net").is_empty()
    });
}

/// Asserts that `watch`, once it has seen the dead, does not go over them again every second.
/// A slow machine can only make it do less in the time that it is observed.
fn assert_watch_rests(host: &Host) {
    const OBSERVED_FOR: Duration = Duration::from_secs(3);
    lose_a_crowd(host);
    let watch = watch(host);

    let mut strace = host.command(format!("{BIN_DIR}/strace"));
    strace.args(["-fqq", "-o", "/run/trace", "-p", &watch.id().to_string()]);
    let _strace = Daemon::start(&mut strace);
    wait_until("strace to attach", || {
        let status = fs::read_to_string(format!("/proc/{}/status", watch.id())).unwrap();
        !status.contains("TracerPid:\t0\n")
    });

    // Removing their rules is a change, which earns one more look. That may fall in any one period.
    let mut seen = 0;
    let mut observe = || {
        thread::sleep(OBSERVED_FOR);
        let trace = host.read("/run/trace");
        let calls = Vec::from_iter(trace.lines().skip(seen));
        seen += calls.len();
        [".jsonl\"", "docker.sock"]
            .map(|sign| calls.iter().filter(|call| call.contains(sign)).count())
    };
    let is_rest = |counts: [usize; 2]| counts.iter().all(|&times| times < DEAD.into());
    if !is_rest(observe()) {
        let [journals, calls] = observe();
        assert!(
            is_rest([journals, calls]),
            "beside {DEAD} dead, it opened {journals} journals and called Docker {calls} times"
        );
    }
}

#[test]
fn watch_rests_beside_dead_allocations_that_docker_does_not_know() {
    let host = need!(traced(Host::options()));
    Docker::listen(&host);
    assert_watch_rests(&host);
}

#[test]
fn watch_rests_beside_dead_allocations_on_a_host_without_docker() {
    assert_watch_rests(&need!(traced(Host::options())));
}

#[test]
fn watch_finds_the_one_among_the_dead_that_docker_brings_back() {
    let host = need!(Host::new());
    let docker = Docker::listen(&host);
    lose_a_crowd(&host);
    let _watch = watch(&host);

    let container = host.container("restarted");
    container.serve(SERVED_PORT);
    docker.restart(&allocation(DEAD / 2), &container);

    wait_until("its port to answer", || {
        host.tcp((LOCALHOST, 9000 + DEAD / 2)).is_ok()
    });
}
