//! Repeats a trial, killing the plugins one step later each time, until they get to the end.

use std::fmt::Debug;
use std::panic::{self, AssertUnwindSafe};
use std::process::Output;
use std::sync::Mutex;
use std::{env, thread};

use holdfast_integration::{Call, CniError};

use crate::tracer::{Syncs, Syscall, Verdict, trace};

/// A trial spends most of its time waiting for the kernel, so several share a core well.
const WORKERS: usize = 3;

/// Whether `HOLDFAST_SWEEP=full` asks for everything that is otherwise thinned.
pub fn is_full() -> bool {
    match env::var("HOLDFAST_SWEEP").unwrap_or_default().as_str() {
        "" => false,
        "full" => true,
        other => panic!("HOLDFAST_SWEEP is {other:?}, and its only value is \"full\""),
    }
}

/// `HOLDFAST_SEED`, by which a thinned run tries other points and histories.
pub fn seed() -> usize {
    env::var("HOLDFAST_SEED").map_or(0, |seed| seed.parse().expect("a number in HOLDFAST_SEED"))
}

/// Kills a chain just before one of its changes, counted over all of its processes.
pub struct Axe {
    changes_left: usize,
    /// Only the changes whose description has this in it are counted.
    pub aim: &'static str,
    syncs: Syncs,
    /// The change that was prevented.
    struck: Option<String>,
}

impl Axe {
    pub fn before_change(index: usize) -> Self {
        Self {
            changes_left: index,
            aim: "",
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
            let Some(change) = syscall.change().filter(|change| change.contains(self.aim)) else {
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

    /// Whether the runtime was told of success. Only the axe may have made the chain fail.
    #[track_caller]
    pub fn spared(&self, outcome: Result<(), CniError>) -> bool {
        if let Err(error) = &outcome {
            assert!(self.struck.is_some(), "failed with no kill: {error}");
        }
        outcome.is_ok()
    }
}

/// Runs `trial` on each case at every `stride`th point, and once with no kill. The cases start at
/// different points, spread evenly, so `stride` of them try every point between them.
/// `HOLDFAST_SEED` moves the starts along.
pub fn sweep<C: Debug + Sync>(cases: &[C], stride: usize, trial: impl Fn(&C, &mut Axe) + Sync) {
    let stride = if is_full() { 1 } else { stride };
    let queue = Mutex::new(cases.iter().enumerate());
    let next = || queue.lock().unwrap().next();
    let work = || {
        let mut failures = Vec::new();
        while let Some((index, case)) = next() {
            let first = index * stride.div_ceil(cases.len()) + seed();
            let points = (first % stride..).step_by(stride);
            failures.extend(sweep_case(case, points, &trial));
        }
        failures
    };
    let failures: Vec<String> = thread::scope(|scope| {
        let workers: Vec<_> = (0..WORKERS).map(|_| scope.spawn(work)).collect();
        let outcomes = workers.into_iter().map(|worker| worker.join().unwrap());
        outcomes.flatten().collect()
    });
    let (count, list) = (failures.len(), failures.join("\n"));
    assert!(failures.is_empty(), "{count} trials failed:\n{list}");
}

fn sweep_case<C: Debug>(
    case: &C,
    points: impl Iterator<Item = usize>,
    trial: impl Fn(&C, &mut Axe),
) -> Vec<String> {
    let mut failures = Vec::new();
    for (kills, point) in points.enumerate() {
        let mut axe = Axe::before_change(point);
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| trial(case, &mut axe))) {
            let why = payload.downcast_ref::<String>().map_or("", String::as_str);
            let change = axe.struck.as_deref().unwrap_or("no kill");
            failures.push(format!("{case:?} at point {point} ({change}): {why}"));
        }
        if axe.struck.is_none() {
            if axe.changes_left == point && failures.is_empty() {
                failures.push(format!("{case:?}: the tracer saw no change"));
            }
            println!("{case:?}: {kills} kills");
            break;
        }
    }
    failures
}
