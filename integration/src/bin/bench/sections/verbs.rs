//! ADD, CHECK and DEL of a container with one port.

use std::fmt::Display;

use anyhow::Result;

use crate::contender::Contender;
use crate::list::List;
use crate::report::{Goal, Measured, Table};
use crate::rounds::{Life, VERBS, in_turn};
use crate::stage::Stage;
use crate::{Run, plot};

pub fn measure(run: &mut Run) -> Result<()> {
    let contenders = run.contenders.clone();
    let stages = contenders.iter().copied().map(Stage::new);
    let mut stages = stages.collect::<Result<Vec<_>>>()?;
    run.settle();
    let lives = in_turn(&mut stages, run.options.rounds)?;

    tabulate(run, "One container with one port", &contenders, &lives);
    break_down(run, "one port", &lives[0]);
    run.report.plot(plot::draw(&contenders, &lives));
    compare(run, List::Nomad, &contenders, &lives, wanted_leads);
    let add = &lives[0][0].chain;
    let spread = Measured::Ratio(add.p99() / add.median());
    (run.report).target("ADD: p99 against the median", spread, Goal::AtMost(2.0));
    Ok(())
}

/// Holds Holdfast's speed, whose life is the first, against each peer's.
pub fn compare(
    run: &mut Run,
    case: impl Display,
    contenders: &[Contender],
    lives: &[Life],
    wanted_leads: impl Fn(Contender) -> [Option<f64>; 3],
) {
    for (step, verb) in VERBS.into_iter().enumerate() {
        for (&peer, life) in contenders.iter().zip(lives).skip(1) {
            if let Some(lead) = wanted_leads(peer)[step] {
                let ratio = life[step].chain.median() / lives[0][step].chain.median();
                let work = format!("{case}, {}: speed against {peer}", verb.name());
                run.report
                    .target(work, Measured::Ratio(ratio), Goal::AtLeast(lead));
            }
        }
    }
}

/// How many times faster than `peer` each verb should be.
fn wanted_leads(peer: Contender) -> [Option<f64>; 3] {
    match peer {
        Contender::Holdfast => [None; 3],
        Contender::Baseline => [1.7, 1.7, 1.6].map(Some),
        Contender::Netavark => [Some(4.0), None, Some(1.5)],
        Contender::ReferenceIptables | Contender::ReferenceNftables => [12.0, 10.0, 35.0].map(Some),
    }
}

/// Adds a table with a row for each life.
pub fn tabulate(run: &mut Run, work: &str, labels: &[impl Display], lives: &[Life]) {
    let samples = lives[0][0].chain.len();
    let caption = format!("{work}, in ms: median (p99) of {samples}.");
    let mut table = Table::new(caption, &["", "ADD", "CHECK", "DEL"]);
    for (label, life) in labels.iter().zip(lives) {
        table.row(label, life.iter().map(|times| times.chain.summary()));
    }
    run.report.table(table);
}

/// Adds a table with a row for each plugin, if that was asked for.
pub fn break_down(run: &mut Run, case: &str, life: &Life) {
    if run.options.breakdown {
        let caption = format!("Holdfast's plugins with {case}, in ms: median (p99).");
        let mut table = Table::new(caption, &["", "ADD", "CHECK", "DEL"]);
        for plugin in life[0].plugins.keys() {
            let cells = life.iter().map(|times| times.plugins[plugin].summary());
            table.row(plugin, cells);
        }
        run.report.table(table);
    }
}
