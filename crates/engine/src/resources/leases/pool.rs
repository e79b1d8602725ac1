//! A locked lease directory that agrees with the journals, and its index.
//!
//! Lease files may be on tmpfs, torn by a power cut, or written by the reference plugin. A survey
//! squares them with the journals and the kernel, and indexes them by holder in `/run`. It is repeated
//! only when a change behind our back may concern a journal, so the usual call reads no other
//! attachment's files.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use cni::{AttachmentId, Key};
use ipam::{Lease, LeaseDirectory, LockedDirectory, Revision};
use model::{Liveness, Origin, Record};
use serde::{Deserialize, Serialize};

use super::index::Index;
use super::{Former, Links, holder_of};
use crate::attachment::{liveness, phase, tags, unmanaged};
use crate::host::{notes, store};
use crate::{Error, Host, Result};

/// The last [`Agreement`].
const REVISION: &str = "revision";
/// The leases that no journal claims.
const FOREIGN: &str = "foreign";
/// The path of the lease directory.
const DIRECTORY: &str = "directory";
const INDEX: &str = "leases";
/// Addresses that a link has with neither a lease nor a tag on the host.
const UNLEASED: &str = "unleased";
/// Each removed foreign lease stays in the index, until there are so many that a survey clears them out.
const MOST_UNLEASED: usize = 64;

/// The directory when the index agreed with it.
#[derive(Serialize, Deserialize)]
struct Agreement {
    boot_id: String,
    revision: Revision,
    leases: usize,
}

pub(crate) struct Pool<'h> {
    host: &'h Host,
    pub leases: LockedDirectory,
    index: Index,
    /// Why the survey could not restore every lease. Leases can then be freed, but none granted.
    shortfall: Option<Error>,
    is_changing: bool,
    /// How many leases there are.
    count: usize,
}

impl<'h> Pool<'h> {
    pub fn open(host: &'h Host, directory: &Path) -> Result<Self> {
        let mut pool = Self {
            host,
            leases: LeaseDirectory::new(directory).lock()?,
            index: Index::new(notes::run_path(host, INDEX, directory)),
            shortfall: None,
            is_changing: false,
            count: 0,
        };
        let last = serde_json::from_str::<Agreement>(&pool.index.read(REVISION)?).ok();
        let is_indexed = match last.filter(|last| last.boot_id == host.here.boot_id) {
            Some(last) => pool.catch_up(&last)?,
            None => false,
        };
        if !is_indexed {
            pool.survey()?;
        }
        Ok(pool)
    }

    /// Indexes the leases that other programs have made or removed for their own containers. Returns
    /// false if anything else has changed.
    fn catch_up(&mut self, last: &Agreement) -> Result<bool> {
        let revision = self.leases.revision()?;
        self.count = last.leases;
        if revision == last.revision || revision.identity != last.revision.identity {
            return Ok(revision == last.revision);
        }
        let (present, mut new) = (self.leases.addresses()?, HashMap::new());
        for &address in &present {
            if self.leases.may_be_newer(address, last.revision) {
                let Some(holder) = self.leases.lease(address)?.and_then(|lease| lease.holder)
                else {
                    return Ok(false);
                };
                if !self.listed(&holder.key())?.contains(&address) {
                    new.insert(address, holder.key());
                }
            }
        }
        let stays = |one: &IpAddr| present.binary_search(one).is_ok() && !new.contains_key(one);
        let (mut foreign, gone): (Vec<_>, Vec<_>) =
            self.listed(FOREIGN)?.into_iter().partition(stays);
        let is_explained = present.len() + gone.len() == last.leases + new.len();
        // A lease can be removed from under a running container.
        let unleased = BTreeSet::from_iter(self.listed(UNLEASED)?.into_iter().chain(gone.clone()));
        if !is_explained || (!gone.is_empty() && unleased.len() > MOST_UNLEASED) {
            return Ok(false);
        }
        self.begin();
        for (&address, key) in &new {
            self.set_list(key, &[self.listed(key)?, vec![address]].concat());
        }
        foreign.extend(new.keys());
        self.set_list(FOREIGN, &foreign);

        self.set_list(UNLEASED, &Vec::from_iter(unleased));
        self.count = present.len();
        self.close().map(|()| true)
    }

    /// Call for the leases that we take over or free.
    fn no_longer_foreign(&self, addresses: &[IpAddr]) -> Result<()> {
        let mut foreign = self.listed(FOREIGN)?;
        if foreign
            .extract_if(.., |one| addresses.contains(one))
            .count()
            > 0
        {
            self.set_list(FOREIGN, &foreign);
        }
        Ok(())
    }

    pub fn open_existing(host: &'h Host, directory: &Path) -> Result<Option<Self>> {
        let exists = LeaseDirectory::new(directory).exists();
        exists.then(|| Self::open(host, directory)).transpose()
    }

    /// Call before any change to a lease or to a journal's claim on one. Unless [`Pool::close`]
    /// follows, the next call makes a survey.
    pub fn begin(&mut self) {
        if !std::mem::replace(&mut self.is_changing, true) {
            self.index.write(REVISION, None);
        }
    }

    pub fn close(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_changing) && self.shortfall.is_none() {
            let agreement = serde_json::to_string(&Agreement {
                boot_id: self.host.here.boot_id.clone(),
                revision: self.leases.revision()?,
                leases: self.count,
            });
            self.index.write(REVISION, agreement.ok().as_deref());
        }
        Ok(())
    }

    /// Fails if some attachment's address may lack its lease.
    pub fn whole(mut self) -> Result<Self> {
        self.shortfall.take().map_or(Ok(self), Err)
    }

    fn listed(&self, name: &str) -> Result<Vec<IpAddr>> {
        let text = self.index.read(name)?;
        Ok(text.lines().filter_map(|line| line.parse().ok()).collect())
    }

    fn set_list(&self, name: &str, addresses: &[IpAddr]) {
        let text: String = addresses.iter().map(|one| format!("{one}\n")).collect();
        self.index
            .write(name, Some(&*text).filter(|text| !text.is_empty()));
    }

    fn listed_for(&self, id: &AttachmentId) -> Result<Vec<IpAddr>> {
        Ok([
            self.listed(&id.key())?,
            self.listed(&id.without_ifname().key())?,
        ]
        .concat())
    }

    pub fn held_by(&self, id: &AttachmentId) -> Result<Vec<IpAddr>> {
        let mut held = Vec::new();
        for address in self.listed_for(id)? {
            if !held.contains(&address)
                && self
                    .leases
                    .lease(address)?
                    .is_some_and(|one| one.is_held_by(id))
            {
                held.push(address);
            }
        }
        Ok(held)
    }

    /// Whether a link that is not `id`'s has this address, lease or no lease.
    pub fn is_in_use(&self, id: &AttachmentId, address: IpAddr) -> Result<bool> {
        Ok(tags::other_link_with(self.host, id, address)?.is_some()
            || (self.listed(UNLEASED)?.contains(&address)
                && (unmanaged::unmanaged_link_may_have(self.host, address)?
                    || self.unlisted_addresses(Some(&id.key()))?.contains(&address))))
    }

    /// Those of our links that no tag on the host shows, but for one attachment's.
    fn unlisted_addresses(&self, except: Option<&Key>) -> Result<Vec<IpAddr>> {
        let host = self.host;
        let inside = tags::links_inside(host)?.into_iter();
        let full = host.socket.links()?.into_iter().filter(tags::is_full);
        let mut addresses = Vec::new();
        for (namespace, link) in inside
            .map(|(id, link)| (Some(id), link))
            .chain(full.map(|link| (None, link)))
        {
            let mut keys = tags::keys_inside(&link).chain(tags::key_on(&link));
            if keys.all(|key| Some(&key) != except) {
                addresses.extend(tags::all_addresses_of(
                    host,
                    &link,
                    namespace,
                    self.leases.network(),
                )?);
            }
        }
        Ok(addresses)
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
        let mut held = self.held_by(id)?;
        let note = origin.to_string();
        for &address in addresses {
            let lease = self.leases.lease(address)?;
            self.count += usize::from(lease.is_none());
            let is_exact = lease.is_some_and(|lease| lease.holder.as_ref() == Some(id));
            // A note from an earlier boot would make the lease look dead.
            if !is_exact || self.leases.note(address).is_some_and(|old| old != note) {
                self.leases.write(address, id, &note)?;
            }
            if !held.contains(&address) {
                held.push(address);
            }
        }
        self.set_list(&id.key(), &held);
        self.no_longer_foreign(addresses)
    }

    /// Frees all of `id`'s leases but `kept`, and any garbled one that it has had.
    pub fn release(&mut self, id: &AttachmentId, kept: &[IpAddr], former: &Former) -> Result<()> {
        let mut addresses = [&self.listed_for(id)?, &*former.addresses].concat();
        addresses.sort_unstable();
        addresses.dedup();
        let (still_held, others): (Vec<_>, Vec<_>) =
            addresses.into_iter().partition(|one| kept.contains(one));
        let mut freed = Vec::new();
        for address in others {
            if let Some(lease) = self.leases.lease(address)?
                && (lease.is_held_by(id)
                    || (lease.holder.is_none() && !self.is_in_use(id, address)?))
            {
                freed.push(address);
            }
        }
        if freed.is_empty() && !kept.is_empty() {
            return Ok(());
        }
        self.begin();
        self.no_longer_foreign(&freed)?;
        self.count = self.count.saturating_sub(freed.len());
        freed
            .into_iter()
            .try_for_each(|address| self.leases.remove(address))?;
        if kept.is_empty() {
            self.set_list(&id.without_ifname().key(), &[]);
            if let Some(sticky) = &former.sticky
                && self.predecessor(sticky)? == Some(id.key())
            {
                self.set_predecessor(sticky, None);
            }
        }
        self.set_list(&id.key(), &still_held);
        Ok(())
    }

    pub fn survey(&mut self) -> Result<()> {
        self.begin();
        self.index.clear();
        self.index.write(DIRECTORY, self.leases.path().to_str());
        let unmanaged = unmanaged::unmanaged_addresses(self.host)?.unwrap_or_default();
        let mut in_use: HashSet<_> = unmanaged.into_keys().collect();
        in_use.extend(self.unlisted_addresses(None)?);
        let claimed;
        (claimed, self.shortfall) = match self.restore(&in_use) {
            Ok(claimed) => (claimed, None),
            Err(error) => (HashSet::new(), Some(error)),
        };

        let mut holdings: HashMap<_, Vec<_>> = HashMap::new();
        let leases = self.leases.leases()?;
        self.count = leases.len();
        let foreign = leases
            .iter()
            .map(|lease| lease.address)
            .filter(|one| !claimed.contains(one));
        self.set_list(FOREIGN, &Vec::from_iter(foreign));
        for Lease { address, holder } in leases {
            if let Some(holder) = holder {
                holdings.entry(holder.key()).or_default().push(address);
                in_use.remove(&address);
            }
        }
        for (key, addresses) in &holdings {
            self.set_list(key, addresses);
        }
        in_use.retain(|address| !address.is_loopback());
        self.set_list(UNLEASED, &Vec::from_iter(in_use));
        self.close()
    }

    /// Gives each journal's addresses their leases, and removes the garbled leases that no link needs.
    /// Returns the journals' addresses.
    fn restore(&self, in_use: &HashSet<IpAddr>) -> Result<HashSet<IpAddr>> {
        let (host, network) = (self.host, self.leases.network());
        let records = store::records_of(host, network)?;
        let tagged: HashSet<_> = host
            .socket
            .links()?
            .iter()
            .filter_map(tags::key_on)
            .collect();
        let mut claims = Vec::new();
        for record in &records {
            let key = record.id.key();
            if let Some(leases) = record
                .leases()
                .filter(|one| self.leases.is_at(&one.directory))
                && !phase::is_deleted(&key)
            {
                // After a reboot there may be thousands, which need no look at the kernel each.
                let may_live =
                    record.placement.origin.boot_id == host.here.boot_id || tagged.contains(&key);
                let is_live = may_live && !liveness::is_gone(host, &key, record)?;
                claims.push((is_live, record, leases));
            }
        }
        // Of two records that claim one address, the live one wins, then the newer.
        claims.sort_unstable_by_key(|&(is_live, record, _)| (is_live, record.placement.added));
        let mut winners = HashMap::new();
        for &(is_live, record, leases) in &claims {
            winners.extend(
                leases
                    .addresses
                    .iter()
                    .map(|&address| (address, (is_live, record))),
            );
            if let Some(sticky) = &leases.sticky {
                self.set_predecessor(sticky, Some(&record.id.key()));
            }
        }
        for (&address, &(is_live, record)) in &winners {
            if (is_live || !in_use.contains(&address)) && self.yields_to(address, record)? {
                self.leases
                    .write(address, &record.id, &record.placement.origin.to_string())?;
            }
        }
        for Lease { address, holder } in self.leases.leases()? {
            if holder.is_none()
                && !in_use.contains(&address)
                && tags::link_with(host, network, address)?.is_none()
            {
                self.leases.remove(address)?;
            }
        }
        let claimed = winners.into_keys().collect();
        host.surveyed.replace(Some(records));
        Ok(claimed)
    }

    /// Whether the lease on `address` is not `record`'s, and may become so.
    fn yields_to(&self, address: IpAddr, record: &Record) -> Result<bool> {
        let Some(lease) = self
            .leases
            .lease(address)?
            .filter(|one| one.holder.is_some())
        else {
            return Ok(true);
        };
        if lease.is_held_by(&record.id) {
            return Ok(false);
        }
        Ok(
            match holder_of(self.host, &self.leases, &lease, Links::Any)? {
                (Liveness::Dead, _) => true,
                // It has only just come back, and lost the address in an earlier boot.
                (Liveness::InFlight, added) => added < record.placement.added,
                (Liveness::Live, _) => false,
            },
        )
    }
}

/// Removes the index of each lease directory that has gone, or has no lease.
pub fn remove_idle_indexes(host: &Host) -> Result<()> {
    for index in notes::run_paths(INDEX)? {
        let path = notes::read(&index.join(DIRECTORY))?;
        let directory = LeaseDirectory::new(Path::new(&path));
        // Other journals have indexes of their own.
        if index != notes::run_path(host, INDEX, directory.path()) {
            continue;
        }
        let _lock = directory.exists().then(|| directory.lock()).transpose()?;
        if directory.addresses()?.is_empty() {
            fs::remove_dir_all(&index).map_err(journal::Error::on("remove", &index))?;
        }
    }
    Ok(())
}
