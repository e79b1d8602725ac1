//! Runs one scenario with both sets of plugins, and compares the answers after each step.

use std::fmt;
use std::iter::zip;
use std::time::Duration;

use holdfast_integration::{Answer, CniError, Plugins};

use crate::allowed;
use crate::probes::{self, Probe};
use crate::run::Totals;
use crate::scenario::{Scenario, Step};
use crate::state::State;
use crate::testbed::Testbed;

/// How long each round waits for answers. The first sends every probe, and each later one only
/// those that still differ, so a busy machine costs time and not a false failure.
const PATIENCE: [Duration; 5] = [
    Duration::from_millis(40),
    Duration::from_millis(100),
    Duration::from_millis(400),
    Duration::from_secs(2),
    Duration::from_secs(5),
];

pub struct Difference {
    pub probe: Probe,
    pub reference: Option<Answer>,
    pub holdfast: Option<Answer>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = |answer: &Option<Answer>| match answer {
            Some(Answer { server, peer }) => format!("{server} saw {peer}"),
            None => "no answer".to_owned(),
        };
        let (reference, holdfast) = (words(&self.reference), words(&self.holdfast));
        write!(
            f,
            "{}: reference: {reference}; Holdfast: {holdfast}",
            self.probe
        )
    }
}

/// Stops at the first step that fails or leaves a difference, and describes it.
pub fn run(scenario: &Scenario, totals: &mut Totals) -> Result<(), String> {
    let mut reference = Testbed::start(scenario, Plugins::Reference);
    let mut holdfast = Testbed::start(scenario, Plugins::Ours);
    let mut state = State::new(scenario);
    for (number, step) in (1..).zip(&scenario.steps) {
        if let Err(error) = reference.take(step)
            && !is_del_of_lost_chain(step, &state, &error)
        {
            return Err(format!("step {number} failed with the reference: {error}"));
        }
        if let Err(error) = holdfast.take(step) {
            return Err(format!("step {number} failed with Holdfast: {error}"));
        }
        state.take(step);
        totals.steps += 1;
        let differences = differences(
            [&mut reference, &mut holdfast],
            &state,
            allowed::topic_of,
            totals,
        );
        if !differences.is_empty() {
            let lines: String = differences.iter().map(|d| format!("\n    {d}")).collect();
            return Err(format!("after step {number}:{lines}"));
        }
    }
    Ok(())
}

/// After a reload, older releases of bridge fail over the masquerade chain that they miss. That
/// is the last thing that DEL removes, so the scenario can go on.
fn is_del_of_lost_chain(step: &Step, state: &State, error: &CniError) -> bool {
    let Step::Del(workload) = step else {
        return false;
    };
    let container = state.container(&workload.name);
    container.is_some_and(|c| c.lost_iptables) && error.mentions("-D POSTROUTING")
}

/// The differences that last, and for which there is no `excuse`.
pub fn differences(
    [reference, holdfast]: [&mut Testbed; 2],
    state: &State,
    excuse: fn(&Difference, &State) -> Option<&'static str>,
    totals: &mut Totals,
) -> Vec<Difference> {
    let mut probes = probes::all(state);
    totals.probes += probes.len() as u64;
    let mut unexplained = Vec::new();
    for patience in PATIENCE {
        unexplained.clear();
        let expected = reference.ask(&probes, patience);
        let found = holdfast.ask(&probes, patience);
        for (probe, (reference, holdfast)) in zip(probes, zip(expected, found)) {
            if reference == holdfast {
                match reference {
                    Some(_) => totals.answered += 1,
                    None => totals.unanswered += 1,
                }
                continue;
            }
            let difference = Difference {
                probe,
                reference,
                holdfast,
            };
            match excuse(&difference, state) {
                Some(topic) => *totals.allowed.entry(topic).or_default() += 1,
                None => unexplained.push(difference),
            }
        }
        probes = unexplained.iter().map(|d| d.probe.clone()).collect();
        totals.repeated += probes.len() as u64;
    }
    unexplained
}
