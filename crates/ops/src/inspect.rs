//! Looking at attachments, with only their records to go by. This takes none of their locks.

use std::collections::HashMap;

use cni::{AttachmentId, Key};
use engine::attachment::{Attachment, journals, liveness, phase};
use engine::chain::{replay, verify};
use engine::host::{locks, store};
use engine::resources::Options;
use engine::transition::{self, calls};
use engine::{Depth, Host, Result};
use model::{Claim, Claims, Difference, Liveness, Mode, Record, Waits};

/// One journal.
pub struct Entry {
    pub key: Key,
    /// `None` if nothing of it can be read.
    pub record: Option<Record>,
    pub liveness: Liveness,
    /// What is wrong with the file.
    pub problem: Option<String>,
    /// Whether a DEL has begun and not finished.
    pub is_being_deleted: bool,
}

pub fn entries(host: &Host) -> Result<Vec<Entry>> {
    let entries = store::keys(host)?.into_iter().map(|key| entry(host, key));
    entries.filter_map(Result::transpose).collect()
}

pub fn entry(host: &Host, key: Key) -> Result<Option<Entry>> {
    let (record, problem) = match journals::open(host, &key) {
        Ok((file, None)) if !file.journal.exists() => return Ok(None),
        Ok((file, record)) => {
            let damage = || format!("the journal {:?} is damaged", file.journal.path());
            (record, file.journal.is_damaged().then(damage))
        }
        Err(error) => (None, Some(error.to_string())),
    };
    let liveness = match &record {
        Some(record) => liveness::of_record(host, &key, record)?,
        None => Liveness::Live,
    };
    let is_being_deleted = phase::is_deleted(&key);
    Ok(Some(Entry {
        key,
        record,
        liveness,
        problem,
        is_being_deleted,
    }))
}

/// Whether a call is at work on an attachment, so that a difference may be a passing one.
pub fn is_busy(host: &Host, id: &AttachmentId) -> Result<bool> {
    locks::is_in_flight(host, &id.key())
}

/// How an attachment differs from its record. Where its namespace cannot be reached, only the host's
/// side is compared. A claim that waits its turn is no difference here: see [`waits`].
///
/// If its record is still `with_sound_rules`, its rules are not compared again.
pub fn examine(
    host: &Host,
    id: &AttachmentId,
    depth: Depth,
    with_sound_rules: Option<&Record>,
) -> Result<Vec<Difference>> {
    let mut attachment = Attachment::peek(host, id).readable()?;
    let namespace = liveness::namespace_of(host, &attachment.record)?;
    let mut scope = calls::whole_scope(&attachment.record, namespace.as_ref())?;
    if with_sound_rules == Some(&attachment.record) {
        scope = scope.without_rules();
    }
    let options = Options::new(Mode::Check, namespace.as_ref());
    let mut found = transition::compare(&mut attachment, &scope, options)?;
    found.retain(|difference| !difference.is_a_waiting_claim());
    found.extend(
        attachment
            .record
            .chains
            .iter()
            .filter_map(verify::unfinished_repair),
    );
    found.extend(replay::unfinished(&attachment.record));
    let is_sound = found.iter().all(Difference::is_inside);
    if let (Depth::Delegates, Some(namespace), true) = (depth, &namespace, is_sound) {
        found.extend(verify::drift(&mut attachment, namespace));
    }
    Ok(found)
}

/// The ports that each of these live attachments waits for, as far as there are any.
pub fn waits<'a>(
    host: &Host,
    live: impl Iterator<Item = &'a Record>,
) -> Result<HashMap<Key, Waits>> {
    let mut claims = Claims::default();
    let mut claimants = Vec::new();
    for record in live.filter(|one| one.placement.origin.is_on_same_host(&host.here)) {
        if let Some(claim) = Claim::of(record, || liveness::forgoes_ports(host, record))? {
            claims.insert(claim.clone());
            claimants.push((record, claim));
        }
    }
    let mut all = HashMap::new();
    for (record, claim) in claimants {
        let mut waits = claims.waits_of(&claim);
        // Only its own record knows of a holder that has none, or that has died unnoticed.
        for loss in &record.displaced {
            let mut ports = loss.ports.clone();
            ports.retain(|&port| {
                claims
                    .holder(port)
                    .is_some_and(|holder| holder.id == claim.id)
            });
            if !ports.is_empty() {
                waits
                    .entry(Some(loss.by.clone()))
                    .or_default()
                    .extend(ports);
            }
        }
        if !waits.is_empty() {
            all.insert(record.id.key(), waits);
        }
    }
    Ok(all)
}
