//! Removing an attachment that no DEL has come for, and taking its addresses over.

use std::net::IpAddr;
use std::path::Path;

use cni::Key;
use model::{GcScope, Leases, Part, Record};

use super::calls;
use crate::attachment::phase::{self, Phase};
use crate::attachment::tags::{self, DYING};
use crate::attachment::{Attachment, journals, liveness};
use crate::error::{Failures, best_effort, despite_the_disk};
use crate::host::locks::AttachmentLock;
use crate::host::{clock, events};
use crate::resources::leases::{Allocation, Progress};
use crate::resources::rules::release;
use crate::resources::{delegates, unleased};
use crate::transition::remains::Remains;
use crate::{Action, Error, Host, Links, Result};

/// Removes all of an attachment. The caller holds its lock, and has seen under it that it may go. `find` is
/// given the path of its namespace, if that is still there.
pub(crate) fn reclaim_with(
    attachment: &mut Attachment,
    reason: &str,
    find: impl FnOnce(&Attachment, &str) -> Result<Remains>,
) -> Result<()> {
    let held = events::address_words(&attachment.record);
    let outcome = remove_everything(attachment, find);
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

/// The same, going by its record and by any leases in `directory`.
pub fn reclaim(attachment: &mut Attachment, directory: Option<&Path>, reason: &str) -> Result<()> {
    reclaim_with(attachment, reason, |dead, sandbox| {
        Remains::of(dead, &Part::HELD, sandbox, directory)
    })
}

fn remove_everything(
    attachment: &mut Attachment,
    find: impl FnOnce(&Attachment, &str) -> Result<Remains>,
) -> Result<()> {
    let namespace = liveness::namespace_of(attachment.host, &attachment.record)?;
    let target = attachment.target(namespace.map_or("", |_| &attachment.record.placement.sandbox));
    let mut failures = Failures::default();
    if !attachment.record.chains.is_empty() {
        // Before a foreign plugin frees the address that they lead to.
        remove_rules(attachment, &[Part::Forwarding, Part::Ports])?;
        attachment.enter(Phase::Deleting)?;
        for chain in attachment.record.chains.clone().iter().rev() {
            let foreign = chain.calls.iter().rev().filter(|call| !call.in_process);
            for plugin in foreign.filter_map(|call| call.sent.as_ref()) {
                failures.keep(delegates::delete(
                    attachment,
                    plugin,
                    &target,
                    chain.result_for_del(),
                    &[],
                ));
            }
        }
        // No DEL will come to try a failed plugin again, and it must not hold the address for ever.
        attachment.record.chains.clear();
        failures.keep(despite_the_disk(attachment.save()));
    }
    attachment.enter(Phase::Deleting)?;
    let remains = find(attachment, &target.sandbox);
    failures.keep(remains.and_then(|remains| calls::remove(attachment, &remains)));
    failures.into_result()
}

/// The record keeps them, as it does a dead attachment's other things.
fn remove_rules(attachment: &Attachment, parts: &[Part]) -> Result<()> {
    release::of_parts(attachment, parts, &[], attachment.record.forwarding())
}

/// For an attachment that only rules, a link or a ruined journal are left of. Returns false, having done
/// nothing, if a call is at work on it, or if it is out of `scope`.
pub fn reclaim_nameless(host: &Host, key: &Key, scope: GcScope) -> Result<bool> {
    let Some(_lock) = AttachmentLock::try_acquire(host, key)? else {
        return Ok(false);
    };
    let (mut file, record) = journals::open(host, key)?;
    let link = tags::link_of(host, key, None)?;
    if record.is_some() || (link.is_some() && scope != GcScope::Live) {
        return Ok(false);
    }
    release::of_key(host, key)?;
    link.map_or(Ok(()), |link| host.socket.delete_link(&link))?;
    phase::remove_journal(&mut file, key).map(|()| true)
}

/// Records that an attachment has been seen dead.
pub(crate) fn note_death(dead: &mut Attachment) -> Result<()> {
    // Its sources in firewalld have no owner marker, by which its other rules are found.
    if dead
        .record
        .forwarding()
        .is_some_and(|one| one.zone.is_some())
    {
        remove_rules(dead, &[Part::Forwarding])?;
    }
    dead.record.dead_since = Some(clock::now(dead.host)?);
    dead.save()
}

/// Leases an address from each of the sets of `wanted`, from the dead if there are no others, and records
/// them as the edit of `plugin`.
pub(crate) fn lease(
    attachment: &mut Attachment,
    plugin: &str,
    wanted: &Leases,
    required: &[IpAddr],
    links: Links,
) -> Result<Vec<IpAddr>> {
    let mut allocation = Allocation::begin(attachment, plugin, wanted, required, links)?;
    loop {
        match allocation.attempt(attachment)? {
            Progress::Leased(addresses) => return Ok(addresses),
            Progress::HeldBy(mut holder, reason) => {
                let outcome = reclaim(&mut holder, Some(&wanted.directory), &reason);
                allocation.candidates.note_reclaim(&holder, outcome);
            }
            Progress::TryAgain => {}
        }
    }
}

/// Call before the attachment gets its rules. Those of a dead one could lead to an address that has no lease.
pub(super) fn take_unleased(attachment: &Attachment) -> Result<()> {
    for address in unleased::addresses_of(&attachment.record) {
        let (is_noted, others) = unleased::holders(attachment, address)?;
        if is_noted {
            continue;
        }
        let mut living = Vec::new();
        for other in others {
            match attachment.lock_if_superseded(&other)? {
                Some((mut superseded, reason)) => reclaim(&mut superseded, None, &reason)?,
                None if withdraw_if_dead(attachment.host, &other)? => {}
                None => living.push(other),
            }
        }
        best_effort(unleased::note(
            attachment,
            address,
            living.iter().chain([&attachment.record]),
        ));
    }
    Ok(())
}

/// Returns false if it lives.
fn withdraw_if_dead(host: &Host, last: &Record) -> Result<bool> {
    let key = last.id.key();
    let mut is_withdrawn = false;
    // Unless its namespace is still in reach, that may be ending just now.
    deadline::poll(DYING, || {
        if liveness::is_gone(host, &key, last)?
            && let Some(mut dead) = Attachment::try_lock(host, &last.id)?
            && liveness::is_gone(host, &key, &dead.record)?
        {
            remove_rules(&dead, &[Part::Interface])?;
            calls::withdraw(&mut dead, Record::forget_uses_of_addresses)?;
            despite_the_disk(dead.save())?;
            is_withdrawn = true;
        }
        Ok::<_, Error>(is_withdrawn || liveness::namespace_of(host, last)?.is_some())
    })?;
    Ok(is_withdrawn)
}
