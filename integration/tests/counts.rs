//! What keeps the plugins fast. Work is counted, never timed.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::process::{Command, Output};

use holdfast_integration::*;
use nix::fcntl::{FcntlArg, fcntl};
use nix::net::if_::if_nametoindex;
use nix::sys::ptrace;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{Pid, close};

/// The system calls of one plugin for one verb, as strace prints them.
struct Trace {
    /// Such as "ADD bridge".
    step: String,
    calls: Vec<String>,
}

impl Trace {
    fn calls_to(&self, names: &[&str]) -> impl Iterator<Item = &str> {
        let is_named = |call: &&str| call.split_once('(').is_some_and(|c| names.contains(&c.0));
        self.calls.iter().map(String::as_str).filter(is_named)
    }

    /// A request that is repeated while a plugin waits for the kernel counts once.
    fn netlink_requests(&self) -> usize {
        let varies = |field: &str| field.starts_with("nlmsg_seq=");
        let without_sequence = |call: &str| -> String {
            let fields = call.split(", ");
            fields.filter(|f| !varies(f)).collect()
        };
        let sent = self.calls_to(&["sendto", "sendmsg"]).map(without_sequence);
        sent.collect::<BTreeSet<_>>().len()
    }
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
    /// A link's index then reads the same before and after the link has gone.
    Raw,
}

fn run_traced(call: &Call, style: Style) -> (Output, Vec<String>) {
    let directory = tempfile::tempdir_in("/run").unwrap();
    let mut strace = Command::new(format!("{BIN_DIR}/strace"));
    // A file for each process keeps their lines whole.
    strace.args(["-ffqqy", "-s", "256"]);
    strace.args(match style {
        Style::Symbolic => ["-Xabbrev", "-o"],
        Style::Raw => ["-Xraw", "-o"],
    });
    strace.arg(directory.path().join("trace"));
    let output = call.output_under(strace);
    let files = fs::read_dir(&directory).unwrap();
    let read = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    let text: String = read.collect();
    (output, text.lines().map(String::from).collect())
}

/// Traces ADD, a repeated ADD, CHECK, DEL and a repeated DEL of a new container.
fn life_of(host: &Host, id: &str, style: Style) -> Vec<Trace> {
    let _container = host.container(id);
    let mut attachment = publishing(id, 8080);
    let mut traces = Vec::new();
    for verb in ["ADD", "second ADD", "CHECK", "DEL", "second DEL"] {
        let traced = |call: &Call| {
            let (output, calls) = run_traced(call, style);
            let step = format!("{verb} {}", call.plugin);
            traces.push(Trace { step, calls });
            output
        };
        let outcome = match verb {
            "ADD" | "second ADD" => host.add_with(&mut attachment, traced).map(drop),
            "CHECK" => host.check_with(&attachment, traced),
            _ => host.del_with(&attachment, traced),
        };
        outcome.expect(verb);
    }
    traces
}

#[test]
fn only_add_syncs_and_no_more_than_it_must() {
    const SYNCS: [&str; 5] = ["fsync", "fdatasync", "sync", "syncfs", "sync_file_range"];
    let life = life_of(&need!(warm_host()), "web", Style::Symbolic);
    let counts = life.iter().map(|t| (&*t.step, t.calls_to(&SYNCS).count()));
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
        let (output, calls) = run_traced(call, Style::Symbolic);
        let forks = calls.iter().filter(|call| call.starts_with("clone"));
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
    let writes = life.iter().flat_map(|trace| {
        let writes = trace.calls_to(&["write", "pwrite64"]).filter(is_a_count);
        writes.map(|_| &*trace.step)
    });
    assert_eq!(Vec::from_iter(writes), ["ADD bridge", "second ADD bridge"]);
}

/// Asserts that no plugin does more for any verb once `crowd` has filled the host.
#[track_caller]
fn assert_adds_no_work(crowd: impl FnOnce(&Host)) {
    let host = need!(warm_host());
    let alone = life_of(&host, "alone", Style::Raw);
    crowd(&host);
    let crowded = life_of(&host, "crowded", Style::Raw);

    let work = |trace: &Trace| {
        [
            ("files opened", trace.calls_to(&["open", "openat"]).count()),
            ("directory reads", trace.calls_to(&["getdents64"]).count()),
            ("netlink requests", trace.netlink_requests()),
        ]
    };
    let mut growth = Vec::new();
    for (alone, crowded) in alone.iter().zip(&crowded) {
        for ((what, before), (_, after)) in work(alone).into_iter().zip(work(crowded)) {
            if after > before {
                growth.push(format!(
                    "{}: {what} went from {before} to {after}",
                    alone.step
                ));
            }
        }
    }
    assert!(growth.is_empty(), "{growth:#?}");
    assert!(alone.iter().any(|trace| trace.netlink_requests() > 0));
}

#[test]
fn sixty_containers_add_no_file_and_no_request_to_any_call() {
    assert_adds_no_work(|host| {
        for port in 9001..9060 {
            host.launch(publishing(&format!("on{port}"), port));
        }
    });
}

#[test]
fn foreign_rules_add_no_file_and_no_request_to_any_call() {
    let in_chains_of_their_own = "for n in $(seq 100); do echo \":KUBE-SVC-$n -\"; done";
    assert_adds_no_work(|host| {
        host.add_foreign_nat_rules(1000);
        host.sh(&format!(
            "(echo '*nat'; {in_chains_of_their_own}; echo COMMIT) | iptables-restore --noflush"
        ));
    });
}

/// Nomad's CHECK may repair, so it must first find that there is nothing to do.
#[test]
fn a_check_that_finds_nothing_wrong_writes_no_file_and_asks_for_no_change() {
    let is_a_change = |call: &&String| {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|p| call.starts_with(p));
        let requests = ["RTM_NEW", "RTM_SET", "RTM_DEL", "NFNL_MSG_BATCH_BEGIN"];
        starts(&["write", "pwrite", "rename", "ftruncate"])
            || starts(&["send"]) && requests.iter().any(|request| call.contains(request))
    };
    let life = life_of(&need!(warm_host()), "web", Style::Symbolic);
    let changes = |verb: &str| -> Vec<&String> {
        let traces = life.iter().filter(|trace| trace.step.starts_with(verb));
        traces.flat_map(|t| &t.calls).filter(is_a_change).collect()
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
