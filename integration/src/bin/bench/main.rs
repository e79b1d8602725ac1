//! Holdfast beside the reference plugins and netavark. docs/performance.md has the method.

mod contender;
mod list;
mod machine;
mod netavark;
mod plot;
mod report;
mod rounds;
mod runner;
mod samples;
mod sections;
mod stage;

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};
use holdfast_integration::tools::workspace;

use contender::Contender;
use report::Report;
use sections::Section;

/// Measures Holdfast beside the reference plugins and netavark.
#[derive(Parser)]
struct Options {
    /// The sections to run [default: all]
    sections: Vec<Section>,
    /// Samples of each verb. Slower work gets a share of these
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u16).range(1..=5000))]
    rounds: u16,
    /// Containers on a crowded host
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u16).range(2..=1020))]
    containers: u16,
    /// Foreign NAT rules
    #[arg(long, default_value_t = 50_000)]
    rules: u16,
    /// Calls at once
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u16).range(1..=1000))]
    burst: u16,
    /// Ports in one ADD. Holdfast also gets ten times as many
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u16).range(1..=2000))]
    ports: u16,
    /// Seconds after which the reference's ADD of many ports is stopped
    #[arg(long, default_value_t = 30)]
    cap: u64,
    /// Connections in one sample of the connection rate
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u16).range(1..))]
    connections: u16,
    /// Seconds to wait, at most, for the processors to fall idle before a section's samples
    #[arg(long, default_value_t = 15)]
    settle: u64,
    /// Containers on a crowded host whose verbs are held against the reference's
    #[arg(long, value_name = "CONTAINERS", default_value_t = 250, value_parser = value_parser!(u16).range(1..=1020))]
    crowded_peers: u16,
    /// Leave out the peers
    #[arg(long)]
    alone: bool,
    /// Show each plugin's share of Holdfast's time
    #[arg(long)]
    breakdown: bool,
    /// Write the results into docs/performance.md and its plot
    #[arg(long, conflicts_with_all = ["sections", "alone"])]
    publish: bool,
}

/// What every section is given.
struct Run {
    options: Options,
    /// Holdfast, then its peers.
    contenders: Vec<Contender>,
    report: Report,
}

impl Run {
    /// One `nth` of the rounds, for work that is slow or steady.
    fn share_of_rounds(&self, nth: u16) -> u16 {
        self.options.rounds.div_ceil(nth)
    }

    fn references(&self) -> Vec<Contender> {
        let all = self.contenders.iter().copied();
        all.filter(|contender| contender.is_reference()).collect()
    }

    fn ours_and_references(&self) -> Vec<Contender> {
        [vec![Contender::Holdfast], self.references()].concat()
    }

    /// Waits out what the kernel still has to do for the hosts that were made or dropped.
    fn settle(&mut self) {
        if !machine::falls_idle(Duration::from_secs(self.options.settle)) {
            self.report
                .note("The machine was busy with other work during this run.");
        }
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let contenders = Contender::field(options.alone)?;
    let mut run = Run {
        report: Report::new(machine::describe(&contenders)?),
        options,
        contenders,
    };

    let directory = workspace().join("target/bench");
    fs::create_dir_all(&directory)?;
    for section in Section::value_variants() {
        if run.options.sections.is_empty() || run.options.sections.contains(section) {
            let start = Instant::now();
            section.measure(&mut run)?;
            eprintln!("{section:?} took {:.0?}", start.elapsed());
            run.report.save(&directory)?;
        }
    }
    println!("{}", run.report.markdown());
    if run.options.publish {
        run.report.publish(&workspace().join("docs"))?;
    }
    Ok(())
}
