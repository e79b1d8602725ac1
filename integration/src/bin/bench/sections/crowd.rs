//! Each verb among many containers, and among many foreign rules.

use anyhow::Result;

use super::verbs::{break_down, compare, tabulate};
use crate::Run;
use crate::contender::Contender::Holdfast;
use crate::list::List;
use crate::report::{Goal, Measured};
use crate::rounds::{VERBS, in_turn};
use crate::samples::grouped;
use crate::stage::Stage;

pub fn measure(run: &mut Run) -> Result<()> {
    ours(run)?;
    beside_peers(run, run.options.crowded_peers)
}

fn ours(run: &mut Run) -> Result<()> {
    let (few, many, rules) = (
        run.options.crowded_peers,
        run.options.containers,
        run.options.rules,
    );
    let among = |count: u16| format!("{} containers", grouped(count));
    let on = |list, residents| Stage::on(list, Holdfast, residents);
    let with_rules = |list| on(list, 1).inspect(|stage| stage.host.add_foreign_nat_rules(rules));
    let foreign = format!("{} foreign NAT rules", grouped(rules));
    for list in [List::Nomad, List::NomadOnNftables] {
        // Each with the most that it should take, in times of an empty host's.
        let mut rows = vec![
            ("an empty host".to_owned(), on(list, 1)?, [1.0; 3]),
            (among(few), on(list, few)?, [1.6, 1.3, 1.5]),
            (among(many), on(list, many)?, [3.0, 1.5, 2.0]),
            (foreign.clone(), with_rules(list)?, [1.5; 3]),
        ];
        if list == List::Nomad {
            rows.push((
                "dual stack".to_owned(),
                on(List::NomadDualStack, 1)?,
                [1.4; 3],
            ));
        }
        let (cases, mut stages, limits): (Vec<_>, Vec<_>, Vec<_>) = rows.into_iter().collect();
        run.settle();
        let lives = in_turn(&mut stages, run.share_of_rounds(2))?;
        tabulate(run, &format!("{list}, on a busy host"), &cases, &lives);

        for ((case, life), limits) in cases.iter().zip(&lives).zip(limits).skip(1) {
            break_down(run, case, life);
            for (step, verb) in VERBS.iter().enumerate() {
                let (busy, empty) = (&life[step], &lives[0][step]);
                let work = format!(
                    "{list}, {} with {case}: time against an empty host",
                    verb.name()
                );
                let ratio = Measured::Ratio(busy.chain.median() / empty.chain.median());
                run.report.target(work, ratio, Goal::AtMost(limits[step]));
            }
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
