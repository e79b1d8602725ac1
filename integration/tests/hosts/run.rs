//! Runs many seeds side by side, goes on past those that fail, and reports.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, mpsc};
use std::time::Instant;
use std::{fmt, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::allowed;
use crate::scenario::Scenario;

/// A host spends much of its time waiting. More would overflow the kernel's neighbour table,
/// which all namespaces share.
const WORKERS: usize = 6;
const PROGRESS_EVERY: u64 = 50;

#[derive(Default)]
pub struct Report {
    pub totals: Totals,
    /// The seeds that failed.
    pub failures: Vec<u64>,
}

impl Report {
    pub fn failing_seeds(&self) -> String {
        format!("{} seeds failed: {:?}", self.failures.len(), self.failures)
    }
}

/// Runs one scenario, and describes what went wrong.
pub type Trial = fn(&Scenario, &mut Totals) -> Result<(), String>;

pub fn all(seeds: Range<u64>, trial: Trial) -> Report {
    allow_many_sockets();
    let started = Instant::now();
    let queue = &Mutex::new(seeds.clone());
    let (sender, outcomes) = mpsc::channel();
    let mut report = Report::default();
    thread::scope(|scope| {
        for sender in vec![sender; WORKERS] {
            scope.spawn(move || {
                let next = || queue.lock().unwrap().next();
                while let Some(seed) = next() {
                    sender.send((seed, one(seed, trial))).unwrap();
                }
            });
        }
        for (seed, (totals, outcome)) in outcomes {
            report.totals.add(totals);
            if let Err(failure) = outcome {
                say(&describe(seed, &failure));
                report.failures.push(seed);
            }
            let (done, failed) = (report.totals.hosts, report.failures.len());
            if done % PROGRESS_EVERY == 0 {
                let (wanted, elapsed) = (seeds.end - seeds.start, started.elapsed());
                say(&format!(
                    "{done} of {wanted} hosts in {elapsed:.0?}, {failed} failed"
                ));
            }
        }
    });
    report.failures.sort_unstable();
    say(&format!("In {:.0?}: {}", started.elapsed(), report.totals));
    report
}

fn one(seed: u64, trial: Trial) -> (Totals, Result<(), String>) {
    let scenario = Scenario::from_seed(seed);
    let mut totals = Totals {
        hosts: 1,
        ..Totals::default()
    };
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| trial(&scenario, &mut totals)));
    let outcome = outcome.unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map_or("", String::as_str);
        Err(format!("panicked: {message}"))
    });
    (totals, outcome)
}

fn describe(seed: u64, failure: &str) -> String {
    format!(
        "Seed {seed} failed.\n{}  {failure}\n  Replay it with: HOLDFAST_SEED={seed} \
         HOLDFAST_HOSTS=1 cargo test --package holdfast-integration --test hosts\n",
        Scenario::from_seed(seed)
    )
}

/// libtest captures `eprintln!` until the test ends, but not the stream itself.
fn say(text: &str) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Each worker has several hundred open at once, and the usual soft limit is 1,024.
fn allow_many_sockets() {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).expect("reading the limit on files");
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).expect("raising the limit on files");
}

#[derive(Default)]
pub struct Totals {
    pub hosts: u64,
    pub steps: u64,
    pub probes: u64,
    /// Probes with the same answer on both hosts.
    pub answered: u64,
    /// Probes with no answer on either.
    pub unanswered: u64,
    /// How often a probe differed in one round, without an explanation.
    pub repeated: u64,
    /// How many differences each topic explained.
    pub allowed: BTreeMap<&'static str, u64>,
}

impl Totals {
    fn add(&mut self, other: Self) {
        self.hosts += other.hosts;
        self.steps += other.steps;
        self.probes += other.probes;
        self.answered += other.answered;
        self.unanswered += other.unanswered;
        self.repeated += other.repeated;
        for (topic, count) in other.allowed {
            *self.allowed.entry(topic).or_default() += count;
        }
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            hosts,
            steps,
            probes,
            ..
        } = self;
        writeln!(f, "{hosts} hosts, {steps} steps, {probes} probes")?;
        writeln!(f, "{:>9} answered alike", self.answered)?;
        writeln!(f, "{:>9} unanswered on both", self.unanswered)?;
        for allowed::Allowed { topic, .. } in allowed::ALL {
            let count = self.allowed.get(topic).unwrap_or(&0);
            writeln!(f, "{count:>9} allowed: {topic}")?;
        }
        write!(f, "{:>9} sent again", self.repeated)
    }
}
