//! Many ADDs at once, then as many DELs.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use holdfast_integration::{CniError, Verb};

use crate::contender::Contender;
use crate::report::{Goal, Measured, Table};
use crate::samples::Samples;
use crate::stage::{Guest, Stage};
use crate::{Run, runner};

const VERBS_AND_LEADS: [(Verb, f64); 2] = [(Verb::Add, 10.0), (Verb::Del, 5.0)];

pub fn measure(run: &mut Run) -> Result<()> {
    let size = run.options.burst;
    let caption = format!("{size} calls at once, in ms until the last returns: median (p99).");
    let mut table = Table::new(caption, &["", "ADD", "DEL", "Samples"]);
    let mut row = |contender: Contender, [add, del]: &[Samples; 2]| {
        let cells = [add.summary(), del.summary(), add.len().to_string()];
        table.row(contender, cells);
    };

    let ours = bursts(run, Contender::Holdfast, run.share_of_rounds(20))?;
    row(Contender::Holdfast, &ours);
    for peer in run.references() {
        let theirs = bursts(run, peer, 1)?;
        row(peer, &theirs);
        for (step, (verb, lead)) in VERBS_AND_LEADS.into_iter().enumerate() {
            let work = format!("{size} {}s at once: speed against {peer}", verb.name());
            let ratio = Measured::Ratio(theirs[step].median() / ours[step].median());
            run.report.target(work, ratio, Goal::AtLeast(lead));
        }
    }
    run.report.table(table);
    Ok(())
}

fn bursts(run: &mut Run, contender: Contender, rounds: u16) -> Result<[Samples; 2]> {
    let mut stage = Stage::new(contender)?;
    let mut samples = <[Samples; 2]>::default();
    for _ in 0..rounds {
        let mut guests: Vec<_> = (0..run.options.burst).map(|_| stage.guest()).collect();
        for ((verb, _), samples) in VERBS_AND_LEADS.into_iter().zip(&mut samples) {
            run.settle();
            let (time, outcomes) = at_once(&stage, verb, &mut guests);
            samples.push_time(time);
            for (guest, outcome) in guests.iter().zip(outcomes) {
                let what = format!("{} of {contender}", verb.name());
                if outcome.is_err() && contender.is_reference() {
                    // Its calls race with each other. That should not end the run.
                    let note = format!("Among calls at once, at least one {what} failed.");
                    run.report.note(note);
                } else {
                    outcome.context(what)?;
                    stage.assert_effect(verb, guest);
                }
            }
        }
        for guest in guests {
            guest.container.destroy_without_waiting();
        }
    }
    Ok(samples)
}

/// The time from the start of the first chain to the end of the last.
fn at_once(
    stage: &Stage,
    verb: Verb,
    guests: &mut [Guest],
) -> (Duration, Vec<Result<(), CniError>>) {
    let gate = &Barrier::new(guests.len());
    let (spans, outcomes): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let threads = guests.iter_mut().map(|guest| {
            scope.spawn(move || {
                gate.wait();
                let start = Instant::now();
                let outcome = stage.run(verb, guest, runner::plainly);
                (start..Instant::now(), outcome)
            })
        });
        let threads: Vec<_> = threads.collect();
        threads.into_iter().map(|t| t.join().unwrap()).unzip()
    });
    let first = spans.iter().map(|span| span.start).min().expect("a guest");
    let last = spans.iter().map(|span| span.end).max().expect("a guest");
    (last - first, outcomes)
}
