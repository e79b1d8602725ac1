//! Each plugin's peak memory, and its size on disk.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use holdfast_integration::{CNI_PATH, Call, CniResult};

use crate::contender::Contender;
use crate::report::{Goal, Measured, Table};
use crate::rounds::VERBS;
use crate::samples::figure;
use crate::stage::Stage;
use crate::{Run, runner};

/// Megabytes, by plugin.
type Sizes = BTreeMap<String, f64>;

struct Footprint {
    memory: Sizes,
    disk: Sizes,
}

/// Nomad's five, and `checkpoint`.
const MEASURED: [&str; 6] = [
    "bridge",
    "checkpoint",
    "firewall",
    "host-local",
    "loopback",
    "portmap",
];

pub fn measure(run: &mut Run) -> Result<()> {
    let ours = Footprint::of(Contender::Holdfast)?;
    let theirs = run.references().first().copied().map(Footprint::of);
    let theirs = theirs.transpose()?;

    let mut header = vec!["", "Peak memory", "Size"];
    let mut columns = vec![&ours.memory, &ours.disk];
    if let Some(theirs) = &theirs {
        header.extend(["Reference's peak memory", "Reference's size"]);
        columns.extend([&theirs.memory, &theirs.disk]);
    }
    let mut table = Table::new("Memory and disk, in MB.", &header);
    for plugin in MEASURED {
        let cell = |sizes: &&Sizes| sizes.get(plugin).copied().map_or("none".into(), figure);
        table.row(plugin, columns.iter().map(cell));
    }
    run.report.table(table);

    let peak = Measured::Megabytes(ours.memory.values().copied().fold(0.0, f64::max));
    run.report
        .target("Peak memory of a plugin", peak, Goal::Under(5.0));
    if let Some(theirs) = theirs {
        let shares = (theirs.disk.iter()).map(|(plugin, size)| (plugin, ours.disk[plugin] / size));
        if let Some((plugin, share)) = shares.max_by(|a, b| a.1.total_cmp(&b.1)) {
            let work = format!("Size against the reference's, at its worst ({plugin})");
            (run.report).target(work, Measured::Ratio(share), Goal::Under(1.0));
        }
    }
    Ok(())
}

impl Footprint {
    fn of(contender: Contender) -> Result<Self> {
        let mut stage = Stage::new(contender)?;
        let mut memory = Sizes::new();
        let mut watched = |call: &Call, command| {
            let (output, bytes) = runner::with_peak_memory(call, command);
            let peak = memory.entry(call.plugin.clone()).or_default();
            *peak = peak.max(megabytes(bytes));
            output
        };

        let mut guest = stage.guest();
        if contender == Contender::Holdfast {
            guest.attachment.network = guest.attachment.network.with_checkpoint();
        }
        for verb in VERBS {
            stage.run(verb, &mut guest, &mut watched)?;
            stage.assert_effect(verb, &guest);
        }

        // host-local is not in the list, so it is called here as a foreign bridge would call it.
        let mut lease = stage.guest().attachment;
        for verb in VERBS {
            let mut call = stage.host.call("bridge", verb, &lease);
            call.plugin = "host-local".to_owned();
            let output = stage.host.enter(|| watched(&call, call.command()));
            let result = CniResult(call.interpret(&output)?);
            lease.result.get_or_insert(result);
        }

        let mut disk = Sizes::new();
        for plugin in memory.keys() {
            let path = format!("{CNI_PATH}/{plugin}");
            let file = stage.host.enter(|| fs::metadata(path))?;
            disk.insert(plugin.clone(), megabytes(file.len()));
        }
        Ok(Self { memory, disk })
    }
}

fn megabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e6
}
