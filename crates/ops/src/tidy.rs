//! Clearing up the whole host. An ADD only ever sweeps its own network.

use std::collections::HashSet;

use engine::attachment::flags::Flag;
use engine::attachment::{journals, liveness};
use engine::error::Failures;
use engine::host::locks::AttachmentLock;
use engine::host::{notes, store};
use engine::resources::leases::{self, Preferences};
use engine::transition::reclaim;
use engine::verbs::sweep;
use engine::{Host, Result};
use model::GcScope;

/// Sweeps every network, but for the rules.
pub fn sweep(host: &Host) -> Result<()> {
    let mut failures = Failures::default();
    let records = journals::records(host)?;
    failures.keep(sweep::expire_dead_attachments(host, &records, usize::MAX));
    let recorded: HashSet<_> = records.iter().map(|record| record.id.key()).collect();
    for key in store::keys(host)? {
        // A journal of which nothing can be read, and that no link stands behind.
        if !recorded.contains(&key)
            && matches!(journals::open(host, &key), Ok((_, None)))
            && !has_live_rules(host, &key)?
        {
            failures.keep(reclaim::reclaim_nameless(host, &key, GcScope::Dead));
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

/// Removes what `/run` has of attachments and networks that have gone.
pub fn tidy_run_directory(host: &Host) -> Result<()> {
    let records = journals::records(host)?;
    let kept: HashSet<_> = records
        .iter()
        .map(|one| sweep::note_of(host, &one.id.network))
        .collect();
    for note in notes::run_paths(sweep::NOTE)?
        .iter()
        .filter(|note| !kept.contains(*note))
    {
        notes::remove(note)?;
    }
    leases::remove_idle_indexes(host)?;
    clear_stray_flags(host)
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
