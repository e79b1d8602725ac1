//! One seed's run, from a host with no container to a host with none, and its report.

use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result};
use holdfast_integration::{Attachment, Host};

use crate::audit::Tally;
use crate::firewall::{self, Reloads};
use crate::history::History;
use crate::identity::Identity;
use crate::random::Random;
use crate::round::{self, Hazards};
use crate::{ending, watch};

/// The host's log goes on from seed to seed. This is about one seed's share.
const REPORTED_EVENTS: usize = 400;

/// What brings the host back after a round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Healer {
    Repair,
    /// Nothing but `watch` ever repairs.
    Watch,
}

impl Healer {
    pub const ALL: [Self; 2] = [Self::Repair, Self::Watch];
}

/// What the runtimes and the operator share.
pub struct Soak<'a> {
    pub host: &'a Host,
    pub healer: Healer,
    pub identities: Vec<Mutex<Identity>>,
    /// Every attachment that there can be, for GC's lists.
    pub known: Vec<Attachment>,
    pub reloads: Reloads,
    pub history: History,
    seed: u64,
}

impl<'a> Soak<'a> {
    pub fn new(host: &'a Host, healer: Healer, seed: u64) -> Self {
        let identities = Identity::all();
        let known = identities.iter().flat_map(|one| one.attachments.clone());
        Self {
            host,
            healer,
            known: known.collect(),
            identities: identities.into_iter().map(Mutex::new).collect(),
            reloads: Reloads::default(),
            history: History::new(),
            seed,
        }
    }

    pub fn run(self, tally: &mut Tally) -> Result<()> {
        self.run_rounds(tally).inspect_err(|fault| {
            // Also first, for logs that are cut short.
            println!("--- seed {}: {fault:#}", self.seed);
            self.report();
        })
    }

    fn run_rounds(&self, tally: &mut Tally) -> Result<()> {
        // Or the tests would all make the same choices, and a short run would try few.
        let test = crc32c::crc32c(test_name().as_bytes());
        let mut random = Random::new(self.seed ^ (u64::from(test) << 32));
        // So that there is always a ruleset to restore, and none of an earlier seed's.
        firewall::save(self.host);
        for hazards in Hazards::draw(&mut random) {
            round::run(self, hazards, &mut random, tally)
                .with_context(|| format!("{hazards:?}"))?;
        }
        ending::run(self, random).context("at the end")
    }

    fn report(&self) {
        println!("--- history\n{}", self.history.listing());
        for script in [
            format!("holdfast log | tail -n {REPORTED_EVENTS}"),
            format!("touch {0}; tail -n 40 {0}", watch::LOG),
            "holdfast ls".to_owned(),
        ] {
            let output = self.host.try_sh(&format!("exec 2>&1; {script}"));
            println!("--- {script}\n{}", String::from_utf8_lossy(&output.stdout));
        }
        let (seed, test) = (self.seed, test_name());
        println!(
            "To try again: HOLDFAST_SEED={seed} HOLDFAST_SOAK_SECONDS=0 \
             cargo test --package holdfast-integration --test soak {test}"
        );
    }
}

impl Drop for Soak<'_> {
    /// The harness panics where the soak would return a fault.
    fn drop(&mut self) {
        if thread::panicking() {
            self.report();
        }
    }
}

fn test_name() -> String {
    thread::current().name().unwrap_or_default().to_owned()
}
