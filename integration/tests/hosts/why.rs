//! On the same random hosts, `holdfast why` agrees with a real client.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Stdio};
use std::thread;
use std::time::Duration;

use holdfast_integration::{Host, Plugins, Protocol, need};
use serde_json::Value;

use crate::addresses::UPLINK;
use crate::probes::Probe;
use crate::scenario::{Scenario, Step};
use crate::state::State;
use crate::testbed::{self, Testbed};

const PATIENCE: Duration = Duration::from_secs(2);
/// Most of the time goes on waiting for the ports that are shut.
const WORKERS: usize = 6;

/// Returns once it waits for a client, or has ended.
fn start(host: &Host, to: SocketAddr, options: &[&str]) -> Child {
    let mut why = host.command("holdfast");
    why.args(["why", &to.to_string(), "--json"]).args(options);
    let mut child = why
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut notices = BufReader::new(child.stderr.as_mut().unwrap());
    notices.read_line(&mut String::new()).unwrap();
    child
}

fn failure_of(why: Child) -> Option<Value> {
    let output = why.wait_with_output().unwrap();
    let report = serde_json::from_slice(&output.stdout);
    let report: Value = report.unwrap_or_else(|_| panic!("{output:?}"));
    let failure = &report["ways"][0]["failure"];
    // Each host serves one of the ports itself, which stops no client.
    (!failure.is_null() && failure["kind"] != "hidden-process").then(|| failure.clone())
}

/// Whether each published port answers.
fn agreed_verdicts(seed: u64) -> Vec<bool> {
    let scenario = Scenario::from_seed(seed);
    let mut testbed = Testbed::start(&scenario, Plugins::Ours);
    let mut state = State::new(&scenario);
    let before_any_reload = |step: &&Step| !matches!(step, Step::Reload(_));
    for step in scenario.steps.iter().take_while(before_any_reload) {
        testbed.take(step).unwrap();
        state.take(step);
    }
    let mut verdicts = Vec::new();
    for &family in scenario.families() {
        for &port in &state.used_ports {
            let to = SocketAddr::new(UPLINK.host(family), port);
            let Some(publisher) = state.publisher(to) else {
                continue;
            };
            let probed = failure_of(start(testbed.host(), to, &[]));
            let waiting = start(testbed.host(), to, &["--wait"]);
            let (from, protocol) = ("outside".into(), Protocol::Tcp);
            let answer = testbed
                .ask(&[Probe { from, to, protocol }], PATIENCE)
                .remove(0);
            let traced = failure_of(waiting);

            let answers = answer.is_some_and(|one| one.server == publisher.workload.name);
            assert_eq!(answers, traced.is_none(), "{to}: {traced:#?}\n{scenario}");
            // A probe may pass a rule that is for the outside alone.
            assert!(
                !answers || probed.is_none(),
                "{to}: {probed:#?}\n{scenario}"
            );
            verdicts.push(answers);
        }
    }
    verdicts
}

#[test]
fn why_finds_a_port_clear_just_where_it_answers() {
    need!(Host::new());
    need!(testbed::has_br_netfilter());
    let share = |worker| crate::seeds().skip(worker).step_by(WORKERS);
    let verdicts: BTreeSet<bool> = thread::scope(|scope| {
        let work = |worker| Vec::from_iter(share(worker).flat_map(agreed_verdicts));
        let workers = Vec::from_iter((0..WORKERS).map(|worker| scope.spawn(move || work(worker))));
        let verdicts = workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap());
        verdicts.collect()
    });
    assert_eq!(verdicts, [false, true].into());
}
