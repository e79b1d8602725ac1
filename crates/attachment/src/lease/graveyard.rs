//! Taking addresses from the dead, oldest first, when there are no others.

use std::net::IpAddr;
use std::path::Path;

use cni::{AttachmentId, Key};
use ipam::{LeaseDirectory, RangeSet};

use crate::attachment::Seized;
use crate::error::best_effort;
use crate::{Host, Result, Stamp, State};

/// Why a range set yields no address as things stand.
pub(super) enum Obstacle<'a> {
    Taken(IpAddr),
    Full(&'a RangeSet),
}

/// The dead holders that one ADD has found. Others may get to one first, or to the
/// address that it frees, so the list is kept rather than searched for again.
pub(super) struct Graveyard<'h> {
    host: &'h Host,
    directory: LeaseDirectory,
    of_veths: bool,
    /// The oldest last.
    dead: Vec<(Stamp, IpAddr, AttachmentId)>,
    /// Whether the last search found nobody, not even a holder that a call is at work on.
    barren: bool,
    /// One whose lease outlasts its eviction must not be found again.
    evicted: Vec<Key>,
}

impl<'h> Graveyard<'h> {
    pub fn new(host: &'h Host, directory: &Path, of_veths: bool) -> Self {
        let directory = LeaseDirectory::new(directory);
        Self {
            host,
            directory,
            of_veths,
            dead: Vec::new(),
            barren: false,
            evicted: Vec::new(),
        }
    }

    pub fn is_barren(&self) -> bool {
        self.barren
    }

    /// Looks for the dead that stand in the way of `newcomer`.
    pub fn search(&mut self, obstacle: &Obstacle, newcomer: &AttachmentId) -> Result<&Self> {
        let leases = match obstacle {
            Obstacle::Taken(address) => Vec::from_iter(self.directory.lease(*address)?),
            Obstacle::Full(set) => self
                .directory
                .leases()?
                .into_iter()
                .filter(|lease| set.offers(lease.address))
                .collect(),
        };
        (self.dead, self.barren) = (Vec::new(), true);
        for lease in leases
            .into_iter()
            .filter(|lease| !lease.is_held_by(newcomer))
        {
            let (state, added) = self.host.standing(&self.directory, &lease, self.of_veths)?;
            if let Some(holder) = lease
                .holder
                .filter(|holder| state != State::Live && !self.evicted.contains(&holder.key()))
            {
                self.barren = false;
                self.dead
                    .extend((state == State::Dead).then_some((added, lease.address, holder)));
            }
        }
        self.dead
            .sort_unstable_by_key(|&(added, address, _)| std::cmp::Reverse((added, address)));
        Ok(self)
    }

    /// Locks the oldest that nobody else is at work on.
    pub fn oldest(
        &mut self,
        obstacle: &Obstacle,
        newcomer: &AttachmentId,
    ) -> Result<Option<Seized<'h>>> {
        self.dead.retain(|&(_, address, _)| match obstacle {
            Obstacle::Taken(taken) => address == *taken,
            Obstacle::Full(set) => set.offers(address),
        });
        if self.dead.is_empty() {
            self.search(obstacle, newcomer)?;
        }
        while let Some((_, address, holder)) = self.dead.pop() {
            if let Some(victim) = self.host.seize_dead(&holder)?
                && self
                    .directory
                    .lease(address)?
                    .is_some_and(|lease| lease.is_held_by(&holder))
            {
                return Ok(Some(victim));
            }
        }
        Ok(None)
    }

    pub fn evict(&mut self, mut victim: Seized, why: &str) {
        let reason = format!("it is dead, and {why}");
        // What cannot be removed stays in its journal, and must not block the newcomer.
        best_effort(
            victim
                .attachment
                .reclaim(Some(self.directory.path()), None, &reason),
        );
        self.evicted.push(victim.attachment.key.clone());
    }
}

impl Host {
    /// Locks an attachment that was seen dead, and looks again.
    pub(super) fn seize_dead(&self, id: &AttachmentId) -> Result<Option<Seized<'_>>> {
        match self.seize(id)? {
            Some(seized) if self.is_gone(&seized.attachment.key, &seized.attachment.record)? => {
                Ok(Some(seized))
            }
            _ => Ok(None),
        }
    }
}
