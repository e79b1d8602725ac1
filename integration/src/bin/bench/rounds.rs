//! Samples of ADD, CHECK and DEL, taken on several hosts in turn.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_integration::Verb;

use crate::samples::Samples;
use crate::stage::{Guest, Laps, Stage};

pub const VERBS: [Verb; 3] = [Verb::Add, Verb::Check, Verb::Del];

/// Comes before every sample, so that none pays for the grace periods of the one before.
pub const PAUSE: Duration = Duration::from_millis(50);

/// One host's samples of one verb, in milliseconds.
#[derive(Default)]
pub struct Times {
    pub chain: Samples,
    pub plugins: BTreeMap<String, Samples>,
}

/// In the order of [`VERBS`].
pub type Life = [Times; 3];

impl Times {
    fn push(&mut self, laps: Laps) {
        self.chain.push_time(laps.iter().map(|(_, lap)| lap).sum());
        for (plugin, lap) in laps {
            self.plugins.entry(plugin).or_default().push_time(lap);
        }
    }
}

/// Takes a container with one port through its life on each stage, `rounds` times.
pub fn in_turn(stages: &mut [Stage], rounds: u16) -> Result<Vec<Life>> {
    in_turn_with(stages, rounds, |_, stage| stage.guest())
}

/// `invite` makes the guest for the stage at an index.
pub fn in_turn_with(
    stages: &mut [Stage],
    rounds: u16,
    invite: impl Fn(usize, &mut Stage) -> Guest,
) -> Result<Vec<Life>> {
    let mut lives: Vec<Life> = stages.iter().map(|_| Life::default()).collect();
    for round in 0..usize::from(rounds) {
        let invited = stages.iter_mut().enumerate();
        let mut guests: Vec<_> = invited.map(|(index, stage)| invite(index, stage)).collect();
        // The last round's namespaces take longer to go than a link does.
        sleep(PAUSE);
        for (step, verb) in VERBS.into_iter().enumerate() {
            for turn in 0..stages.len() {
                let index = (round + turn) % stages.len();
                let stage = &stages[index];
                if verb != Verb::Check || stage.contender.has_check() {
                    sleep(PAUSE);
                    let laps = stage.time(verb, &mut guests[index]);
                    let what = || format!("{} of {}", verb.name(), stage.contender);
                    lives[index][step].push(laps.with_context(what)?);
                }
            }
        }
        for guest in guests {
            guest.container.destroy_without_waiting();
        }
    }
    Ok(lives)
}
