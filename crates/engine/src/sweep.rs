//! Clearing up after the dead. Their rules go at once, since a host may restore those after a reboot.
//! The rest goes after a week.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use model::{Hints, Part, Reach, Record, Sweep};

use crate::attachment::Attachment;
use crate::error::{Failures, best_effort};
use crate::leases::Preferences;
use crate::locks::{self, AttachmentLock};
use crate::notes::{self, Flag};
use crate::{Host, Result, clock, journals, leases, liveness, reclaim, rules, teardown};

const NOTE: &str = "sweep";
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
fn note_of(host: &Host, network: &str) -> PathBuf {
    notes::run_path(host, NOTE, Path::new(network))
}

/// Removes what `/run` has of attachments and networks that have gone.
pub fn tidy_run_directory(host: &Host) -> Result<()> {
    let records = journals::records(host)?;
    let kept: HashSet<_> = records
        .iter()
        .map(|one| note_of(host, &one.id.network))
        .collect();
    for note in notes::run_paths(NOTE)?
        .iter()
        .filter(|note| !kept.contains(*note))
    {
        notes::remove(note)?;
    }
    leases::remove_idle_indexes(host)?;
    clear_stray_flags(host)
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
        None => journals::records_of(host, network)?,
    };
    records.retain(|record| record.id.network == network);
    let mut failures = Failures::default();
    failures.keep(rules::remove_stale_rules(host, Some(network), &records));
    failures.keep(Preferences::of(host, network).forget_expired());
    if failures.keep(see_to_the_dead(host, &records, SHARE)) != Some(SHARE) {
        put_off(INTERVAL)?;
    }
    failures.into_result()
}

/// Sweeps every network, but for the rules.
pub fn sweep(host: &Host) -> Result<()> {
    let mut failures = Failures::default();
    let records = journals::records(host)?;
    failures.keep(see_to_the_dead(host, &records, usize::MAX));
    let recorded: HashSet<_> = records.iter().map(|record| record.id.key()).collect();
    for key in journals::keys(host)? {
        // A journal of which nothing can be read, and that no link stands behind.
        if !recorded.contains(&key)
            && matches!(journals::open(host, &key), Ok((_, None)))
            && !has_live_rules(host, &key)?
        {
            failures.keep(reclaim::release_nameless(host, &key, Reach::Dead));
        }
    }
    for network in Preferences::networks(host)? {
        failures.keep(Preferences::of(host, &network).forget_expired());
    }
    failures.keep(clear_stray_flags(host));
    failures.into_result()
}

fn has_live_rules(host: &Host, key: &cni::Key) -> Result<bool> {
    let mut markers = Vec::from_iter(host.netfilter()?.plan().owner_markers()?);
    markers.retain(|marker| marker.key == *key);
    Ok(!liveness::is_dead_by(host, &markers)?)
}

/// A call that is killed just as it has removed a journal leaves its flags.
pub fn clear_stray_flags(host: &Host) -> Result<()> {
    for (flag, key) in Flag::all()? {
        if let Some(_lock) = AttachmentLock::try_acquire(host, &key)?
            && journals::open(host, &key).is_ok_and(|(file, _)| !file.journal.exists())
        {
            flag.clear(&key);
        }
    }
    Ok(())
}

/// Returns how many needed it, up to `limit`.
fn see_to_the_dead(host: &Host, records: &[Record], limit: usize) -> Result<usize> {
    let mut failures = Failures::default();
    let mut count = 0;
    for record in records {
        if count < limit && next_step(host, record)? != Sweep::Keep {
            count += 1;
            failures.keep(see_to(host, record));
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

fn see_to(host: &Host, record: &Record) -> Result<()> {
    let locked = Attachment::try_lock(host, &record.id)?;
    let Some(mut dead) = locked.filter(|one| !one.record.is_empty()) else {
        return Ok(());
    };
    match next_step(host, &dead.record)? {
        Sweep::Keep => Ok(()),
        Sweep::Forget => reclaim::reclaim(
            &mut dead,
            &Hints::default(),
            "it has been dead for seven days",
        ),
        Sweep::NoteDeath => {
            // Its sources in firewalld have no owner marker, by which its other rules are found.
            if dead
                .record
                .forwarding()
                .is_some_and(|one| one.zone.is_some())
            {
                teardown::remove_rules(&dead, &[Part::Forwarding], &Hints::default(), &[])?;
            }
            dead.record.dead_since = Some(clock::now(host)?);
            dead.save()
        }
    }
}
