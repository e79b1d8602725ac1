//! `holdfast watch`: when to look.
//!
//! Any container's ADD or DEL makes the kernel announce changes, and a look at
//! every attachment costs as much as there are of them. So such looks are
//! rationed, and only a flush may jump the queue: see [`sentinels`].

mod followup;
mod healer;
mod sentinels;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use attachment::Host;
use kernel::netlink::Events;

use self::healer::{Healer, Suspicion};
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
    // Before the first look, so that no change falls between the two.
    let events = Events::subscribe()?;
    // Without the right to read the journal, there is no point in staying.
    let known = Host::open()?.entries()?.len();
    output::warn(format_args!(
        "watching {}",
        output::count(known, "attachment")
    ));

    let now = Instant::now();
    let mut watcher = Watcher {
        healer: Healer::default(),
        interval: Duration::from_secs(options.interval.into()),
        next_round: now,
        rested: now,
        has_changed: false,
    };
    let (mut rules_went, mut last_error) = (false, None);
    loop {
        let error = watcher
            .work(rules_went)
            .err()
            .map(|error| format!("{error:#}"));
        if let Some(error) = &error {
            if last_error.as_ref() != Some(error) {
                output::warn(error);
            }
            watcher.has_changed = true;
            thread::sleep(SHORTEST_REST);
        }
        last_error = error;

        let first = events.wait(
            watcher
                .next_wake()
                .saturating_duration_since(Instant::now()),
        )?;
        let mut changes = vec![first];
        if first != Default::default() {
            thread::sleep(SETTLE);
            changes.push(events.wait(Duration::ZERO)?);
            watcher.has_changed = true;
        }
        rules_went = changes.iter().any(|changes| changes.rules);
    }
}

struct Watcher {
    healer: Healer,
    interval: Duration,
    /// When everything is looked at although nothing was announced.
    next_round: Instant,
    /// When the rest after the last look at everything ends.
    rested: Instant,
    has_changed: bool,
}

impl Watcher {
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

    /// A [`Host`] remembers things that may change, so each look opens its own.
    fn work(&mut self, rules_went: bool) -> Result<()> {
        let start = Instant::now();
        let rules_went = self.healer.sentinels.legacy_rules_went()? || rules_went;
        self.has_changed |= rules_went;
        let is_round = start >= self.next_round;
        let is_due = start >= self.rested && (is_round || self.has_changed);
        let suspicion = if rules_went {
            self.healer.suspicion(&Host::open()?)?
        } else {
            Suspicion::None
        };
        if !is_due && suspicion == Suspicion::None {
            return self.healer.follow_up();
        }

        let host = Host::open()?;
        self.healer.look_at_everything(&host, suspicion)?;
        self.has_changed = false;
        self.rested =
            Instant::now() + (start.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST);
        if is_round {
            self.next_round = Instant::now() + self.interval;
            host.tend()?;
        }
        Ok(())
    }
}
