//! What the operator's command asks of the engine: the same passes, with only the journal to go by.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cni::{AttachmentId, Key};
use ipam::{LeaseDirectory, RangeSet};
use kernel::Namespace;

use crate::attachment::Attachment;
use crate::flows::StaleFlows;
use crate::host::Flag;
use crate::pass::{Aim, Pass};
use crate::{Chain, Error, Host, Part, Record, Result, State};

/// One journal.
pub struct Entry {
    pub key: Key,
    /// `None` if nothing of it can be read.
    pub record: Option<Record>,
    pub state: State,
    /// What is wrong with the file.
    pub problem: Option<String>,
    /// Whether a DEL has begun and not finished.
    pub deleting: bool,
}

/// How far a look at an attachment goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// What Holdfast made. This runs no plugin.
    Own,
    /// Also the CHECK of each plugin that a `checkpoint` ran.
    Delegates,
}

/// The outcome of a repair.
#[derive(Debug, Default)]
pub struct Repair {
    pub mended: Vec<String>,
    /// What is still wrong afterwards.
    pub remaining: Vec<String>,
}

pub struct RangeUse {
    pub network: String,
    pub directory: PathBuf,
    pub set: RangeSet,
    /// Leases whose holder lives, or may.
    pub live: u64,
    /// Leases that an ADD would reclaim.
    pub dead: u64,
}

impl Host {
    /// Every journal, newest first. Like all that only looks, this takes no lock.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for key in self.keys()? {
            let (record, problem) = match self.journal(&key) {
                // It was removed since the listing.
                Ok((journal, None)) if !journal.exists() => continue,
                Ok((journal, record)) => (
                    record,
                    journal
                        .is_damaged()
                        .then(|| format!("the journal {:?} is damaged", journal.path())),
                ),
                Err(error) => (None, Some(error.to_string())),
            };
            let (state, deleting) = (
                self.state(&key, record.as_ref(), None)?,
                self.is_flagged(Flag::Deleted, &key),
            );
            entries.push(Entry {
                key,
                record,
                state,
                problem,
                deleting,
            });
        }
        entries.sort_by_key(|entry| {
            std::cmp::Reverse(entry.record.as_ref().map(|record| record.placement.added))
        });
        Ok(entries)
    }

    /// Whether a call is at work on an attachment, so that a difference may be a passing one.
    pub fn is_busy(&self, id: &AttachmentId) -> Result<bool> {
        self.is_in_flight(&id.key())
    }

    /// How an attachment differs from its journal. Where its namespace cannot be reached, only the host's side is compared.
    pub fn examine(&self, id: &AttachmentId, depth: Depth) -> Result<Vec<String>> {
        let mut attachment = self.peek(id).readable()?;
        let namespace = self.namespace_of(&attachment.record)?;
        let mut differences =
            attachment.observe(&Pass::new(Aim::Observe, namespace.as_ref()), &Part::ALL)?;
        if let Some(namespace) =
            namespace.filter(|_| depth == Depth::Delegates && differences.is_empty())
        {
            let sandbox = attachment.record.placement.sandbox.clone();
            differences.extend(
                attachment
                    .verify_chains(&sandbox, &namespace, false)
                    .err()
                    .map(|error| error.to_string()),
            );
        }
        Ok(differences)
    }

    /// Repairs attachments in the order given, which should be newest first, since the newest has the right to a port.
    /// A path beside one is a new, empty namespace to rebuild it in.
    ///
    /// An attachment that a call is at work on gets [`Error::Contended`]. One that is dead, or that a DEL has begun on, is left alone.
    pub fn repair(
        &self,
        attachments: &[(AttachmentId, Option<String>)],
        depth: Depth,
    ) -> Result<Vec<Result<Repair>>> {
        let mut flows = StaleFlows::default();
        let outcomes = attachments
            .iter()
            .map(|(id, sandbox)| self.repair_one(id, sandbox.as_deref(), depth, &mut flows))
            .collect();
        // One walk over the tracked flows serves them all.
        flows.clear(self).map(|()| outcomes)
    }

    fn repair_one(
        &self,
        id: &AttachmentId,
        new_sandbox: Option<&str>,
        depth: Depth,
        flows: &mut StaleFlows,
    ) -> Result<Repair> {
        let mut seized = self
            .seize(id)?
            .ok_or_else(|| Error::Contended(id.to_string()))?;
        let attachment = &mut seized.attachment;
        let namespace =
            match new_sandbox.map(Path::new) {
                Some(path) if Namespace::is_current(path) => {
                    return Err(Error::Refused(format!(
                        "{path:?} is the host's own network namespace"
                    )));
                }
                Some(path) => Some(Namespace::open(path)?.ok_or_else(|| {
                    Error::Refused(format!("{path:?} is not a network namespace"))
                })?),
                None => self.namespace_of(&attachment.record)?,
            };
        if attachment.record.is_empty()
            || attachment.is_deleted()
            || (namespace.is_none() && self.is_gone(&attachment.key, &attachment.record)?)
        {
            return Ok(Repair::default());
        }
        let origin = &attachment.record.placement.origin;
        if origin.boot_id == self.boot_id && origin.host != self.cookie {
            return Err(Error::Refused(format!(
                "{id} was attached from another host namespace: repair it from there"
            )));
        }
        let sandbox = new_sandbox.map_or(attachment.record.placement.sandbox.clone(), String::from);
        let mut pass = Pass::new(Aim::Repair, namespace.as_ref());
        pass.stale_flows = std::mem::take(flows);
        let outcome =
            attachment.repair_leaving_flows(&attachment.target(&sandbox), &mut pass, &Part::ALL);
        *flows = std::mem::take(&mut pass.stale_flows);
        outcome?;

        let mut mended = std::mem::take(&mut pass.differences);
        if let Some(namespace) = namespace
            .as_ref()
            .filter(|_| depth == Depth::Delegates || new_sandbox.is_some())
        {
            mended.extend(attachment.verify_chains(&sandbox, namespace, true)?);
        }
        // A pass that mends either succeeds or fails, except over these.
        let mut remaining = attachment.observe(&pass, &[Part::Checkpoint])?;
        remaining.extend(
            attachment
                .record
                .displaced
                .iter()
                .map(crate::Displacement::describe),
        );
        mended.retain(|difference| !remaining.contains(difference));
        Ok(Repair { mended, remaining })
    }

    /// How full each range set is that one of `entries` has an address from.
    pub fn range_use(&self, entries: &[Entry]) -> Result<Vec<RangeUse>> {
        let leases = entries
            .iter()
            .filter_map(|entry| entry.record.as_ref()?.leases.as_ref());
        let sets: BTreeSet<_> = leases
            .flat_map(|leases| leases.sets.iter().map(|set| (&leases.directory, set)))
            .collect();
        sets.into_iter()
            .map(|(path, set)| self.use_of(path, set))
            .collect()
    }

    pub fn use_of(&self, lease_directory: &Path, set: &RangeSet) -> Result<RangeUse> {
        let directory = LeaseDirectory::new(lease_directory);
        let mut used = RangeUse {
            network: directory.network().into(),
            directory: lease_directory.into(),
            set: set.clone(),
            live: 0,
            dead: 0,
        };
        for lease in directory
            .leases()?
            .iter()
            .filter(|lease| set.offers(lease.address))
        {
            let is_dead =
                lease.holder.is_none() || self.standing(&directory, lease, false)?.0 == State::Dead;
            *if is_dead {
                &mut used.dead
            } else {
                &mut used.live
            } += 1;
        }
        Ok(used)
    }
}

impl Attachment<'_> {
    fn verify_chains(
        &mut self,
        sandbox: &str,
        namespace: &Namespace,
        repairs: bool,
    ) -> Result<Vec<String>> {
        let (target, mut mended) = (self.target(sandbox), Vec::new());
        for slot in 0..self.record.chains.len() {
            if let Some(result) = self
                .record
                .chains
                .get(slot)
                .and_then(Chain::result)
                .cloned()
            {
                mended.extend(self.verify_chain(slot, &result, &target, namespace, repairs)?);
            }
        }
        Ok(mended)
    }
}
