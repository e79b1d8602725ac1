//! One seed's run, from a host with no container to a host with none, and its report.

use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use holdfast_integration::{Attachment, Host};

use crate::audit::Tally;
use crate::firewall::{self, Reloads};
use crate::history::History;
use crate::identity::Identity;
use crate::owners::Owners;
use crate::random::Random;
use crate::round::{self, Hazards};
use crate::{ending, foreign, lists, watch};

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
    pub host: &'a mut Host,
    pub healer: Healer,
    pub identities: Vec<Mutex<Identity>>,
    /// Every attachment that there can be, for GC's lists.
    pub known: Vec<Attachment>,
    /// `None` while the host is off, and at the end.
    pub owners: Option<Owners>,
    pub reloads: Reloads,
    pub history: History,
    seed: u64,
}

impl<'a> Soak<'a> {
    pub fn new(host: &'a mut Host, healer: Healer, seed: u64) -> Self {
        let identities = Identity::all();
        let known = identities.iter().flat_map(|one| one.attachments.clone());
        Self {
            owners: Some(Owners::start(host)),
            host,
            healer,
            known: known.collect(),
            identities: identities.into_iter().map(Mutex::new).collect(),
            reloads: Reloads::default(),
            history: History::new(),
            seed,
        }
    }

    pub fn run(mut self, tally: &mut Tally) -> Result<()> {
        let outcome = self.run_rounds(tally);
        outcome.inspect_err(|fault| {
            // Also first, for logs that are cut short.
            println!("--- seed {}: {fault:#}", self.seed);
            self.report();
        })
    }

    fn run_rounds(&mut self, tally: &mut Tally) -> Result<()> {
        // Or the tests would all make the same choices, and a short run would try few.
        let test = crc32c::crc32c(test_name().as_bytes());
        let mut random = Random::new(self.seed ^ (u64::from(test) << 32));
        // So that there is always a ruleset to restore, and none of an earlier seed's.
        firewall::save(self.host);
        let reboots_before = 1 + random.below(2);
        for (number, hazards) in Hazards::draw(&mut random).into_iter().enumerate() {
            if number == reboots_before {
                self.reboot();
            } else if let Some(owners) = self.owners.take() {
                self.owners = Some(owners.restart_the_meshed(self.host)?);
            }
            round::run(self, hazards, &mut random, tally)
                .with_context(|| format!("{hazards:?}"))?;
        }
        self.owners
            .take()
            .map_or(Ok(()), |owners| owners.stop(self.host))?;
        ending::run(self, random).context("at the end")
    }

    /// The saved ruleset is then the last boot's.
    fn reboot(&mut self) {
        let start = Instant::now();
        self.owners = None;
        self.identities
            .iter_mut()
            .for_each(|one| one.get_mut().unwrap().destroy());
        self.host.reboot();
        prepare_boot(self.host);
        self.owners = Some(Owners::start(self.host));
        self.history.note(start, "reboot");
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

pub fn prepare_boot(host: &Host) {
    foreign::install(host);
    lists::prepare(host);
    firewall::load_own_rules(host);
}

fn test_name() -> String {
    thread::current().name().unwrap_or_default().to_owned()
}
