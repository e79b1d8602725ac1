//! GC: the attachments that the runtime no longer knows.

use std::collections::{BTreeMap, HashSet};

use cni::{AttachmentId, Verb};
use model::{GcScope, Hints, Liveness, Part, Wiring};

use crate::attachment::{Attachment, liveness};
use crate::error::Failures;
use crate::recover::{self, leftovers};
use crate::resources::leases::Pool;
use crate::transition::reclaim;
use crate::{Host, Leftover, Links, List, Result};

/// Removes all of an attachment. Returns false, having done nothing, if a call is at work on it, or if
/// it turns out to be out of `scope`. `wiring` is how a link of the reference plugins would be wired.
pub fn release(
    host: &Host,
    leftover: &Leftover,
    scope: GcScope,
    wiring: Option<&Wiring>,
    reason: &str,
) -> Result<bool> {
    let Some(id) = &leftover.id else {
        return reclaim::reclaim_nameless(host, &leftover.key, scope);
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
    if !scope.covers(liveness, || {
        liveness::is_abandoned(host, &attachment.record)
    })? {
        return Ok(false);
    }
    let hints = Hints {
        lease_directory: leftover.lease_directory.clone(),
        wiring: wiring.cloned(),
        ..Hints::default()
    };
    let find =
        |found: &Attachment, sandbox: &str| recover::remains(found, &Part::HELD, &hints, sandbox);
    reclaim::reclaim_with(&mut attachment, reason, find).map(|()| true)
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
    let directories =
        BTreeMap::from_iter(hints.lease_directory.clone().zip(Some(Links::of(hints))));
    for directory in directories.keys() {
        // It frees the garbled leases, which name nobody.
        let pool = Pool::open_existing(host, directory);
        failures.keep(pool.and_then(|pool| pool.map_or(Ok(()), |mut pool| pool.survey())));
    }
    let keys = |id: &AttachmentId| [id.key(), id.without_ifname().key()];
    let listed: Option<HashSet<_>> = valid.map(|valid| valid.iter().flat_map(keys).collect());
    for leftover in leftovers::leftovers(host, Some(network), &directories)? {
        let Some(scope) =
            GcScope::of_gc(listed.as_ref().map(|listed| listed.contains(&leftover.key)))
        else {
            continue;
        };
        let reason = match (scope, leftover.liveness) {
            (GcScope::Live, _) => "GC did not list it",
            (_, Liveness::Dead) => "GC found it dead",
            _ => continue,
        };
        failures.keep(release(
            host,
            &leftover,
            scope,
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

/// Each plugin gets its GC although another fails.
pub fn collect_garbage_of_list(list: &List) -> Result<()> {
    let mut failures = Failures::default();
    for plugin in &list.plugins {
        failures.keep(plugin.call(Verb::Gc, None, None, &[]));
    }
    failures.into_result()
}
