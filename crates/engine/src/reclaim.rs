//! Removing an attachment that no DEL has come for.

use std::collections::HashSet;

use cni::{AttachmentId, Key, Verb};
use model::{Hints, Liveness, Part, Reach, Record, Wiring};
use netfilter::{Expected, Owner, Purpose};

use crate::attachment::Attachment;
use crate::error::{Failures, despite_the_disk};
use crate::leases::{Links, Pool};
use crate::locks::AttachmentLock;
use crate::notes::Flag;
use crate::rules::Leaver;
use crate::teardown::{self, Removal};
use crate::{Action, Host, Leftover, Result, chain, events, journals, leftovers, liveness, tags};

/// Removes all of an attachment. The caller holds its lock, and has seen under it that it may go.
pub(crate) fn reclaim(attachment: &mut Attachment, hints: &Hints, reason: &str) -> Result<()> {
    let held = events::address_words(&attachment.record);
    let outcome = remove_everything(attachment, hints);
    let (action, detail) = match &outcome {
        Ok(()) => (Action::Reclaim, format!("released{held}: {reason}")),
        Err(error) => (
            Action::Fail,
            format!("could not remove all of it, as {reason}: {error}"),
        ),
    };
    events::log(attachment.host, action, &attachment.record, &detail);
    outcome
}

fn remove_everything(attachment: &mut Attachment, hints: &Hints) -> Result<()> {
    let mut removal = Removal {
        hints: hints.clone(),
        ..Removal::default()
    };
    if liveness::namespace_of(attachment.host, &attachment.record)?.is_some() {
        removal
            .sandbox
            .clone_from(&attachment.record.placement.sandbox);
    }
    let mut failures = Failures::default();
    if !attachment.record.chains.is_empty() {
        // Before a foreign plugin frees the address that they lead to.
        teardown::remove_rules(attachment, &[Part::Ports, Part::Forwarding], hints, &[])?;
        teardown::begin_deletion(attachment);
        failures.keep(chain::undo_all(attachment, &[], &removal));
        // No DEL will come to try a failed plugin again, and it must not hold the address for ever.
        attachment.record.chains.clear();
        failures.keep(despite_the_disk(attachment.save()));
    }
    teardown::begin_deletion(attachment);
    failures.keep(teardown::remove(attachment, &Part::HELD, &removal));
    failures.into_result()
}

/// Takes an abandoned allocation away for a newer one of its job, which asks for its very address.
pub(crate) fn if_superseded(host: &Host, holder: &Record, newcomer: &Record) -> Result<bool> {
    let is_superseded = |holder: &Record| -> Result<bool> {
        Ok(holder.is_of_the_job_of(newcomer)
            && holder.placement.added < newcomer.placement.added
            && liveness::is_abandoned(host, holder)?)
    };
    if is_superseded(holder)?
        && let Some(mut locked) = Attachment::try_lock(host, &holder.id)?
        && is_superseded(&locked.record)?
    {
        let reason = format!(
            "it is abandoned, and {} of its job asks for its address",
            newcomer.id
        );
        return reclaim(&mut locked, &Hints::default(), &reason).map(|()| true);
    }
    Ok(false)
}

/// Removes all of an attachment. Returns false, having done nothing, if a call is at work on it, or if
/// it turns out to be out of `reach`. `wiring` is how a link of the reference plugins would be wired.
pub fn release(
    host: &Host,
    leftover: &Leftover,
    reach: Reach,
    wiring: Option<&Wiring>,
    reason: &str,
) -> Result<bool> {
    let Some(id) = &leftover.id else {
        return release_nameless(host, &leftover.key, reach);
    };
    let Some(attachment) = Attachment::try_lock(host, id)? else {
        return Ok(false);
    };
    let mut attachment = attachment.readable()?;
    // Look again, now that it cannot come back.
    let is_dead = leftover.liveness == Liveness::Dead
        && liveness::is_gone(host, &leftover.key, &attachment.record)?;
    let liveness = if is_dead {
        Liveness::Dead
    } else {
        Liveness::Live
    };
    if !reach.covers(liveness, || {
        liveness::is_abandoned(host, &attachment.record)
    })? {
        return Ok(false);
    }
    let hints = Hints {
        lease_directory: leftover.lease_directory.clone(),
        wiring: wiring.cloned(),
        ..Hints::default()
    };
    reclaim(&mut attachment, &hints, reason).map(|()| true)
}

pub(crate) fn release_nameless(host: &Host, key: &Key, reach: Reach) -> Result<bool> {
    let Some(_lock) = AttachmentLock::try_acquire(host, key)? else {
        return Ok(false);
    };
    let (mut file, record) = journals::open(host, key)?;
    let link = tags::link_of(host, key, None)?;
    if record.is_some() || (link.is_some() && reach != Reach::Live) {
        return Ok(false);
    }
    let leaver = Leaver {
        owner: Owner {
            key: key.clone(),
            id: None,
            origin: String::new(),
            addresses: Vec::new(),
        },
        record: None,
        forwarding: None,
        expected: Expected::Rules,
    };
    teardown::release(host, &leaver, &Purpose::ALL, false)?;
    link.map_or(Ok(()), |link| host.socket.delete_link(&link))?;
    Flag::FailedCheck.clear(key);
    file.journal.remove()?;
    Flag::Deleted.clear(key);
    Ok(true)
}

/// GC of one network. The runtime's list is its word: the listed stay and the others go, alive or not.
/// Without a list, only the dead go.
pub fn collect_garbage(
    host: &Host,
    network: &str,
    valid: Option<&[AttachmentId]>,
    hints: &Hints,
) -> Result<()> {
    let mut failures = Failures::default();
    let directories = Vec::from_iter(hints.lease_directory.clone());
    for directory in &directories {
        // It frees the garbled leases, which name nobody.
        let pool = Pool::open_existing(host, directory);
        failures.keep(pool.and_then(|pool| pool.map_or(Ok(()), |mut pool| pool.survey())));
    }
    let keys = |id: &AttachmentId| [id.key(), id.without_ifname().key()];
    let listed: Option<HashSet<_>> = valid.map(|valid| valid.iter().flat_map(keys).collect());
    for leftover in leftovers(host, Some(network), &directories, Links::of(hints))? {
        let Some(reach) =
            Reach::of_gc(listed.as_ref().map(|listed| listed.contains(&leftover.key)))
        else {
            continue;
        };
        let reason = match (reach, leftover.liveness) {
            (Reach::Live, _) => "GC did not list it",
            (_, Liveness::Dead) => "GC found it dead",
            _ => continue,
        };
        failures.keep(release(
            host,
            &leftover,
            reach,
            hints.wiring.as_ref(),
            reason,
        ));
    }
    if let Some(ipam) = hints
        .external_ipam
        .as_ref()
        .filter(|ipam| ipam.locate().is_ok())
    {
        failures.keep(ipam.call(Verb::Gc, None, None, &[]));
    }
    failures.into_result()
}
