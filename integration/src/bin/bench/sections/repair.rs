//! `holdfast repair` of a crowded host after a flush.

use anyhow::Result;
use holdfast_integration::SERVED_PORT;

use super::commands::cost_of;
use crate::Run;
use crate::contender::Contender::Holdfast;
use crate::report::{Goal, Measured, Table};
use crate::rounds::in_turn;
use crate::samples::{Samples, grouped};
use crate::stage::Stage;

/// Probing every container would overflow the machine's neighbour table at its default size.
const PROBED: usize = 20;

pub fn measure(run: &mut Run) -> Result<()> {
    let containers = run.options.containers;
    let crowded = Stage::with_residents(Holdfast, containers)?;
    let spacing = crowded.residents.len().div_ceil(PROBED);
    let mut probed = Vec::new();
    for (name, port) in crowded.residents.iter().rev().step_by(spacing) {
        let node = crowded.host.node_at(name, format!("/run/netns/{name}"))?;
        node.serve(SERVED_PORT);
        probed.push((node, *port));
    }

    let mut repairs = Samples::default();
    for _ in 0..run.share_of_rounds(20) {
        crowded.host.flush_firewall();
        for (_, port) in &probed {
            crowded.assert_closed(*port);
        }
        run.settle();
        repairs.push_time(
            cost_of(
                &crowded.host,
                "repair",
                &format!("repaired {containers} of"),
            )?
            .elapsed,
        );
        for (node, port) in &probed {
            crowded.assert_open(*port, node.name());
        }
    }
    let lives = in_turn(&mut [Stage::new(Holdfast)?], run.share_of_rounds(5))?;
    let adds = &lives[0][0].chain;

    let work = format!("`holdfast repair` of {} containers", grouped(containers));
    let caption = "Repair after a flush, in ms: median (p99).";
    let mut table = Table::new(caption, &["", "Time", "Samples"]);
    for (label, samples) in [(&*work, &repairs), ("one ADD on an empty host", adds)] {
        table.row(label, [samples.summary(), samples.len().to_string()]);
    }
    run.report.table(table);
    let allowed = containers.div_ceil(10);
    let ratio = Measured::Ratio(repairs.median() / (adds.median() * f64::from(allowed)));
    let work = format!("{work}: time against {allowed} single ADDs");
    run.report.target(work, ratio, Goal::Under(1.0));
    Ok(())
}
