//! Repeats a trial, killing the plugins one step later each time, until they get to the end.

use std::fmt::Debug;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::process::Output;
use std::sync::Mutex;
use std::{env, thread};

use holdfast_integration::{Call, CniError};

use crate::tracer::{Syncs, Syscall, Verdict, trace};

/// A trial spends most of its time waiting for the kernel, so several share a core well.
const WORKERS: usize = 3;

/// The stride for each plugin's plain ADD and DEL.
pub const EVERY_POINT: usize = 1;
/// The stride for the other kills, and for power cuts.
pub const SAMPLE: usize = 5;

/// The stride that `HOLDFAST_SWEEP` gives every case, in place of its own.
fn asked_stride() -> Option<usize> {
    match env::var("HOLDFAST_SWEEP").unwrap_or_default().as_str() {
        "" => None,
        "full" => Some(EVERY_POINT),
        number => {
            let stride = number.parse::<NonZeroUsize>();
            Some(
                stride
                    .expect("\"full\" or a stride in HOLDFAST_SWEEP")
                    .get(),
            )
        }
    }
}

/// Whether `HOLDFAST_SWEEP` asks for everything that is otherwise thinned.
pub fn is_full() -> bool {
    asked_stride() == Some(EVERY_POINT)
}

/// `HOLDFAST_SEED`, by which a thinned run tries other points and histories.
pub fn seed() -> usize {
    env::var("HOLDFAST_SEED").map_or(0, |seed| seed.parse().expect("a number in HOLDFAST_SEED"))
}

/// Which changes are counted.
#[derive(Clone, Copy)]
pub enum Aim {
    All,
    /// Those of the rules.
    Rules,
    /// Those, and the one after each: every state that the rules pass through.
    AroundRules,
}

/// Kills a chain just before one of its changes, counted over all of its processes.
pub struct Axe {
    changes_left: usize,
    pub aim: Aim,
    follows_rules: bool,
    syncs: Syncs,
    /// The change that was prevented.
    struck: Option<String>,
}

impl Axe {
    pub fn before_change(index: usize) -> Self {
        Self {
            changes_left: index,
            aim: Aim::All,
            follows_rules: false,
            syncs: Syncs::Honoured,
            struck: None,
        }
    }

    pub fn never(syncs: Syncs) -> Self {
        Self {
            syncs,
            ..Self::before_change(usize::MAX)
        }
    }

    pub fn launch(&mut self, call: &Call) -> Output {
        trace(call, self.syncs, &mut |syscall: &Syscall| {
            let Some(change) = syscall.change().filter(|change| self.counts(change)) else {
                return Verdict::Run;
            };
            if self.changes_left > 0 {
                self.changes_left -= 1;
                return Verdict::Run;
            }
            self.struck = Some(format!("{}: {change}", syscall.program()));
            Verdict::Kill
        })
    }

    fn counts(&mut self, change: &str) -> bool {
        let is_of_rules = change.contains("nftables") || change.contains("an iptables table");
        let follows_rules = std::mem::replace(&mut self.follows_rules, is_of_rules);
        match self.aim {
            Aim::All => true,
            Aim::Rules => is_of_rules,
            Aim::AroundRules => is_of_rules || follows_rules,
        }
    }

    /// Whether the runtime was told of success. Only the axe may have made the chain fail.
    #[track_caller]
    pub fn spared(&self, outcome: Result<(), CniError>) -> bool {
        if let Err(error) = &outcome {
            assert!(self.struck.is_some(), "failed with no kill: {error}");
        }
        outcome.is_ok()
    }
}

/// What came of the trials of some cases.
#[derive(Default)]
struct Tally {
    kills: usize,
    failures: Vec<String>,
}

/// Runs `trial` on each case at every `stride`th point, and once with no kill. The cases start at
/// different points, spread evenly, so `stride` of them try every point between them.
/// `HOLDFAST_SEED` moves the starts along.
pub fn sweep<C: Debug + Sync>(cases: &[C], stride: usize, trial: impl Fn(&C, &mut Axe) + Sync) {
    let stride = asked_stride().unwrap_or(stride);
    let queue = Mutex::new(cases.iter().enumerate());
    let next = || queue.lock().unwrap().next();
    let work = || {
        let mut tallies = Vec::new();
        while let Some((index, case)) = next() {
            let first = index * stride.div_ceil(cases.len()) + seed();
            let points = (first % stride..).step_by(stride);
            tallies.push(sweep_case(case, points, &trial));
        }
        tallies
    };
    let tallies: Vec<Tally> = thread::scope(|scope| {
        let workers: Vec<_> = (0..WORKERS).map(|_| scope.spawn(work)).collect();
        let outcomes = workers.into_iter().map(|worker| worker.join().unwrap());
        outcomes.flatten().collect()
    });
    report(cases.len(), tallies.iter().map(|tally| tally.kills).sum());
    let failures = Vec::from_iter(tallies.into_iter().flat_map(|tally| tally.failures));
    let (count, list) = (failures.len(), failures.join("\n"));
    assert!(failures.is_empty(), "{count} trials failed:\n{list}");
}

/// Tries every point of the plain cases, and a sample of the others'.
pub fn sweep_by_plainness<C: Debug + Sync>(
    cases: Vec<C>,
    is_plain: impl Fn(&C) -> bool,
    trial: impl Fn(&C, &mut Axe) + Sync,
) {
    let (plain, others): (Vec<_>, Vec<_>) = cases.into_iter().partition(is_plain);
    for (cases, stride) in [(plain, EVERY_POINT), (others, SAMPLE)] {
        if !cases.is_empty() {
            sweep(&cases, stride, &trial);
        }
    }
}

/// `docs/crash-testing.md` has the sums of these lines.
fn report(cases: usize, kills: usize) {
    let thread = thread::current();
    let test = thread.name().unwrap_or("a test");
    let line = format!("SWEPT {test}: {cases} cases, {kills} points\n");
    // libtest captures `eprintln!`, but not the stream itself.
    io::stderr().write_all(line.as_bytes()).unwrap();
}

fn sweep_case<C: Debug>(
    case: &C,
    points: impl Iterator<Item = usize>,
    trial: impl Fn(&C, &mut Axe),
) -> Tally {
    let mut tally = Tally::default();
    for point in points {
        let mut axe = Axe::before_change(point);
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| trial(case, &mut axe))) {
            let why = payload.downcast_ref::<String>().map_or("", String::as_str);
            let change = axe.struck.as_deref().unwrap_or("no kill");
            let failure = format!("{case:?} at point {point} ({change}): {why}");
            tally.failures.push(failure);
        }
        if axe.struck.is_none() {
            if axe.changes_left == point && tally.failures.is_empty() {
                let failure = format!("{case:?}: the tracer saw no change");
                tally.failures.push(failure);
            }
            break;
        }
        tally.kills += 1;
    }
    tally
}
