//! The dead whose addresses can be reclaimed, oldest first.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::path::Path;

use cni::{AttachmentId, Key};
use ipam::{LeaseDirectory, RangeSet};
use model::{Liveness, Stamp};

use super::{Links, holder_of};
use crate::attachment::{Attachment, liveness};
use crate::{Error, Host, Result};

/// Why a range set yields no address as things stand.
pub(super) enum Shortage<'a> {
    Taken(IpAddr),
    Full(&'a RangeSet),
}

impl Shortage<'_> {
    pub fn is_eased_by(&self, address: IpAddr) -> bool {
        match self {
            Self::Taken(taken) => address == *taken,
            Self::Full(set) => set.offers(address),
        }
    }
}

/// The dead holders that one ADD has found. Others may get to one first, or to the address that it
/// frees, so the list is kept rather than searched for again.
pub(crate) struct Candidates<'h> {
    host: &'h Host,
    directory: LeaseDirectory,
    links: Links,
    /// The oldest last.
    dead: Vec<(Stamp, IpAddr, AttachmentId)>,
    /// Whether the last search found nobody, not even a holder that a call is at work on.
    is_exhausted: bool,
    /// One whose lease outlasts its reclaim must not be found again.
    tried: Vec<Key>,
    /// Why the last such lease did.
    pub failure: Option<Error>,
}

impl<'h> Candidates<'h> {
    pub fn new(host: &'h Host, directory: &Path, links: Links) -> Self {
        Self {
            host,
            directory: LeaseDirectory::new(directory),
            links,
            dead: Vec::new(),
            is_exhausted: false,
            tried: Vec::new(),
            failure: None,
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.is_exhausted
    }

    pub fn has_tried(&self, key: &Key) -> bool {
        self.tried.contains(key)
    }

    /// Looks for the dead that stand in the way of `newcomer`.
    pub(super) fn search(&mut self, shortage: &Shortage, newcomer: &AttachmentId) -> Result<&Self> {
        let mut leases = match shortage {
            Shortage::Taken(address) => Vec::from_iter(self.directory.lease(*address)?),
            Shortage::Full(_) => self.directory.leases()?,
        };
        leases.retain(|lease| shortage.is_eased_by(lease.address) && !lease.is_held_by(newcomer));
        self.dead.clear();
        self.is_exhausted = true;
        for lease in leases {
            let (liveness, added) = holder_of(self.host, &self.directory, &lease, self.links)?;
            let Some(holder) = lease.holder.filter(|holder| !self.has_tried(&holder.key())) else {
                continue;
            };
            self.is_exhausted &= liveness == Liveness::Live;
            if liveness == Liveness::Dead {
                self.dead.push((added, lease.address, holder));
            }
        }
        self.dead
            .sort_unstable_by_key(|&(added, address, _)| Reverse((added, address)));
        Ok(self)
    }

    /// Locks the oldest that nobody else is at work on, and that is still dead.
    pub(super) fn oldest(
        &mut self,
        shortage: &Shortage,
        newcomer: &AttachmentId,
    ) -> Result<Option<Attachment<'h>>> {
        self.dead
            .retain(|&(_, address, _)| shortage.is_eased_by(address));
        if self.dead.is_empty() {
            self.search(shortage, newcomer)?;
        }
        while let Some((_, address, holder)) = self.dead.pop() {
            if let Some(locked) = Attachment::try_lock(self.host, &holder)?
                && liveness::is_gone(self.host, &locked.key, &locked.record)?
                && self
                    .directory
                    .lease(address)?
                    .is_some_and(|lease| lease.is_held_by(&holder))
            {
                return Ok(Some(locked));
            }
        }
        Ok(None)
    }

    /// What cannot be removed stays in its journal. Another candidate may still do.
    pub fn note_reclaim(&mut self, dead: &Attachment, outcome: Result<()>) {
        if let Err(error) = outcome {
            cni::warn(&error);
            if dead.record.leases().is_some() {
                let refusal = format!("the address of {} cannot be reused yet", dead.record.id);
                self.failure = Some(Error::Several(vec![error, Error::Refused(refusal)]));
            }
        }
        self.tried.push(dead.key.clone());
    }
}
