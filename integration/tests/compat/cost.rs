//! What made the reference slow or flaky on busy hosts. Work is counted, never timed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;
use std::thread;

use holdfast_integration::*;

use crate::support::*;

/// What the plugins, and the programs that they run, ask of the kernel.
#[derive(Debug, Default)]
struct Work {
    programs: usize,
    files_opened: usize,
    bytes_received: usize,
}

/// The work of one container's ADD, CHECK and DEL. `meanwhile` runs while it is attached.
fn work_of(host: &Host, mut attachment: Attachment, meanwhile: impl Fn()) -> Result<Work, Missing> {
    let strace = tools::STRACE.get()?;
    host.add_tool(&strace);
    let mut work = Work::default();
    let mut traced = |call: &Call| {
        let mut strace = Command::new(strace.program("strace"));
        strace.args([
            "-fzqq",
            "-o",
            "/run/trace",
            "--seccomp-bpf",
            "-e",
            "verbose=none",
        ]);
        strace.args(["-e", "trace=execve,open,openat,recvfrom,recvmsg"]);
        let output = call.output_under(strace);
        for line in fs::read_to_string("/run/trace").unwrap().lines() {
            work.programs += usize::from(line.contains(" execve("));
            work.files_opened += usize::from(line.contains(" open"));
            if line.contains(" recv") {
                let returned = line.rsplit_once("= ").and_then(|(_, n)| n.parse().ok());
                work.bytes_received += returned.unwrap_or(0);
            }
        }
        output
    };
    let container = host.container(&attachment.id);
    container.serve(80);
    host.add_with(&mut attachment, &mut traced).unwrap();
    meanwhile();
    host.check_with(&attachment, &mut traced).unwrap();
    host.del_with(&attachment, &mut traced).unwrap();
    Ok(work)
}

fn publishing(id: &str, port: u16) -> Attachment {
    Attachment::new(&dual_network(), id).port(port, 80)
}

/// Asserts that `crowd` adds next to nothing to the work of a container's life.
#[track_caller]
fn assert_costs_nothing(backend: Backend, crowd: impl FnOnce(&Host)) {
    let host = need!(Host::options().backend(backend).start());
    let _first = host.start(publishing("first", 7000));
    let alone = need!(work_of(&host, publishing("alone", 8080), || ()));
    crowd(&host);
    let crowded = need!(work_of(&host, publishing("crowded", 8080), || ()));

    let verbs_times_plugins = 3 * dual_network().plugins().len();
    assert_eq!(crowded.programs, verbs_times_plugins);
    let is_flat = crowded.files_opened <= alone.files_opened + 10
        && crowded.bytes_received <= alone.bytes_received * 5 / 4;
    assert!(is_flat, "alone {alone:?}, crowded {crowded:?}");
}

#[test]
fn fifty_thousand_foreign_rules_are_never_read() {
    for backend in [Backend::IptablesNft, Backend::Nftables] {
        assert_costs_nothing(backend, |host| host.add_foreign_nat_rules(50_000));
    }
}

#[test]
fn looking_for_the_references_leftovers_does_not_read_other_containers() {
    for backend in [Backend::IptablesNft, Backend::Nftables] {
        assert_costs_nothing(backend, |host| {
            for number in 0..40 {
                host.start(publishing(&format!("other{number}"), 9000 + number));
            }
        });
    }
}

on_each_backend!(
    thousands_of_ports_run_no_more_programs_than_one,
    fifty_first_containers_at_once_make_each_shared_rule_once,
);

fn thousands_of_ports_run_no_more_programs_than_one(host: Host) {
    // In a debug build, reading back three iptables rules a port takes seconds.
    let end = if host.uses_iptables() { 12_000 } else { 20_000 };
    let with_ports = |id, ports: std::ops::Range<u16>| {
        let attachment = Attachment::new(&ipv4_network(), id);
        ports.fold(attachment, |a, port| a.mapping("tcp", "", port, 80))
    };
    let first = host.start(with_ports("first", 7000..7001));
    let one = need!(work_of(&host, with_ports("one", 8080..8081), || ()));
    let many = need!(work_of(&host, with_ports("many", 10_000..end), || {
        for port in [10_000, end - 1] {
            assert_eq!(host.outside().tcp((HOST_V4, port)).unwrap().server, "many");
        }
    }));
    assert_eq!(many.programs, one.programs);
    host.assert_removes(&[&first]);
}

fn fifty_first_containers_at_once_make_each_shared_rule_once(host: Host) {
    let host = &host;
    let network = &ipv4_network().set("firewall", "ingressPolicy", "same-bridge");
    let containers: Vec<_> = thread::scope(|scope| {
        let start = |port: u16| {
            let attachment = Attachment::new(network, &format!("on{port}")).port(port, 80);
            scope.spawn(move || host.start(attachment))
        };
        let starting: Vec<_> = (8000..8050).map(start).collect();
        starting.into_iter().map(|s| s.join().unwrap()).collect()
    });
    for (running, port) in containers.iter().zip(8000..) {
        host.outside()
            .assert_reaches((HOST_V4, port), running.name());
    }
    let mut seen = BTreeSet::new();
    for rule in host.iptables_rules() {
        assert!(seen.insert(rule.clone()), "twice: {rule}");
    }
}

#[test]
fn a_held_xtables_lock_stops_only_the_calls_that_have_rules_to_change() {
    let host = need!(Host::options().backend(Backend::IptablesLegacy).start());
    let web = host.start_web(&ipv4_network());
    let portless = host.start_on(&ipv4_network(), "portless");
    let lock = host.enter(|| File::create("/run/xtables.lock")).unwrap();
    lock.lock().unwrap();

    let del = |running: &Running| {
        let call = host.call("portmap", Verb::Del, &running.attachment);
        host.run(&call.with_env("HOLDFAST_TIMEOUT", "1"))
    };
    del(&portless).unwrap();
    assert_eq!(del(&web).unwrap_err().code, 11);

    lock.unlock().unwrap();
    host.assert_removes(&[&web, &portless]);
}

#[test]
fn links_that_come_and_go_fail_no_call() {
    let host = need!(Host::new());
    let each = |command: &str| -> String {
        let numbered = |number: u8| command.replace('N', &number.to_string());
        (1..=200).map(numbered).collect()
    };
    // Enough addresses that their dump takes several reads, and can be interrupted.
    host.write("/run/steady", each("address add 10.8.0.N/32 dev lo\n"));
    let churn = "link add aN.0 type veth peer name bN.0\n\
        address add 10.9.0.N/32 dev aN.0\nlink delete aN.0\n";
    host.write("/run/churn", each(churn).repeat(50));
    host.sh("exec ip -batch /run/steady");
    let _churn = Daemon::start(host.command("ip").args(["-batch", "/run/churn"]));

    let _web = host.container("web");
    for _ in 0..40 {
        let attachment = host.attach(publishing("web", 8080));
        host.check(&attachment).unwrap();
        host.del(&attachment).unwrap();
    }
}

#[test]
fn ipv6_is_usable_at_once_without_address_detection() {
    let host = need!(Host::new());
    host.serve(80);
    let web = host.start_web(&dual_network());
    for node in [&*web, &host] {
        assert_eq!(
            node.sh("exec ip -6 address show tentative scope global"),
            ""
        );
    }
    let answer = web.ask_from(web.ipv6(), Protocol::Udp, (ip("fd00:1::1"), 80));
    assert_eq!(answer.unwrap().server, "host");
    assert_eq!(web.sysctl("ipv6/conf/eth0/accept_dad"), "0");
}
