//! Rules that no live attachment wants: a dead one's, or those of an old saved ruleset.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use cni::Key;
use model::{Part, Record};
use netfilter::{OwnerMarker, Purpose};

use super::{StaleFlows, change};
use crate::attachment::{journals, liveness, tags, unmanaged};
use crate::host::{locks, store};
use crate::{Host, Result};

/// Removes them in one batch, from one network or from all. `known` are records that need not be
/// read again to find them.
pub fn remove_stale_rules<'a>(
    host: &Host,
    network: Option<&str>,
    known: impl IntoIterator<Item = &'a Record>,
) -> Result<()> {
    let known = by_key(known);
    let mut plan = host.netfilter()?.plan();
    let mut markers = plan.owner_markers()?;
    if let Some(network) = network {
        markers.retain(|marker| marker.is_on(network));
        return remove_marked(host, markers, &known);
    }
    let mut nameless = plan.nameless_addresses()?;
    for address in known.values().flat_map(|record| forwarded(record)) {
        nameless.remove(&address);
    }
    let removed = remove_marked(host, markers, &known);
    if nameless.is_empty() {
        return removed;
    }
    removed.and(remove_nameless(host))
}

/// The same for these attachments alone.
pub fn remove_stale_rules_of<'a>(
    host: &Host,
    records: impl IntoIterator<Item = &'a Record>,
) -> Result<()> {
    let known = by_key(records);
    let mut markers = host.netfilter()?.plan().owner_markers()?;
    markers.retain(|marker| known.contains_key(&marker.key));
    remove_marked(host, markers, &known)
}

fn by_key<'a>(records: impl IntoIterator<Item = &'a Record>) -> HashMap<Key, &'a Record> {
    let keyed = records.into_iter().map(|record| (record.id.key(), record));
    keyed.collect()
}

/// The addresses for which an attachment may need forwarding rules.
fn forwarded(record: &Record) -> Vec<IpAddr> {
    if record.is_partial || record.has(Part::Forwarding) {
        record.addresses()
    } else {
        Vec::new()
    }
}

/// Removes the rules that are known only by an address for which no attachment needs them.
fn remove_nameless(host: &Host) -> Result<()> {
    change(host, &mut StaleFlows::default(), |batch| {
        // An attachment whose journal is unreadable or lost may have any address.
        let mut records = HashMap::new();
        for key in store::keys(host)? {
            match journals::open(host, &key) {
                Ok((_, Some(record))) => drop(records.insert(key, record)),
                Ok((file, None)) if !file.journal.exists() => {}
                _ => return Ok(()),
            }
        }
        let links = host.socket.links()?;
        let mut tagged = links.iter().filter_map(tags::key_on);
        if tagged.all(|key| records.contains_key(&key)) {
            let held = records.values().flat_map(forwarded).collect();
            batch.plan.release_nameless(&held)?;
        }
        Ok(())
    })
}

fn remove_marked(
    host: &Host,
    markers: HashSet<OwnerMarker>,
    known: &HashMap<Key, &Record>,
) -> Result<()> {
    let suspects = stale_among(host, markers, known)?;
    if suspects.is_empty() {
        return Ok(());
    }
    let networks: HashSet<_> = known.values().map(|record| &record.id.network).collect();
    let mut flows = StaleFlows::default();
    // Look again under the lock: the dead may have come back.
    let changed = change(host, &mut flows, |batch| {
        let stale = stale_among(host, suspects.clone(), &HashMap::new())?;
        for marker in stale.iter().filter(|one| one.purpose == Purpose::Forward) {
            if let Some(network) = networks.iter().find(|network| marker.is_on(network)) {
                batch.spare_successors(&marker.key, network)?;
            }
        }
        // The reference plugins may have given the address to a container of theirs, with the same rules.
        if stale.iter().any(|one| one.purpose == Purpose::Forward) {
            let in_use = unmanaged::unmanaged_addresses(host)?.unwrap_or_default();
            batch.plan.spare_forwarding(in_use.into_keys());
        }
        batch.release_markers(&stale)
    });
    changed.and(flows.clear(host))
}

fn stale_among(
    host: &Host,
    markers: HashSet<OwnerMarker>,
    known: &HashMap<Key, &Record>,
) -> Result<HashSet<OwnerMarker>> {
    let mut by_owner: HashMap<_, Vec<_>> = HashMap::new();
    for marker in markers {
        by_owner.entry(marker.key.clone()).or_default().push(marker);
    }
    let mut stale = HashSet::new();
    for (key, mut markers) in by_owner {
        // A call that is at work sees to its own rules.
        if locks::is_in_flight(host, &key)? {
            continue;
        }
        match known.get(&key) {
            Some(record) => retain_unwanted(host, &key, record, &mut markers)?,
            None => match journals::open(host, &key) {
                Ok((_, Some(record))) => retain_unwanted(host, &key, &record, &mut markers)?,
                Ok((_, None)) if liveness::is_dead_by(host, &markers)? => {}
                // A journal that we may not read keeps all that is its attachment's.
                _ => markers.clear(),
            },
        }
        stale.extend(markers);
    }
    Ok(stale)
}

fn retain_unwanted(
    host: &Host,
    key: &Key,
    record: &Record,
    markers: &mut Vec<OwnerMarker>,
) -> Result<()> {
    if !liveness::is_gone(host, key, record)? {
        let is_wanted = |purpose: Purpose| {
            let mut parts = Part::HELD.into_iter();
            parts.any(|part| part.purposes().contains(&purpose) && record.has(part))
        };
        markers.retain(|marker| !record.is_partial && !is_wanted(marker.purpose));
    }
    Ok(())
}
