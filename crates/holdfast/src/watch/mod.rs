//! `holdfast watch`: when to look.
//!
//! Any container's ADD or DEL makes the kernel announce changes, and a look at
//! every attachment costs as much as there are of them. So such looks are
//! rationed, and only a flush may jump the queue: see [`sentinels`].

mod followup;
mod healer;
mod program;
mod sentinels;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use kernel::netlink::{Changes, Events};

use self::healer::{Healer, Suspicion};
use self::program::Program;
use crate::cli::Watch;
use crate::output;

/// Lets a burst of changes end, so that one look serves them all.
const SETTLE: Duration = Duration::from_millis(100);
/// A look at everything is followed by a rest this many times as long, within these bounds.
const REST_FACTOR: u32 = 20;
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// iptables-legacy announces nothing.
const LEGACY_POLL: Duration = Duration::from_millis(500);

pub fn run(options: &Watch) -> Result<()> {
    let program = Program::running()?;
    // Before the first look, so that no change falls between the two.
    let events = Events::subscribe()?;
    // Without the right to read the journal, there is no point in staying.
    let known = engine::entries(&crate::open_host()?)?.len();
    output::warn(format_args!(
        "watching {}",
        output::count(known, "attachment")
    ));

    let mut watcher = Watcher::new(Duration::from_secs(options.interval.into()));
    let mut last_error = None;
    loop {
        program.restart_if_replaced()?;
        let error = watcher.work().err().map(|error| format!("{error:#}"));
        if let Some(error) = &error {
            if last_error.as_ref() != Some(error) {
                output::warn(error);
            }
            watcher.has_changed = true;
            thread::sleep(SHORTEST_REST);
        }
        last_error = error;

        let changes = events.wait(
            watcher
                .next_wake()
                .saturating_duration_since(Instant::now()),
        )?;
        if changes != Changes::default() {
            watcher.note(changes);
            thread::sleep(SETTLE);
            watcher.note(events.wait(Duration::ZERO)?);
        }
    }
}

struct Watcher {
    healer: Healer,
    interval: Duration,
    /// When everything is looked at although nothing was announced.
    next_round: Instant,
    /// When the rest after the last look at everything ends.
    rested: Instant,
    /// Whether there is reason to look at everything once rested.
    has_changed: bool,
    /// Whether attachments may have come that have no sentinel.
    may_have_newcomers: bool,
    /// Whether the sentinels are to be asked.
    rules_went: bool,
}

impl Watcher {
    fn new(interval: Duration) -> Self {
        let now = Instant::now();
        Self {
            healer: Healer::default(),
            interval,
            next_round: now,
            rested: now,
            has_changed: false,
            may_have_newcomers: false,
            rules_went: false,
        }
    }

    fn note(&mut self, changes: Changes) {
        self.has_changed |= changes != Changes::default();
        self.may_have_newcomers |= changes.links;
        self.rules_went |= changes.rules;
    }

    fn next_wake(&self) -> Instant {
        let everything = if self.has_changed {
            self.rested
        } else {
            self.next_round.max(self.rested)
        };
        let legacy = self
            .healer
            .sentinels
            .needs_polling()
            .then(|| Instant::now() + LEGACY_POLL);
        [legacy, self.healer.next_visit()]
            .into_iter()
            .flatten()
            .fold(everything, Instant::min)
    }

    fn work(&mut self) -> Result<()> {
        let start = Instant::now();
        let mut suspicion = Suspicion::None;
        if self.healer.sentinels.legacy_has_changed()? | std::mem::take(&mut self.rules_went) {
            self.has_changed = true;
            suspicion = self.healer.suspicion(&crate::open_host()?)?;
        }
        let is_urgent = suspicion == Suspicion::Flush
            || (suspicion == Suspicion::Unknown && self.may_have_newcomers);
        let is_round = start >= self.next_round;
        let is_due = start >= self.rested && (is_round || self.has_changed);
        if !is_urgent && !is_due {
            return self.healer.follow_up();
        }

        let host = crate::open_host()?;
        self.may_have_newcomers = self.healer.look_at_everything(&host, suspicion)?;
        self.has_changed = self.may_have_newcomers;
        self.rested =
            Instant::now() + (start.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST);
        if is_round {
            self.next_round = Instant::now() + self.interval;
            engine::sweep(&host)?;
        }
        Ok(())
    }
}
