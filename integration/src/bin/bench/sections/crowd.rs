//! Each verb among many containers, and among many foreign rules.

use anyhow::Result;

use super::verbs::{break_down, tabulate};
use crate::Run;
use crate::contender::Contender::Holdfast;
use crate::report::{Goal, Measured};
use crate::rounds::{VERBS, in_turn};
use crate::samples::grouped;
use crate::stage::Stage;

pub fn measure(run: &mut Run) -> Result<()> {
    ours(run)?;
    match run.options.crowded_peers {
        Some(containers) => beside_peers(run, containers),
        None => Ok(()),
    }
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
    for (case, life) in cases.iter().zip(&lives).skip(1) {
        break_down(run, case, life);
        for ((verb, busy), empty) in VERBS.iter().zip(life).zip(&lives[0]) {
            let work = format!("{} with {case}: time against an empty host", verb.name());
            let ratio = Measured::Ratio(busy.chain.median() / empty.chain.median());
            run.report.target(work, ratio, Goal::AtMost(1.5));
        }
    }
    Ok(())
}

fn beside_peers(run: &mut Run, containers: u16) -> Result<()> {
    let contenders = run.contenders.clone();
    let fill = |&contender| Stage::with_residents(contender, containers);
    let mut stages = contenders.iter().map(fill).collect::<Result<Vec<_>>>()?;
    run.settle();
    let lives = in_turn(&mut stages, run.share_of_rounds(5))?;
    let work = format!("One container among {}", grouped(containers));
    tabulate(run, &work, &contenders, &lives);
    Ok(())
}
