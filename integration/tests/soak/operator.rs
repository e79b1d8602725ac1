//! An operator, who runs the command and reloads the firewall while the runtimes work.

use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use holdfast_integration::BIN_DIR;

use crate::firewall;
use crate::kill::{Fate, was_killed};
use crate::random::Random;
use crate::round::Hazards;
use crate::soak::{Healer, Soak};
use crate::watch::Watch;

pub struct Operator<'a> {
    pub soak: &'a Soak<'a>,
    pub hazards: Hazards,
    /// Where it does, hardly a dead attachment lasts until an ADD needs its address.
    pub runs_gc: bool,
    pub random: Random,
}

impl Operator<'_> {
    pub fn step(&mut self, watch: &mut Option<Watch>) -> Result<()> {
        thread::sleep(Duration::from_millis(self.random.below(40) as u64));
        let (soak, start) = (self.soak, Instant::now());
        let done = match self.random.below(100) {
            0..10 if self.hazards.reloads => {
                soak.reloads.flush(soak.host);
                "flush"
            }
            10..22 if self.hazards.reloads => {
                soak.reloads.restore(soak.host);
                "restore the saved ruleset"
            }
            22..30 => {
                firewall::save(soak.host);
                "save the ruleset"
            }
            30..34 if self.hazards.kills && watch.is_some() => {
                watch.take().map(Watch::kill).transpose()?;
                *watch = Some(Watch::start(soak.host));
                "kill and start watch"
            }
            34..60 if soak.healer == Healer::Repair => return self.run("repair"),
            60..85 if self.runs_gc => return self.run("gc"),
            85..88 => {
                soak.owners
                    .iter()
                    .for_each(|owners| owners.check(soak.host));
                "CHECK the owners"
            }
            _ => return Ok(()),
        };
        soak.history.note(start, done);
        Ok(())
    }

    fn run(&mut self, subcommand: &str) -> Result<()> {
        let fate = if self.hazards.kills && self.random.percent(25) {
            Fate::killed(&mut self.random)
        } else {
            Fate::Finishes
        };
        holdfast(self.soak, subcommand, fate)
    }
}

/// Runs the command. It may exit with 1, as when a call is at work or a claim waits: the audit
/// judges what it did.
pub fn holdfast(soak: &Soak, subcommand: &str, fate: Fate) -> Result<()> {
    let start = Instant::now();
    let mut command = soak.host.command(format!("{BIN_DIR}/holdfast"));
    command.arg(subcommand);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let output = fate.wait_for(subcommand.to_owned(), command.spawn()?);

    let printed = [&output.stdout[..], &output.stderr].concat();
    let printed = String::from_utf8_lossy(&printed);
    let printed = printed
        .lines()
        .map(str::trim)
        .collect::<Vec<_>>()
        .join("; ");
    let what = format!("holdfast {subcommand} ({})", output.status);
    soak.history.note(start, format!("{what}: {printed:.300}"));

    let has_ended_well = matches!(output.status.code(), Some(0 | 1)) || was_killed(&output);
    ensure!(has_ended_well, "{what} crashed: {printed}");
    Ok(())
}
