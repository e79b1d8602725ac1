//! A locked lease directory that agrees with the journals, and its index.
//!
//! Lease files may be on tmpfs, torn by a power cut, or written by the reference
//! plugin. A survey squares them with the journals and the kernel, and indexes
//! them by holder in `/run`. It is repeated only when the directory has changed
//! behind our back, so the usual call reads no other attachment's files.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;

use cni::{AttachmentId, Key};
use ipam::{Lease, LeaseDirectory, LockedDirectory};

use super::index::Index;
use crate::host::Flag;
use crate::{Error, Host, Origin, Record, Result, State};

/// The directory's revision when the index last agreed with it.
const REVISION: &str = "revision";
/// Addresses that a stranger's link has without a lease.
const UNLEASED: &str = "unleased";

pub(crate) struct Pool<'h> {
    host: &'h Host,
    pub leases: LockedDirectory,
    index: Index,
    /// Why the survey could not restore every lease. Leases can then be freed, but none granted.
    shortfall: Option<Error>,
    changing: bool,
}

fn joined(addresses: &[IpAddr]) -> Option<String> {
    (!addresses.is_empty()).then(|| {
        addresses
            .iter()
            .map(|address| format!("{address}\n"))
            .collect()
    })
}

impl<'h> Pool<'h> {
    pub fn open(host: &'h Host, directory: &Path) -> Result<Self> {
        let leases = LeaseDirectory::new(directory).lock()?;
        let mut pool = Self {
            host,
            leases,
            index: Index::new(host.run_path("leases", directory)),
            shortfall: None,
            changing: false,
        };
        if pool.index.read(REVISION)? != pool.revision()? {
            pool.survey()?;
        }
        Ok(pool)
    }

    pub fn open_existing(host: &'h Host, directory: &Path) -> Result<Option<Self>> {
        LeaseDirectory::new(directory)
            .exists()
            .then(|| Self::open(host, directory))
            .transpose()
    }

    fn revision(&self) -> Result<String> {
        Ok(format!("{} {}", self.host.boot_id, self.leases.revision()?))
    }

    /// Call before any change to a lease or to a journal's claim on one. Unless
    /// [`Pool::close`] follows, the next call makes a survey.
    pub fn begin(&mut self) {
        if !std::mem::replace(&mut self.changing, true) {
            self.index.write(REVISION, None);
        }
    }

    pub fn close(&mut self) -> Result<()> {
        if std::mem::take(&mut self.changing) && self.shortfall.is_none() {
            self.index.write(REVISION, Some(&self.revision()?));
        }
        Ok(())
    }

    /// Fails if some attachment's address may lack its lease.
    pub fn whole(mut self) -> Result<Self> {
        self.shortfall.take().map_or(Ok(self), Err)
    }

    fn listed(&self, name: &str) -> Result<Vec<IpAddr>> {
        Ok(self
            .index
            .read(name)?
            .lines()
            .filter_map(|line| line.parse().ok())
            .collect())
    }

    pub fn held_by(&self, id: &AttachmentId) -> Result<Vec<IpAddr>> {
        let mut held = Vec::new();
        for address in [
            self.listed(&id.key())?,
            self.listed(&id.without_ifname().key())?,
        ]
        .concat()
        {
            if !held.contains(&address)
                && self
                    .leases
                    .lease(address)?
                    .is_some_and(|lease| lease.is_held_by(id))
            {
                held.push(address);
            }
        }
        Ok(held)
    }

    /// Whether a link that is not `id`'s has this address, lease or no lease.
    pub fn is_in_use(&self, id: &AttachmentId, address: IpAddr) -> Result<bool> {
        Ok(self
            .host
            .rival_link(&id.network, address, Some(&id.key()))?
            .is_some()
            || (self.listed(UNLEASED)?.contains(&address)
                && self.host.stranger_may_use(address)?))
    }

    /// The attachment that last took an address for this `stickyBy` digest.
    pub fn predecessor(&self, sticky: &str) -> Result<Option<Key>> {
        Ok(Key::parse(&self.index.read(&format!("sticky-{sticky}"))?))
    }

    pub fn set_predecessor(&self, sticky: &str, key: Option<&Key>) {
        self.index
            .write(&format!("sticky-{sticky}"), key.map(|key| &**key));
    }

    pub fn grant(
        &mut self,
        id: &AttachmentId,
        addresses: &[IpAddr],
        origin: &Origin,
    ) -> Result<()> {
        self.begin();
        let (mut held, note) = (self.held_by(id)?, origin.to_string());
        for &address in addresses {
            // A note from an earlier boot would make the lease look dead.
            let is_exact = self
                .leases
                .lease(address)?
                .is_some_and(|lease| lease.holder.as_ref() == Some(id));
            if !is_exact || self.leases.note(address).is_some_and(|old| old != note) {
                self.leases.write(address, id, &note)?;
            }
            held.extend((!held.contains(&address)).then_some(address));
        }
        self.index.write(&id.key(), joined(&held).as_deref());
        Ok(())
    }

    /// Frees all of `id`'s leases but `kept`, and any garbled one among `formerly`.
    pub fn release(
        &mut self,
        id: &AttachmentId,
        kept: &[IpAddr],
        formerly: &[IpAddr],
    ) -> Result<()> {
        let (kept_here, mut freed): (Vec<_>, Vec<_>) = self
            .held_by(id)?
            .into_iter()
            .partition(|address| kept.contains(address));
        for &address in formerly.iter().filter(|address| !kept.contains(address)) {
            if self
                .leases
                .lease(address)?
                .is_some_and(|lease| lease.holder.is_none())
                && !self.is_in_use(id, address)?
            {
                freed.push(address);
            }
        }
        if freed.is_empty() && !kept.is_empty() {
            return Ok(());
        }
        self.begin();
        freed
            .into_iter()
            .try_for_each(|address| self.leases.remove(address))?;
        if kept.is_empty() {
            self.index.write(&id.without_ifname().key(), None);
            let sticky = self
                .host
                .journal(&id.key())
                .ok()
                .and_then(|(_, record)| record?.leases?.sticky);
            if let Some(sticky) = sticky
                && self.predecessor(&sticky)? == Some(id.key())
            {
                self.set_predecessor(&sticky, None);
            }
        }
        self.index.write(&id.key(), joined(&kept_here).as_deref());
        Ok(())
    }

    pub fn survey(&mut self) -> Result<()> {
        self.begin();
        self.index.clear();

        let strangers = self.host.strangers()?.unwrap_or_default();
        let in_use: Vec<_> = strangers
            .into_iter()
            .flat_map(|stranger| stranger.addresses)
            .collect();
        self.shortfall = self.restore(&in_use).err();

        let mut holdings: HashMap<_, Vec<_>> = HashMap::new();
        let leases = self.leases.leases()?;
        for Lease { address, holder } in &leases {
            holdings
                .entry(holder.as_ref().map(AttachmentId::key))
                .or_default()
                .push(*address);
        }
        for (key, addresses) in &holdings {
            if let Some(key) = key {
                self.index.write(key, joined(addresses).as_deref());
            }
        }
        let is_leased = |address: &IpAddr| {
            leases
                .iter()
                .any(|lease| lease.address == *address && lease.holder.is_some())
        };
        let unleased: Vec<_> = in_use
            .into_iter()
            .filter(|address| !is_leased(address) && !address.is_loopback())
            .collect();
        self.index.write(UNLEASED, joined(&unleased).as_deref());
        self.close()
    }

    /// Gives each journal's addresses their leases, and removes the garbled leases that no link
    /// needs.
    fn restore(&self, in_use: &[IpAddr]) -> Result<()> {
        let mut claims = Vec::new();
        for (key, record) in self.host.records()? {
            let is_here = record
                .leases
                .as_ref()
                .is_some_and(|leases| leases.directory == self.leases.path());
            if is_here && !self.host.is_flagged(Flag::Deleted, &key) {
                claims.push((
                    !self.host.is_gone(&key, &record)?,
                    record.placement.added,
                    record,
                ));
            }
        }
        // Of two records that claim one address, the live one wins, then the newer.
        claims.sort_unstable_by_key(|&(live, added, _)| (live, added));
        let mut winners = HashMap::new();
        for (live, _, record) in &claims {
            for leases in record.leases.iter() {
                winners.extend(
                    leases
                        .addresses
                        .iter()
                        .map(|&address| (address, (*live, record))),
                );
                if let Some(sticky) = &leases.sticky {
                    self.set_predecessor(sticky, Some(&record.id.key()));
                }
            }
        }
        for (&address, &(live, record)) in &winners {
            if (live || !in_use.contains(&address)) && self.yields_to(address, record)? {
                self.leases
                    .write(address, &record.id, &record.placement.origin.to_string())?;
            }
        }
        for Lease { address, .. } in self
            .leases
            .leases()?
            .into_iter()
            .filter(|lease| lease.holder.is_none())
        {
            if !in_use.contains(&address)
                && self
                    .host
                    .rival_link(self.leases.network(), address, None)?
                    .is_none()
            {
                self.leases.remove(address)?;
            }
        }
        Ok(())
    }

    /// Whether the lease on `address` is not `record`'s, and may become so.
    fn yields_to(&self, address: IpAddr, record: &Record) -> Result<bool> {
        let Some(
            lease @ Lease {
                holder: Some(_), ..
            },
        ) = self.leases.lease(address)?
        else {
            return Ok(true);
        };
        if lease.is_held_by(&record.id) {
            return Ok(false);
        }
        Ok(match self.host.standing(&self.leases, &lease, false)? {
            (State::Dead, _) => true,
            // It has only just come back, and lost the address in an earlier boot.
            (State::InFlight, added) => added < record.placement.added,
            (State::Live, _) => false,
        })
    }
}
