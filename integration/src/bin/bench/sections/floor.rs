//! What it costs to start the plugins of Nomad's chain, when they have nothing to do.

use std::thread::sleep;
use std::time::Instant;

use anyhow::Result;
use holdfast_integration::{Host, Verb};
use serde_json::json;

use crate::report::Table;
use crate::rounds::PAUSE;
use crate::samples::Samples;
use crate::{Run, runner};

const PLUGINS: [&str; 4] = ["loopback", "bridge", "firewall", "portmap"];

pub fn measure(run: &mut Run) -> Result<()> {
    let rounds = run.options.rounds;
    let caption = format!("VERSION of the same four plugins, in ms: median (p99) of {rounds}.");
    let mut table = Table::new(caption, &["", "Time"]);
    for contender in run.ours_and_references().into_iter().take(2) {
        let host = contender.host()?;
        run.settle();
        let mut samples = Samples::default();
        for _ in 0..rounds {
            sleep(PAUSE);
            host.enter(|| sample(&host, &mut samples))?;
        }
        table.row(contender, [samples.summary()]);
    }
    run.report.table(table);
    Ok(())
}

fn sample(host: &Host, samples: &mut Samples) -> Result<()> {
    let mut laps = Vec::new();
    for plugin in PLUGINS {
        let call = host.plain_call(plugin, Verb::Version, &json!({}));
        let (command, start) = (call.command(), Instant::now());
        let output = runner::plainly(&call, command);
        laps.push(start.elapsed());
        call.interpret(&output)?;
    }
    samples.push_time(laps.into_iter().sum());
    Ok(())
}
