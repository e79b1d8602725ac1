//! What is being done to an attachment. No other module changes that.
//!
//! A plugin that works beneath another call of ours leaves it to that call.

use cni::Key;
use kernel::Namespace;
use model::Rebuild;
use netfilter::gate;
use state::RecordFile;

use crate::Result;
use crate::attachment::flags::Flag;
use crate::attachment::{Attachment, liveness};
use crate::error::{best_effort, despite_the_disk};

#[derive(Clone, Copy)]
pub enum Phase<'a> {
    /// The runtime is at work on the list, so any rebuild is off.
    Adding,
    /// Its ADD has succeeded, or been undone whole.
    Added,
    /// It may have its journal before its tags and owner markers.
    Adopting,
    Adopted,
    /// Its interface is about to be made again in this namespace. No packet passes until that is concluded.
    Rebuilding(&'a Namespace),
    /// A DEL has begun, or an ADD has failed and left something. Repair must not put anything back.
    Deleting,
}

impl Attachment<'_> {
    pub fn enter(&mut self, phase: Phase) -> Result<()> {
        match phase {
            Phase::Rebuilding(namespace) => self.begin_rebuild(namespace)?,
            _ if self.is_beneath_a_call() => {}
            Phase::Adding => self.call_off_rebuild()?,
            Phase::Added => Flag::Deleted.clear(&self.key),
            Phase::Adopting => Flag::Adopting.set(&self.key),
            Phase::Adopted => Flag::Adopting.clear(&self.key),
            Phase::Deleting => {
                // The namespace may get another interface of this name.
                best_effort(self.call_off_rebuild());
                if !self.has_journal() {
                    // An earlier DEL may have been killed just as it ended.
                    Flag::Deleted.clear(&self.key);
                } else if !self.host.settings.is_repairing {
                    Flag::Deleted.set(&self.key);
                }
            }
        }
        Ok(())
    }

    pub fn is_deleted(&self) -> bool {
        is_deleted(&self.key)
    }

    pub fn is_being_adopted(&self) -> bool {
        Flag::Adopting.is_set(&self.key)
    }

    /// For a repair that finds the container in a namespace where its list has never been run.
    pub(crate) fn expect_rebuild(&mut self) {
        self.record.rebuild = Some(Rebuild::default());
    }

    fn begin_rebuild(&mut self, namespace: &Namespace) -> Result<()> {
        let in_place = Rebuild {
            is_in_place: !self.record.is_partial,
            ..Rebuild::default()
        };
        self.record.rebuild.get_or_insert(in_place).replayed = 0;
        despite_the_disk(self.save())?;
        Ok(namespace.enter(|| gate::close(&self.key, &self.record.id.ifname))?)
    }

    /// Notes that so many plugins of the runtime's list have had their turn.
    pub(crate) fn note_replayed(&mut self, count: usize) -> Result<()> {
        if let Some(rebuild) = &mut self.record.rebuild {
            rebuild.replayed = count;
        }
        despite_the_disk(self.save())
    }

    /// Lets packets pass, or else records why the replay of its list has failed.
    pub(crate) fn conclude_rebuild(
        &mut self,
        namespace: &Namespace,
        replay: Result<()>,
    ) -> Result<()> {
        let outcome = replay.and_then(|()| Ok(namespace.enter(|| gate::open(&self.key))?));
        match (outcome, &mut self.record.rebuild) {
            (Err(error), Some(rebuild)) => rebuild.failure = Some(error.to_string()),
            (_, rebuild) => *rebuild = None,
        }
        despite_the_disk(self.save())
    }

    fn call_off_rebuild(&mut self) -> Result<()> {
        if self.record.rebuild.is_some()
            && let Some(namespace) = liveness::namespace_of(self.host, &self.record)?
        {
            namespace.enter(|| gate::open(&self.key))?;
        }
        self.record.rebuild = None;
        Ok(())
    }
}

pub fn is_deleted(key: &Key) -> bool {
    Flag::Deleted.is_set(key)
}

/// The note of a DEL outlasts the journal, so that a kill in between leaves nothing to be repaired.
pub(crate) fn remove_journal(file: &mut RecordFile, key: &Key) -> Result<()> {
    Flag::FailedCheck.clear(key);
    Flag::Unmasqueraded.clear(key);
    file.journal.remove()?;
    Flag::Deleted.clear(key);
    Ok(())
}
