//! On a host with iptables-nft, only a port's conditions need another program.

use std::fs;
use std::process::{Command, Output};

use holdfast_integration::*;

use crate::support::*;

const TRACE: &str = "/run/trace";

/// The tracer for one run. Both it and [`assert_ran_alone`] are for use inside the host.
fn strace() -> Command {
    let mut strace = Command::new(format!("{BIN_DIR}/strace"));
    strace.args(["-f", "-qq", "-e", "trace=execve,execveat", "-o", TRACE]);
    strace
}

fn assert_ran_alone() {
    let trace = fs::read_to_string(TRACE).unwrap();
    let programs = trace
        .lines()
        .filter(|line| line.contains("execve") && !line.contains("resumed"));
    assert_eq!(programs.count(), 1, "another program was run:\n{trace}");
}

fn alone(call: &Call) -> Output {
    let output = call
        .clone()
        .with_env("HOLDFAST_REPAIR", "always")
        .output_under(strace());
    assert_ran_alone();
    output
}

/// Traces a host's first ADD, both kinds of repair after `flush`, and DEL.
#[track_caller]
fn assert_no_program_runs(host: &Host, attachment: Attachment, flush: impl Fn(&Host)) {
    host.add_tool(&need!(tools::STRACE.get()));
    let container = host.container(&attachment.id);
    container.serve(SERVED_PORT);
    let mut web = Workload {
        container,
        attachment,
    };

    host.add_with(&mut web.attachment, alone).unwrap();
    host.assert_works(&web);

    flush(host);
    host.check_with(&web.attachment, alone).unwrap();
    host.assert_works(&web);

    flush(host);
    host.enter(|| {
        let repair = strace()
            .env_clear()
            .envs(host.env())
            .args(["holdfast", "repair"])
            .output();
        assert!(repair.as_ref().unwrap().status.success(), "{repair:?}");
        assert_ran_alone();
    });
    host.assert_works(&web);

    host.del_with(&web.attachment, alone).unwrap();
    host.assert_clean();
}

#[test]
fn for_nomads_list_under_a_drop_policy() {
    let host = need!(Host::new());
    host.drop_forwarding();
    host.add_nomad_admin_rule();
    let job = Attachment::nomad("web").port(8080, SERVED_PORT);
    assert_no_program_runs(&host, job, |host| {
        host.flush_firewall();
        host.drop_forwarding();
    });
}

#[test]
fn for_an_ingress_policy() {
    for policy in ["same-bridge", "isolated"] {
        let network = dual_stack().set("firewall", "ingressPolicy", policy);
        assert_no_program_runs(&need!(Host::new()), web_on(&network), Host::flush_firewall);
    }
}

#[test]
fn for_ports_on_one_address_and_on_all() {
    for backend in [Backend::IptablesNft, Backend::Nftables] {
        let host = need!(Host::options().backend(backend).start());
        let web = web_on(&dual_stack()).port_on(HOST_V4, 8081, SERVED_PORT);
        assert_no_program_runs(&host, web, Host::flush_firewall);
    }
}
