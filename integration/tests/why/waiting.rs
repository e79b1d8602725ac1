//! `--wait`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use holdfast_integration::*;

use crate::support::*;

/// Returns once it waits.
pub fn start_waiting(host: &Host) -> Child {
    let mut command = host.command("holdfast");
    command.args(["why", "8080", "--wait", "--json"]);
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(child.stderr.as_mut().unwrap())
        .read_line(&mut line)
        .unwrap();
    assert_mentions(&line, &["waiting"]);
    child
}

#[test]
fn it_finds_a_rule_for_the_uplink_or_the_source_which_a_probe_passes() {
    for rule in ["-i eth0", "-s 192.0.2.2"] {
        let host = need!(Host::new());
        let _web = launch(&host);
        host.sh(&format!("exec iptables -I FORWARD {rule} -j DROP"));
        let probed = Why::of(&host, "8080");
        probed.is_clear_through("reply");
        assert_mentions(&probed.0.to_string(), &["--wait"]);

        let waiting = start_waiting(&host);
        assert!(!is_reached(&host));

        Why::read(&waiting.wait_with_output().unwrap()).fails("drop", &[rule]);
    }
}

#[test]
fn a_real_client_is_followed_there_and_back_and_is_served() {
    let host = need!(Host::new());
    let _web = launch(&host);
    let waiting = start_waiting(&host);
    host.outside().tcp((HOST_V4, 8080)).unwrap();
    let why = Why::read(&waiting.wait_with_output().unwrap());
    why.is_clear_through("reply");
    assert_mentions(&why.0.to_string(), &["from 192.0.2.2", "on eth0"]);
}

#[test]
fn no_client_is_a_failure_too() {
    let host = need!(Host::new());
    let _web = launch(&host);
    Why::of(&host, "8080 --wait=1").fails("no-client", &["in 1 s"]);
}
