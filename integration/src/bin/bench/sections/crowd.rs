//! Each verb among many containers, and among many foreign rules.

use anyhow::Result;

use super::verbs::{break_down, compare, tabulate};
use crate::Run;
use crate::contender::Contender::Holdfast;
use crate::report::{Goal, Measured};
use crate::rounds::{VERBS, in_turn};
use crate::samples::grouped;
use crate::stage::Stage;

pub fn measure(run: &mut Run) -> Result<()> {
    ours(run)?;
    beside_peers(run, run.options.crowded_peers)
}

fn ours(run: &mut Run) -> Result<()> {
    let (containers, rules) = (run.options.containers, run.options.rules);
    let cases = [
        "an empty host".to_owned(),
        format!("{} containers", grouped(containers)),
        format!("{} foreign NAT rules", grouped(rules)),
    ];
    let mut stages = [
        Stage::new(Holdfast)?,
        Stage::with_residents(Holdfast, containers)?,
        Stage::new(Holdfast)?,
    ];
    stages[2].host.add_foreign_nat_rules(rules);
    run.settle();
    let lives = in_turn(&mut stages, run.share_of_rounds(2))?;

    tabulate(run, "Holdfast on a busy host", &cases, &lives);
    let limits = [[2.0, 1.5, 1.5], [1.5; 3]];
    for ((case, life), limits) in cases.iter().zip(&lives).skip(1).zip(limits) {
        break_down(run, case, life);
        for (step, verb) in VERBS.iter().enumerate() {
            let (busy, empty) = (&life[step], &lives[0][step]);
            let work = format!("{} with {case}: time against an empty host", verb.name());
            let ratio = Measured::Ratio(busy.chain.median() / empty.chain.median());
            run.report.target(work, ratio, Goal::AtMost(limits[step]));
        }
    }
    Ok(())
}

fn beside_peers(run: &mut Run, containers: u16) -> Result<()> {
    let contenders = run.ours_and_references();
    let fill = |&contender| Stage::with_residents(contender, containers);
    let mut stages = contenders.iter().map(fill).collect::<Result<Vec<_>>>()?;
    run.settle();
    let lives = in_turn(&mut stages, run.share_of_rounds(5))?;
    let work = format!("One container among {}", grouped(containers));
    tabulate(run, &work, &contenders, &lives);
    let leads = [20.0, 10.0, 20.0].map(Some);
    compare(run, work, &contenders, &lives, |_| leads);
    Ok(())
}
