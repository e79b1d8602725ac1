//! `holdfast watch`: when to look.
//!
//! Any container's ADD or DEL makes the kernel announce changes, and a look at
//! every attachment costs as much as there are of them. So such looks are
//! rationed, and only a flush may jump the queue: see [`sentinels`].
//!
//! What may take long, or hang, has a thread of its own: adoption, foreign plugins, and the metrics.

mod delegates;
mod exporter;
mod followup;
mod healer;
mod http;
mod program;
mod sentinels;
mod worker;

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cni::AttachmentId;
use engine::{Host, Unshared};
use kernel::netlink::{Changes, Events};

use self::healer::{Healer, Suspicion};
use self::program::Program;
use self::worker::Worker;
use crate::cli::Watch;
use crate::inventory::Inventory;
use crate::output::{self, Recurring};

/// Lets a burst of changes end, so that one look serves them all.
const SETTLE: Duration = Duration::from_millis(100);
/// A look at everything is followed by a rest this many times as long, within these bounds.
const REST_FACTOR: u32 = 20;
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// A few containers are adopted in this time, and the first look then knows them all.
const HEAD_START: Duration = Duration::from_secs(1);
/// iptables-legacy announces nothing.
const LEGACY_POLL: Duration = Duration::from_millis(500);

pub fn run(options: &Watch) -> Result<()> {
    let program = Program::running()?;
    // Before the first look, so that no change falls between the two.
    let events = Events::subscribe()?;
    require_shared_locks(&crate::open_host()?)?;
    let (finished, adoption) = mpsc::channel::<()>();
    worker::spawn("adoption", move || {
        crate::adopt::quietly();
        drop(finished);
    })?;
    // Either way, the healing begins.
    let _ = adoption.recv_timeout(HEAD_START);
    // Without the right to read the journal, there is no point in staying.
    let known = ops::entries(&crate::open_host()?)?.len();
    output::warn(format_args!(
        "watching {}",
        output::count(known, "attachment")
    ));

    let mut watcher = Watcher::start(options, &program)?;
    let mut failure = Recurring::default();
    loop {
        program.follow_its_file()?;
        let outcome = watcher.work();
        if outcome.as_ref().is_err_and(anyhow::Error::is::<Unshared>) {
            return outcome;
        }
        if failure.report(outcome).is_none() {
            watcher.has_changed = true;
            thread::sleep(SHORTEST_REST);
        }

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

/// Without the plugins' locks, a DEL at work looks like damage, and would be undone.
fn require_shared_locks(host: &Host) -> Result<()> {
    engine::unshared_locks(host)?.map_or(Ok(()), |proof| Err(proof).context("cannot watch"))
}

struct Watcher {
    healer: Healer,
    delegates: Worker<Vec<AttachmentId>>,
    exporter: Option<Worker<u64>>,
    /// When a look at everything last went through, in Unix seconds.
    last_look: u64,
    failure_to_note_look: Recurring,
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
    fn start(options: &Watch, program: &Program) -> Result<Self> {
        let now = Instant::now();
        Ok(Self {
            healer: Healer::default(),
            delegates: delegates::start(program.clone())?,
            exporter: exporter::start(options)?,
            last_look: 0,
            failure_to_note_look: Recurring::default(),
            interval: Duration::from_secs(options.interval.into()),
            next_round: now,
            rested: now,
            has_changed: false,
            may_have_newcomers: false,
            rules_went: false,
        })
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
        let host = crate::open_host()?;
        // On a new host, the proof comes only with the first ADD.
        require_shared_locks(&host)?;
        let mut suspicion = Suspicion::None;
        if self.healer.sentinels.legacy_has_changed()? | std::mem::take(&mut self.rules_went) {
            self.has_changed = true;
            suspicion = self.healer.suspicion(&host)?;
        }
        let is_urgent = suspicion == Suspicion::Flush
            || (suspicion == Suspicion::Unknown && self.may_have_newcomers);
        let is_round = start >= self.next_round;
        let is_due = start >= self.rested && (is_round || self.has_changed);
        if !is_urgent && !is_due {
            return self.healer.follow_up(&host);
        }

        let looked = self.look_at_everything(&host, suspicion);
        if let Some(exporter) = &self.exporter {
            exporter.send(self.last_look);
        }
        looked?;
        self.has_changed = self.may_have_newcomers;
        self.rested =
            Instant::now() + (start.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST);
        if is_round {
            self.next_round = Instant::now() + self.interval;
            ops::sweep(&host)?;
        }
        Ok(())
    }

    fn look_at_everything(&mut self, host: &Host, suspicion: Suspicion) -> Result<()> {
        let inventory = Inventory::take(host)?;
        let has_newcomer = self.healer.look_at_everything(host, &inventory, suspicion);
        self.delegates.send(delegates::users_in(&inventory));
        self.may_have_newcomers = has_newcomer?;
        self.last_look = output::unix_seconds();
        let noted = ops::note_look(host, self.last_look);
        self.failure_to_note_look.report(noted.map_err(Into::into));
        Ok(())
    }
}
