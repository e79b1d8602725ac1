//! What keeps the plugins fast. Work is counted, never timed.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::process::Output;

use holdfast_integration::*;
use nix::fcntl::{FcntlArg, fcntl};
use nix::net::if_::if_nametoindex;
use nix::sys::ptrace;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{Pid, close};

/// The system calls of one plugin for one verb.
struct Step {
    /// Such as "ADD bridge".
    name: String,
    trace: Trace,
}

/// A host that has strace, and a container that has made the shared rules.
fn warm_host() -> Result<Host, Missing> {
    let host = Host::new()?;
    host.add_tool(&tools::STRACE.get()?);
    host.drop_forwarding();
    host.add_nomad_admin_rule();
    host.launch(publishing("first", 7000));
    Ok(host)
}

fn publishing(id: &str, port: u16) -> Attachment {
    Attachment::nomad_on(&Network::nomad().with_checkpoint(), id).port(port, 80)
}

/// How strace prints numbers.
#[derive(Clone, Copy)]
enum Style {
    Symbolic,
    Raw,
}

fn run_traced(call: &Call, style: Style) -> (Output, Trace) {
    let mut trace = Trace::default();
    let output = match style {
        Style::Symbolic => trace.with_children()(call),
        Style::Raw => trace.with_children_in_numbers()(call),
    };
    (output, trace)
}

/// Traces ADD, a repeated ADD, CHECK, DEL and a repeated DEL of a new container.
fn life_of(host: &Host, id: &str, style: Style) -> Vec<Step> {
    let _container = host.container(id);
    let mut attachment = publishing(id, 8080);
    let mut steps = Vec::new();
    for verb in ["ADD", "second ADD", "CHECK", "DEL", "second DEL"] {
        let traced = |call: &Call| {
            let (output, trace) = run_traced(call, style);
            let name = format!("{verb} {}", call.plugin);
            steps.push(Step { name, trace });
            output
        };
        let outcome = match verb {
            "ADD" | "second ADD" => host.add_with(&mut attachment, traced).map(drop),
            "CHECK" => host.check_with(&attachment, traced),
            _ => host.del_with(&attachment, traced),
        };
        outcome.expect(verb);
    }
    steps
}

#[test]
fn only_add_syncs_and_no_more_than_it_must() {
    const SYNCS: [&str; 5] = ["fsync", "fdatasync", "sync", "syncfs", "sync_file_range"];
    let life = life_of(&need!(warm_host()), "web", Style::Symbolic);
    let counts = life
        .iter()
        .map(|step| (&*step.name, step.trace.calls_to(&SYNCS).count()));
    let counts: Vec<_> = counts.filter(|&(_, syncs)| syncs > 0).collect();
    let expected = [
        // The journal, and its entry in the directory.
        ("ADD bridge", 2),
        ("ADD portmap", 1),
        ("ADD checkpoint", 1),
        ("second ADD bridge", 1),
        ("second ADD portmap", 1),
        ("second ADD checkpoint", 1),
    ];
    assert_eq!(counts, expected);
}

#[test]
fn a_del_leaves_children_only_for_its_link_and_its_rules() {
    let host = need!(warm_host());
    let network = Network::nomad().tuned().shaped();
    let web = host.launch(Attachment::nomad_on(&network, "web").port(8080, 80));
    let mut children = Vec::new();
    let traced = |call: &Call| {
        let (output, trace) = run_traced(call, Style::Symbolic);
        let forks = trace.calls_to(&["clone", "clone3"]);
        children.push(format!("{} {}", call.plugin, forks.count()));
        output
    };
    host.del_with(&web.attachment, traced).unwrap();
    let expected = [
        "bandwidth 1",
        "tuning 0",
        "portmap 1",
        "firewall 1",
        "bridge 2",
        "loopback 0",
    ];
    assert_eq!(children, expected);
}

#[test]
fn counting_an_add_is_one_write_for_the_whole_list() {
    let life = life_of(&need!(warm_host()), "web", Style::Symbolic);
    let is_a_count = |call: &&str| call.contains("/run/holdfast/count-");
    let writes = life.iter().flat_map(|Step { name, trace }| {
        let writes = trace.calls_to(&["write", "pwrite64"]).filter(is_a_count);
        writes.map(move |_| name)
    });
    assert_eq!(Vec::from_iter(writes), ["ADD bridge", "second ADD bridge"]);
}

#[test]
fn the_elements_of_many_ports_are_read_several_to_a_send() {
    const PORTS: u16 = 200;
    let host = need!(warm_host());
    let _container = host.container("web");
    let publish = |attachment: Attachment, port| attachment.port(port, 80);
    let mut attachment = (8081..8080 + PORTS).fold(publishing("web", 8080), publish);
    let mut traces = <[Trace; 3]>::default();
    let [add, check, del] = &mut traces;
    host.add_with(&mut attachment, add.with_children()).unwrap();
    host.check_with(&attachment, check.with_children()).unwrap();
    host.del_with(&attachment, del.with_children()).unwrap();

    // Each port is on two protocols, and so is six elements.
    let sends = traces.map(|trace| trace.netlink_requests().len());
    let limit = 2 * usize::from(PORTS);
    assert!(sends.iter().all(|&sends| sends < limit), "{sends:?}");
}

/// Asserts that no plugin does more for any verb once `crowd` has filled the host.
#[track_caller]
fn assert_adds_no_work(host: &Host, crowd: impl FnOnce()) {
    let alone = life_of(host, "alone", Style::Raw);
    crowd();
    let crowded = life_of(host, "crowded", Style::Raw);

    let work = |Step { trace, .. }: &Step| {
        // How often the same request is made depends on how soon the kernel is ready.
        let requests = BTreeSet::from_iter(trace.netlink_requests());
        [
            ("files opened", trace.calls_to(&["open", "openat"]).count()),
            ("directory reads", trace.calls_to(&["getdents64"]).count()),
            ("netlink requests", requests.len()),
        ]
    };
    let mut growth = Vec::new();
    for (alone, crowded) in alone.iter().zip(&crowded) {
        for ((what, before), (_, after)) in work(alone).into_iter().zip(work(crowded)) {
            if after > before {
                growth.push(format!(
                    "{}: {what} went from {before} to {after}",
                    alone.name
                ));
            }
        }
    }
    assert!(growth.is_empty(), "{growth:#?}");
    assert!(
        alone
            .iter()
            .any(|step| !step.trace.netlink_requests().is_empty())
    );
}

#[test]
fn sixty_containers_add_no_file_and_no_request_to_any_call() {
    let host = need!(warm_host());
    assert_adds_no_work(&host, || {
        for port in 9001..9060 {
            host.launch(publishing(&format!("on{port}"), port));
        }
    });
}

#[test]
fn foreign_rules_add_no_file_and_no_request_to_any_call() {
    let in_chains_of_their_own = "for n in $(seq 100); do echo \":KUBE-SVC-$n -\"; done";
    let host = need!(warm_host());
    // Any other program's change has the next calls renew the index of rules.
    host.sh("exec iptables -t nat -N OTHER");
    assert_adds_no_work(&host, || {
        host.add_foreign_nat_rules(1000);
        host.sh(&format!(
            "(echo '*nat'; {in_chains_of_their_own}; echo COMMIT) | iptables-restore --noflush"
        ));
    });
}

#[test]
fn a_lease_that_another_program_makes_or_removes_has_no_journal_read() {
    let host = need!(warm_host());
    let lease = "/run/cni/nomad/172.26.70.1";
    let make = format!("printf 'theirs\\r\\neth0' > {lease}");
    let changes = [format!("{make}; rm {lease}"), make, format!("rm {lease}")];
    let journals_read = |id: &str| {
        let life = life_of(&host, id, Style::Symbolic);
        let opened = life
            .iter()
            .flat_map(|step| step.trace.calls_to(&["open", "openat"]));
        let journals =
            opened.filter_map(|call| call.split('"').find(|part| part.ends_with(".jsonl")));
        BTreeSet::from_iter(journals).len()
    };
    for (number, change) in changes.iter().enumerate() {
        host.sh(change);
        assert_eq!(journals_read(&format!("web{number}")), 1, "{change}");
    }
    // The loss of one of ours is still noticed.
    host.sh("rm /run/cni/nomad/172.26.64.2");
    assert_eq!(journals_read("last"), 2);
    assert_eq!(host.read("/run/cni/nomad/172.26.64.2"), "first\r\neth0");
}

/// Nomad's CHECK may repair, so it must first find that there is nothing to do.
#[test]
fn a_check_that_finds_nothing_wrong_writes_no_file_and_asks_for_no_change() {
    let is_a_change = |call: &&str| {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|p| call.starts_with(p));
        let requests = ["RTM_NEW", "RTM_SET", "RTM_DEL", "NFNL_MSG_BATCH_BEGIN"];
        starts(&["write", "pwrite", "rename", "ftruncate"])
            || starts(&["send"]) && requests.iter().any(|request| call.contains(request))
    };
    let life = life_of(&need!(warm_host()), "web", Style::Symbolic);
    let changes = |verb: &str| -> Vec<&str> {
        let steps = life.iter().filter(|step| step.name.starts_with(verb));
        steps
            .flat_map(|step| step.trace.calls())
            .filter(is_a_change)
            .collect()
    };
    assert_eq!(changes("CHECK"), [""; 0]);
    for sign in [STATE_DIR, "RTM_NEWLINK", "NFNL_MSG_BATCH_BEGIN"] {
        let is_seen = changes("ADD").iter().any(|call| call.contains(sign));
        assert!(is_seen, "the trace of ADD does not show {sign}");
    }
}

/// Follows a plugin to its fork, and stops the child as soon as `link` is gone.
fn hold_the_child_of(plugin: Pid, link: &str) -> Pid {
    let event = waitpid(plugin, None).unwrap();
    assert!(matches!(event, WaitStatus::PtraceEvent(..)), "{event:?}");
    let child = Pid::from_raw(ptrace::getevent(plugin).unwrap().try_into().unwrap());
    ptrace::detach(plugin, None).unwrap();
    waitpid(child, None).unwrap();
    while if_nametoindex(link).is_ok() {
        ptrace::syscall(child, None).unwrap();
        waitpid(child, None).unwrap();
    }
    child
}

#[test]
fn the_process_that_outlives_del_holds_no_lock_and_no_pipe() {
    let host = need!(Host::new());
    let web = host.launch(publishing("web", 8080));
    let call = host.call("bridge", Verb::Del, &web.attachment);
    host.enter(|| {
        // Callers also hand on descriptors by mistake, at any number.
        let (_reader, writer) = io::pipe().unwrap();
        let stray = fcntl(&writer, FcntlArg::F_DUPFD(500)).unwrap();
        let mut plugin = call.command().spawn().unwrap();
        close(stray).unwrap();
        let pid = Pid::from_raw(plugin.id().cast_signed());
        ptrace::seize(pid, ptrace::Options::PTRACE_O_TRACEFORK).unwrap();
        plugin.stdin.take().unwrap().write_all(&call.stdin).unwrap();
        let child = hold_the_child_of(pid, web.result().host_veth());

        for descriptor in fs::read_dir(format!("/proc/{child}/fd")).unwrap() {
            let path = descriptor.unwrap().path();
            let held = fs::read_link(&path).unwrap();
            assert!(
                !held.to_string_lossy().starts_with("pipe:"),
                "{path:?} is {held:?}"
            );
        }
        call.interpret(&plugin.wait_with_output().unwrap()).unwrap();
        // It shares the plugin's lock for as long as the plugin runs, and no longer.
        for descriptor in fs::read_dir(format!("/proc/{child}/fdinfo")).unwrap() {
            let facts = fs::read_to_string(descriptor.unwrap().path()).unwrap();
            assert!(!facts.contains("\nlock:"), "{facts}");
        }
        host.del(&web.attachment).unwrap();
        host.attach(publishing("web", 8080));
        host.outside().assert_reaches((HOST_V4, 8080), "web");
        ptrace::detach(child, None).unwrap();
    });
}
