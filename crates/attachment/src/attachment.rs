//! One attachment under its lock, with its record and journal.

use std::net::IpAddr;

use cni::{AttachmentId, Key, Target};
use journal::{Journal, Lock};
use kernel::{Family, Link, Namespace};
use netfilter::Owner;

use crate::host::{Flag, Guarded};
use crate::witness::DYING;
use crate::{Error, Host, Placement, Record, Result};

/// The `CNI_ARGS` that say whose container this is.
const WORKLOAD_KEYS: [&str; 7] = [
    "NOMAD_NAMESPACE",
    "NOMAD_JOB_ID",
    "NOMAD_GROUP_NAME",
    NOMAD_ALLOCATION,
    "K8S_POD_NAMESPACE",
    "K8S_POD_NAME",
    "K8S_POD_UID",
];
pub(crate) const NOMAD_ALLOCATION: &str = "NOMAD_ALLOC_ID";

pub(crate) struct Attachment<'h> {
    pub host: &'h Host,
    pub key: Key,
    pub record: Record,
    /// An error if the file must be left alone, as one of a newer format.
    journal: journal::Result<Journal>,
    /// Whether this call has written any intent, and so may have had effects.
    pub has_written: bool,
    lock: Option<Lock>,
}

impl Host {
    /// Reads an attachment without locking it.
    pub(crate) fn peek(&self, id: &AttachmentId) -> Attachment<'_> {
        let key = id.key();
        let (journal, record) = match self.journal(&key) {
            Ok((journal, record)) => (Ok(journal), record),
            Err(error) => (Err(error), None),
        };
        Attachment {
            host: self,
            key,
            record: record.unwrap_or(Record::new(id.clone())),
            journal,
            has_written: false,

            lock: None,
        }
    }

    pub(crate) fn open_attachment(&self, id: &AttachmentId) -> Result<Attachment<'_>> {
        let lock = Some(self.lock(Guarded::Record(&id.key()))?);
        Ok(Attachment {
            lock,
            ..self.peek(id)
        })
    }

    pub(crate) fn try_attachment(&self, id: &AttachmentId) -> Result<Option<Attachment<'_>>> {
        Ok(self
            .try_lock(Guarded::Record(&id.key()))?
            .map(|lock| Attachment {
                lock: Some(lock),
                ..self.peek(id)
            }))
    }

    /// Takes all of an attachment's locks, unless a call is at work on it.
    pub(crate) fn seize(&self, id: &AttachmentId) -> Result<Option<Seized<'_>>> {
        let key = id.key();
        let Some(chain) = self.try_lock(Guarded::Chain(&key))? else {
            return Ok(None);
        };
        let attachment = self.try_attachment(id)?;
        // Tried last and not kept, since a `bridge` among the chain's plugins will want it.
        let idle = attachment.is_some() && self.try_lock(Guarded::Ipam(&key))?.is_some();
        Ok(attachment.filter(|_| idle).map(|attachment| Seized {
            attachment,
            _chain: chain,
        }))
    }
}

/// Another call's attachment, which we may change until this is dropped.
pub(crate) struct Seized<'h> {
    pub attachment: Attachment<'h>,
    _chain: Lock,
}

impl Attachment<'_> {
    /// Fails if the journal could not be read, or must not be.
    pub fn readable(self) -> Result<Self> {
        let journal = Ok(self.journal?);
        Ok(Self { journal, ..self })
    }

    pub fn has_journal(&self) -> bool {
        self.journal.as_ref().is_ok_and(Journal::exists)
    }

    pub fn is_damaged(&self) -> bool {
        self.journal.as_ref().is_ok_and(Journal::is_damaged)
    }

    pub fn held_lock(&self) -> Option<&Lock> {
        self.lock.as_ref()
    }

    /// Writes the record. One that has nothing left in it takes its journal along.
    pub fn save(&mut self) -> Result<()> {
        let journal = match &mut self.journal {
            Ok(journal) => journal,
            Err(error) => {
                cni::warn(error);
                return Ok(());
            }
        };
        if !self.record.is_empty() {
            journal.write(&self.record)?;
            self.has_written = true;
        } else if journal.exists() {
            journal.remove()?;
            self.host.set_flag(Flag::Deleted, &self.key, false);
        }
        Ok(())
    }

    /// Writes the record so that it survives a power cut.
    pub fn commit(&mut self) -> Result<()> {
        self.save()?;
        match &mut self.journal {
            Ok(journal) if journal.exists() => Ok(journal.commit()?),
            _ => Ok(()),
        }
    }

    /// Commits the record if it differs from the journal's.
    pub fn commit_changes(&mut self) -> Result<()> {
        self.save()?;
        if self.journal.as_ref().is_ok_and(Journal::has_uncommitted) {
            self.commit()
        } else {
            Ok(())
        }
    }

    /// Runs another plugin, which may be one of ours and need the lock. The record is
    /// read again afterwards, so save it first. The caller holds an outer lock.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> Result<T> {
        if self.lock.take().is_none() {
            return Ok(work());
        }
        let outcome = work();
        match self.host.open_attachment(&self.record.id) {
            Ok(reopened) => {
                *self = Self {
                    has_written: self.has_written,

                    ..reopened
                }
            }
            Err(error) => {
                // Without the lock, nothing more may be written or undone.
                self.has_written = false;
                self.journal = Err(journal::Error::Busy {
                    what: self.record.id.to_string(),
                    cause: std::io::ErrorKind::TimedOut.into(),
                });
                return Err(error);
            }
        }
        Ok(outcome)
    }

    pub fn link(&self) -> Result<Option<Link>> {
        self.host.link_of(&self.key, Some(&self.record))
    }

    pub fn is_deleted(&self) -> bool {
        self.host.is_flagged(Flag::Deleted, &self.key)
    }

    pub fn owner(&self) -> Owner {
        let Record { id, placement, .. } = &self.record;
        Owner {
            key: self.key.clone(),
            id: Some(id.clone()),
            origin: placement.origin.to_string(),
            addresses: self.record.addresses(),
        }
    }

    /// The call that a delegate gets for this attachment.
    pub fn target(&self, sandbox: &str) -> Target {
        Target {
            id: self.record.id.clone(),
            sandbox: sandbox.into(),
            args: cni::Args::default(),
        }
    }

    /// Whether the record already places the attachment in this namespace.
    pub fn is_placed_in(&self, sandbox: &str, namespace: Option<&Namespace>) -> Result<bool> {
        let Placement { origin, cookie, .. } = &self.record.placement;
        let here = (&origin.boot_id, origin.host) == (&self.host.boot_id, self.host.cookie);
        Ok(here && self.record.placement.sandbox == sandbox && *cookie == cookie_of(namespace)?)
    }

    /// Puts the attachment in the caller's namespace, unless it still lives in another.
    pub fn place(&mut self, target: &Target, namespace: Option<&Namespace>) -> Result<()> {
        if let Some(namespace) = namespace
            && !deadline::poll(DYING, || {
                self.lives_outside(namespace).map(|elsewhere| !elsewhere)
            })?
        {
            let (id, old) = (&self.record.id, &self.record.placement.sandbox);
            let link = self.link()?.map_or(String::new(), |link| {
                format!(" through the link {:?}", link.name)
            });
            return Err(Error::Refused(format!(
                "{id} is still attached to another network namespace (last at {old:?}){link}: send \
                 its DEL, or end that namespace"
            )));
        }
        let moved = !self.is_placed_in(&target.sandbox, namespace)?;
        let origin = self
            .host
            .origin(self.record.interface.is_some() || self.link()?.is_some());
        let placement = &mut self.record.placement;
        if moved {
            (placement.added, placement.cookie) = (self.host.now()?, cookie_of(namespace)?);
            placement.sandbox.clone_from(&target.sandbox);
        }
        placement.origin = origin;
        let labels = WORKLOAD_KEYS.into_iter().filter_map(|key| {
            Some((
                key.into(),
                target.args.get(key)?.chars().take(256).collect(),
            ))
        });
        placement.workload.extend(labels);
        self.record.dead_since = None;
        Ok(())
    }

    fn lives_outside(&self, namespace: &Namespace) -> Result<bool> {
        if let Some(link) = self.link()? {
            return Ok(!self.host.leads_into(&link, namespace)?);
        }
        // Without a witness, the best evidence is the old namespace itself.
        let placement = &self.record.placement;
        if placement.origin.witnessed || placement.cookie == namespace.route_socket().cookie()? {
            return Ok(false);
        }
        let Some(old) = self.host.namespace_of(&self.record)? else {
            return Ok(false);
        };
        let present = addresses_inside(&old, &self.record.id.ifname)?;
        Ok(self
            .record
            .addresses()
            .iter()
            .any(|address| present.contains(address)))
    }
}

fn cookie_of(namespace: Option<&Namespace>) -> Result<Option<u64>> {
    Ok(namespace
        .map(|namespace| namespace.route_socket().cookie())
        .transpose()?
        .flatten())
}

/// The addresses on the container's interface `ifname`.
pub(crate) fn addresses_inside(namespace: &Namespace, ifname: &str) -> Result<Vec<IpAddr>> {
    let (stack, mut addresses) = (namespace.route_socket(), Vec::new());
    if let Some(link) = stack.link_named(ifname)? {
        for family in Family::BOTH {
            addresses.extend(
                stack
                    .addresses_on(&link, family)?
                    .iter()
                    .map(|address| address.ip()),
            );
        }
    }
    Ok(addresses)
}
