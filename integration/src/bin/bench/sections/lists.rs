//! The same three verbs on other chains than Nomad's own.

use anyhow::Result;

use super::verbs::{compare, tabulate};
use crate::Run;
use crate::list::List;
use crate::rounds::in_turn;
use crate::stage::Stage;

/// How many times faster than the reference each verb should be.
const WANTED_LEADS: [(List, [f64; 3]); 5] = [
    (List::NomadInCheckpoint, [20.0, 25.0, 55.0]),
    (List::Kind, [12.0, 8.0, 12.0]),
    (List::K3s, [12.0, 8.0, 12.0]),
    (List::Bridge, [3.0, 6.0, 10.0]),
    (List::Macvlan, [3.0, 6.0, 10.0]),
];

pub fn measure(run: &mut Run) -> Result<()> {
    let contenders = run.ours_and_references();
    for (list, leads) in WANTED_LEADS {
        let stages = contenders.iter().map(|&one| Stage::on(list, one, 1));
        let mut stages = stages.collect::<Result<Vec<_>>>()?;
        run.settle();
        let lives = in_turn(&mut stages, run.share_of_rounds(2))?;
        tabulate(run, &list.to_string(), &contenders, &lives);
        compare(run, list, &contenders, &lives, |_| leads.map(Some));
    }
    Ok(())
}
