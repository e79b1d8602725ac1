//! One container with many ports.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use holdfast_integration::{Call, Verb};

use super::verbs::{break_down, tabulate};
use crate::contender::Contender::{self, Holdfast};
use crate::report::{Goal, Measured, Table};
use crate::rounds::in_turn_with;
use crate::samples::{figure, grouped};
use crate::stage::Stage;
use crate::{Run, runner};

/// Above the resident's port, and below the ephemeral ones.
fn ports(count: u16) -> Range<u16> {
    10_000..10_000 + count
}

pub fn measure(run: &mut Run) -> Result<()> {
    let counts = [run.options.ports, run.options.ports * 10];
    let cases = counts.map(|count| format!("{} ports", grouped(count)));
    let mut stages = [Stage::new(Holdfast)?, Stage::new(Holdfast)?];
    run.settle();
    let invite = |index: usize, stage: &mut Stage| stage.guest_with(ports(counts[index]));
    let lives = in_turn_with(&mut stages, run.share_of_rounds(20), invite)?;
    drop(stages);

    tabulate(run, "Holdfast with many ports", &cases, &lives);
    for (case, life) in cases.iter().zip(&lives) {
        break_down(run, case, life);
    }
    let [few, many] = [0, 1].map(|index| lives[index][0].chain.median());
    let work = format!("ADD with {}: time against {}", cases[1], cases[0]);
    run.report
        .target(work, Measured::Ratio(many / few), Goal::AtMost(12.0));
    if !run.options.alone {
        against_the_reference(run, &cases[0], few)?;
    }
    Ok(())
}

fn against_the_reference(run: &mut Run, case: &str, ours: f64) -> Result<()> {
    let caption = format!("The reference with {case}, in ms: one sample.");
    let mut table = Table::new(caption, &["", "ADD"]);
    let cap = Duration::from_secs(run.options.cap);
    for peer in run.references() {
        let time = capped_add(run, peer, cap)?;
        let theirs = time.unwrap_or(cap).as_secs_f64() * 1000.0;
        let (prefix, ratio) = match time {
            Some(_) => ("", Measured::Ratio(theirs / ours)),
            None => ("stopped at ", Measured::RatioAbove(theirs / ours)),
        };
        table.row(peer, [format!("{prefix}{}", figure(theirs))]);
        let work = format!("ADD with {case}: speed against {peer}");
        run.report.target(work, ratio, Goal::AtLeast(100.0));
    }
    run.report.table(table);
    Ok(())
}

/// `None` if the ADD had not finished within `cap`.
fn capped_add(run: &mut Run, peer: Contender, cap: Duration) -> Result<Option<Duration>> {
    let mut stage = Stage::new(peer)?;
    let mut guest = stage.guest_with(ports(run.options.ports));
    run.settle();
    let mut spent = Duration::ZERO;
    let outcome = stage.run(Verb::Add, &mut guest, |call: &Call, command| {
        let start = Instant::now();
        let output = runner::until(start + cap.saturating_sub(spent), call, command);
        spent += start.elapsed();
        output
    });
    if spent >= cap {
        return Ok(None);
    }
    outcome.with_context(|| format!("ADD of {peer}"))?;
    stage.assert_effect(Verb::Add, &guest);
    Ok(Some(spent))
}
