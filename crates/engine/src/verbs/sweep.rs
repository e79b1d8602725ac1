//! Clearing up after the dead. Their rules go at once, since a host may restore those after a reboot.
//! The rest goes after a week.

use std::path::{Path, PathBuf};
use std::time::Duration;

use model::{Record, Sweep};

use crate::attachment::{Attachment, liveness};
use crate::error::{Failures, best_effort};
use crate::host::{clock, locks, notes, store};
use crate::resources::leases::Preferences;
use crate::resources::rules;
use crate::transition::reclaim;
use crate::{Host, Result};

pub const NOTE: &str = "sweep";
const INTERVAL: Duration = Duration::from_hours(24);
/// An ADD sees to at most so many of the dead, and leaves the rest to one that comes a little later.
const SHARE: usize = 32;
const PAUSE: Duration = Duration::from_mins(1);

/// Sweeps the attachment's network, once a boot and a day. No other ADD waits for it.
pub(crate) fn after_add(attachment: Attachment) {
    let (host, network) = (attachment.host, attachment.record.id.network.clone());
    let is_called_for = attachment.has_journal() && !attachment.is_beneath_a_call();
    drop(attachment);
    if is_called_for {
        best_effort(sweep_if_due(host, &network));
    }
}

/// Says when the network's next sweep is due.
pub fn note_of(host: &Host, network: &str) -> PathBuf {
    notes::run_path(host, NOTE, Path::new(network))
}

fn sweep_if_due(host: &Host, network: &str) -> Result<()> {
    let path = note_of(host, network);
    let uptime = kernel::machine::uptime()?;
    let is_due = || -> Result<bool> {
        let note = notes::read(&path)?;
        let due = note
            .strip_prefix(&host.here.boot_id)
            .and_then(|due| due.trim().parse().ok());
        Ok(due.is_none_or(|seconds| uptime >= Duration::from_secs(seconds)))
    };
    if !is_due()? {
        return Ok(());
    }
    let Some(_lock) = locks::try_lock_sweep(host, network)? else {
        return Ok(());
    };
    let put_off = |wait: Duration| {
        notes::write(
            &path,
            &format!("{} {}\n", host.here.boot_id, (uptime + wait).as_secs()),
        )
    };
    // Where that cannot be noted, every ADD would sweep.
    put_off(PAUSE)?;
    let mut records = match host.surveyed.take() {
        Some(records) => records,
        None => store::records_of(host, network)?,
    };
    records.retain(|record| record.id.network == network);
    let mut failures = Failures::default();
    failures.keep(rules::remove_stale_rules(host, Some(network), &records));
    failures.keep(Preferences::of(host, network).forget_expired());
    if failures.keep(expire_dead_attachments(host, &records, SHARE)) != Some(SHARE) {
        put_off(INTERVAL)?;
    }
    failures.into_result()
}

/// Returns how many needed it, up to `limit`.
pub fn expire_dead_attachments(host: &Host, records: &[Record], limit: usize) -> Result<usize> {
    let mut failures = Failures::default();
    let mut count = 0;
    for record in records {
        if count < limit && next_step(host, record)? != Sweep::Keep {
            count += 1;
            failures.keep(expire(host, record));
        }
    }
    failures.into_result().map(|()| count)
}

fn next_step(host: &Host, record: &Record) -> Result<Sweep> {
    match Sweep::of(clock::dead_since(host, record)?, clock::now(host)?) {
        // That is most of them after a reboot, and takes no look at the kernel.
        Sweep::Keep => Ok(Sweep::Keep),
        step if liveness::is_gone(host, &record.id.key(), record)? => Ok(step),
        _ => Ok(Sweep::Keep),
    }
}

fn expire(host: &Host, record: &Record) -> Result<()> {
    let locked = Attachment::try_lock(host, &record.id)?;
    let Some(mut dead) = locked.filter(|one| !one.record.is_empty()) else {
        return Ok(());
    };
    match next_step(host, &dead.record)? {
        Sweep::Keep => Ok(()),
        Sweep::Forget => reclaim::reclaim(&mut dead, None, "it has been dead for seven days"),
        Sweep::NoteDeath => reclaim::note_death(&mut dead),
    }
}
