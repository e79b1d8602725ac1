//! Each section measures one kind of work, and holds it against its targets.

mod burst;
mod commands;
mod crowd;
mod floor;
mod footprint;
mod lists;
mod ports;
mod repair;
mod traffic;
mod verbs;

use anyhow::Result;
use clap::ValueEnum;

use crate::Run;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Section {
    /// ADD, CHECK and DEL of a container with one port
    Verbs,
    /// The same plugins, started only to print their versions
    Floor,
    /// ADD, CHECK and DEL inside `checkpoint`, and on other lists
    Lists,
    /// The same among many containers, and among many foreign rules
    Crowd,
    /// Many ADDs at once, then as many DELs
    Burst,
    /// One container with many ports
    Ports,
    /// `holdfast repair` of many containers after a flush
    Repair,
    /// The other commands that cover a whole host
    Commands,
    /// Peak memory, and the size of the binaries
    Footprint,
    /// New connections a second, and throughput
    // Last, since its tracked flows stay for a while in a table that all hosts share.
    Traffic,
}

impl Section {
    pub fn measure(self, run: &mut Run) -> Result<()> {
        match self {
            Self::Verbs => verbs::measure(run),
            Self::Floor => floor::measure(run),
            Self::Lists => lists::measure(run),
            Self::Crowd => crowd::measure(run),
            Self::Burst => burst::measure(run),
            Self::Ports => ports::measure(run),
            Self::Repair => repair::measure(run),
            Self::Commands => commands::measure(run),
            Self::Footprint => footprint::measure(run),
            Self::Traffic => traffic::measure(run),
        }
    }
}
