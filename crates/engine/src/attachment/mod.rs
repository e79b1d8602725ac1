//! One attachment's record, its journal and its lock; its tags, where it is, and whether it lives.

pub mod ends;
pub mod finder;
pub mod flags;
pub mod inside;
pub mod journals;
pub mod liveness;
pub mod location;
pub mod phase;
pub(crate) mod stranded;
pub mod tags;
pub mod unmanaged;

use std::os::fd::{AsFd, BorrowedFd};

use cni::{AttachmentId, Environment, Key, Target};
use kernel::{Link, Namespace};
use model::{Mandate, NOMAD_ALLOCATION, Record};
use state::RecordFile;

use crate::host::locks::AttachmentLock;
use crate::host::{settings, store};
use crate::{Host, Result};

pub struct Attachment<'h> {
    pub host: &'h Host,
    pub key: Key,
    pub record: Record,
    /// An error if the file must be left alone, as one of a newer format.
    file: journal::Result<RecordFile>,
    /// Whether this call has written any intent, and so may have had effects.
    pub has_written: bool,
    pub mandate: Mandate,
    /// Set where waiting for a server would hold up the healing of other attachments.
    pub is_hurried: bool,
    lock: Option<AttachmentLock>,
}

impl<'h> Attachment<'h> {
    /// Reads an attachment without locking it. Nothing may then be changed.
    pub fn peek(host: &'h Host, id: &AttachmentId) -> Self {
        let key = id.key();
        let (file, record) = match journals::open(host, &key) {
            Ok((file, record)) => (Ok(file), record),
            Err(error) => (Err(error), None),
        };
        let unknown = || Record {
            is_partial: true,
            ..Record::new(id.clone())
        };
        Self {
            host,
            key,
            record: record.unwrap_or_else(unknown),
            file,
            has_written: false,
            mandate: Mandate::Heal,
            is_hurried: false,
            lock: None,
        }
    }

    pub fn lock(host: &'h Host, id: &AttachmentId) -> Result<Self> {
        let lock = Some(AttachmentLock::acquire(host, &id.key())?);
        Ok(Self {
            lock,
            ..Self::peek(host, id)
        })
    }

    /// `None` if a call is at work on it.
    pub fn try_lock(host: &'h Host, id: &AttachmentId) -> Result<Option<Self>> {
        let lock = AttachmentLock::try_acquire(host, &id.key())?;
        Ok(lock.is_some().then(|| Self {
            lock,
            ..Self::peek(host, id)
        }))
    }

    /// Locks `holder` if that is an abandoned allocation of this one's job, whose very address this one asks for.
    /// Also returns that in words.
    pub(crate) fn lock_if_superseded(&self, holder: &Record) -> Result<Option<(Self, String)>> {
        let is_superseded = |holder: &Record| -> Result<bool> {
            Ok(holder.is_of_the_job_of(&self.record)
                && holder.placement.added < self.record.placement.added
                && liveness::is_abandoned(self.host, holder)?)
        };
        if is_superseded(holder)?
            && let Some(locked) = Self::try_lock(self.host, &holder.id)?
            && is_superseded(&locked.record)?
        {
            let id = &self.record.id;
            return Ok(Some((
                locked,
                format!("it is abandoned, and {id} of its job asks for its address"),
            )));
        }
        Ok(None)
    }

    /// Fails if the journal could not be read, or must not be.
    pub fn readable(self) -> Result<Self> {
        let file = Ok(self.file?);
        Ok(Self { file, ..self })
    }

    pub fn has_journal(&self) -> bool {
        self.file.as_ref().is_ok_and(|file| file.journal.exists())
    }

    pub fn is_damaged(&self) -> bool {
        self.file
            .as_ref()
            .is_ok_and(|file| file.journal.is_damaged())
    }

    pub fn lock_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.lock.as_ref().map(AsFd::as_fd)
    }

    /// Whether this program works beneath another call on the same attachment.
    pub fn is_beneath_a_call(&self) -> bool {
        self.lock.as_ref().is_some_and(AttachmentLock::is_borrowed)
    }

    /// Writes the record. One that has nothing left in it takes its journal along.
    pub fn save(&mut self) -> Result<()> {
        let file = match &mut self.file {
            Ok(file) => file,
            Err(error) => {
                cni::warn(error);
                return Ok(());
            }
        };
        let existed = file.journal.exists();
        if !self.record.is_empty() {
            file.write(&self.record)?;
            self.has_written = true;
            if !existed {
                store::note_network(self.host, &self.key, &self.record.id);
            }
        } else if existed {
            phase::remove_journal(file, &self.key)?;
        }
        Ok(())
    }

    /// Writes the record so that it survives a power cut.
    pub fn commit(&mut self) -> Result<()> {
        self.save()?;
        self.sync()
    }

    /// The same for what has been saved.
    pub(crate) fn sync(&mut self) -> Result<()> {
        match &mut self.file {
            Ok(file) if file.journal.exists() => Ok(file.journal.commit()?),
            _ => Ok(()),
        }
    }

    /// Commits the record if it differs from the journal's.
    pub fn commit_changes(&mut self) -> Result<()> {
        self.save()?;
        match &self.file {
            Ok(file) if file.journal.has_uncommitted() => self.sync(),
            _ => Ok(()),
        }
    }

    /// Runs another plugin, and keeps the lock. If that changes the journal, as one of ours may, the
    /// record is read again. So save it first.
    pub fn delegate<T>(
        &mut self,
        more: Environment,
        run: impl FnOnce(Environment) -> cni::Result<T>,
    ) -> Result<T> {
        let Some(lock) = &mut self.lock else {
            return Ok(run(more)?);
        };
        let loan = (settings::LOCK, lock.lend(self.host, &self.key)?.to_string());
        let before = Self::peek(self.host, &self.record.id).record;
        let outcome = run(&[more, &[loan]].concat());
        let after = Self::peek(self.host, &self.record.id);
        if after.record != before {
            self.record = after.record;
        }
        self.file = after.file;
        Ok(outcome?)
    }

    /// Its link on the host.
    pub fn link(&self) -> Result<Option<Link>> {
        tags::link_of(self.host, &self.key, Some(&self.record))
    }

    /// Its interface in `namespace`, if that is a standalone link which is proven to be its own.
    pub fn standalone_link(&self, namespace: &Namespace) -> Result<Option<Link>> {
        tags::standalone_link_of(namespace, &self.key, &self.record)
    }

    pub fn may_write_inside(&self) -> bool {
        self.record.may_write_inside(self.mandate)
    }

    /// After a failed CHECK, Nomad attaches a new namespace and leaves its task in the old one. So
    /// for Nomad, CHECK repairs.
    pub fn is_repaired_by_check(&self, target: &Target) -> bool {
        let is_asked = self.record.final_result().is_some_and(|end| end.repair);
        let by_default = is_asked || is_nomads(target);
        self.host.settings.repair.unwrap_or(by_default) && !self.is_deleted()
    }

    /// The call that a delegate gets for this attachment.
    pub fn target(&self, sandbox: &str) -> Target {
        Target {
            id: self.record.id.clone(),
            sandbox: sandbox.into(),
            args: cni::Args::default(),
        }
    }
}

pub(crate) fn is_nomads(call: &Target) -> bool {
    call.args.get(NOMAD_ALLOCATION).is_some()
}
