//! The same three verbs on other lists than Nomad's own.

use anyhow::Result;

use super::verbs::compare;
use crate::Run;
use crate::list::List;
use crate::report::Table;
use crate::rounds::in_turn;
use crate::samples::figure;
use crate::stage::Stage;

/// How many times faster than the reference each verb should be.
const WANTED_LEADS: [(List, [f64; 3]); 8] = [
    (List::NomadInCheckpoint, [20.0, 25.0, 55.0]),
    (List::Kind, [12.0, 8.0, 12.0]),
    (List::K3s, [12.0, 8.0, 12.0]),
    (List::Bridge, [3.0, 6.0, 10.0]),
    (List::Macvlan, [3.0, 6.0, 10.0]),
    (List::HostDevice, [1.0; 3]),
    (List::Tap, [1.0; 3]),
    (List::Dhcp, [1.0; 3]),
];

pub fn measure(run: &mut Run) -> Result<()> {
    let (mut contenders, rounds) = (run.ours_and_references(), run.share_of_rounds(2));
    contenders.truncate(2);
    let caption = format!(
        "Other lists, in ms: Holdfast's median of {rounds}, and the reference's in brackets."
    );
    let mut table = Table::new(caption, &["", "ADD", "CHECK", "DEL"]);
    for (list, leads) in WANTED_LEADS {
        // The host has one device to lend.
        let residents = (list != List::HostDevice).into();
        let stages = contenders
            .iter()
            .map(|&one| Stage::on(list, one, residents));
        let mut stages = stages.collect::<Result<Vec<_>>>()?;
        run.settle();
        let lives = in_turn(&mut stages, rounds)?;
        let cell = |step: usize| {
            let medians =
                Vec::from_iter(lives.iter().map(|life| figure(life[step].chain.median())));
            medians.get(1).map_or(medians[0].clone(), |theirs| {
                format!("{} ({theirs})", medians[0])
            })
        };
        table.row(list, (0..3).map(cell));
        compare(run, list, &contenders, &lives, |_| leads.map(Some));
    }
    run.report.table(table);
    Ok(())
}
