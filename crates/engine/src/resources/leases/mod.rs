//! Leases: an address from each range set, in files that the reference host-local can share.

mod allocate;
mod candidates;
mod index;
mod pool;
mod preferences;
mod room;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::SystemTime;

use ipam::{Lease, LeaseDirectory, Request};
use model::{Hints, LeaseState, Leases, Liveness, Origin, Record, Stamp, Wiring};

use crate::attachment::{Attachment, journals, liveness, unmanaged};
use crate::{Host, Result};

pub(crate) use allocate::{Allocation, Progress};
pub(crate) use pool::Pool;
pub use pool::remove_idle_indexes;
pub use preferences::Preferences;
pub(crate) use room::has_room;

/// What kind of link a network's containers have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Links {
    /// Each has a veth on the host, so the lack of one shows that it has gone.
    Veths,
    Any,
}

impl Links {
    pub(crate) fn of_record(record: &Record) -> Self {
        record.host_end().map_or(Self::Any, |_| Self::Veths)
    }

    pub(crate) fn of(hints: &Hints) -> Self {
        match hints.wiring {
            Some(Wiring::Bridge(_) | Wiring::Routed) => Self::Veths,
            Some(Wiring::Standalone(_)) | None => Self::Any,
        }
    }
}

/// What `request` asks for, still without addresses.
pub(crate) fn wanted(request: &Request, ifname: &str) -> Leases {
    let sticky = request.sticky.as_ref();
    Leases {
        directory: request.directory.clone(),
        sets: request.sets.clone(),
        addresses: Vec::new(),
        sticky: sticky.map(|workload| cni::digest(format!("{ifname};{workload}"), 32)),
    }
}

/// Whether a lease's holder lives, and when it was attached.
///
/// Another program's lease counts as live, with one exception for [`Links::Veths`]: it is older than
/// this boot, and no veth has its address.
pub fn holder_of(
    host: &Host,
    directory: &LeaseDirectory,
    lease: &Lease,
    links: Links,
) -> Result<(Liveness, Stamp)> {
    let living = Ok((Liveness::Live, Stamp::default()));
    let Some(key) = lease.holder.as_ref().map(|holder| holder.key()) else {
        return living;
    };
    match journals::open(host, &key) {
        // A journal that we may not read could be a living container's.
        Err(_) => living,
        Ok((_, Some(record))) => Ok((
            liveness::of_record(host, &key, &record)?,
            record.placement.added,
        )),
        Ok((_, None)) => {
            let origin = origin_of(host, directory, lease.address, links)?;
            Ok((
                liveness::of_unrecorded(host, &key, origin.as_ref())?,
                Stamp::default(),
            ))
        }
    }
}

fn origin_of(
    host: &Host,
    directory: &LeaseDirectory,
    address: IpAddr,
    links: Links,
) -> Result<Option<Origin>> {
    if let Some(noted) = directory
        .note(address)
        .and_then(|note| Origin::parse(&note))
    {
        return Ok(Some(noted));
    }
    let booted = SystemTime::now().checked_sub(kernel::machine::uptime()?);
    let times = directory.written_at(address).zip(booted);
    let has_ended = links == Links::Veths
        && times.is_some_and(|(written, booted)| written < booted)
        && !unmanaged::unmanaged_link_may_have(host, address)?;
    Ok(has_ended.then(Origin::default))
}

pub(crate) fn observe(record: &Record) -> Result<BTreeMap<IpAddr, LeaseState>> {
    let mut states = BTreeMap::new();
    let Some(leases) = record.leases() else {
        return Ok(states);
    };
    let directory = LeaseDirectory::new(&leases.directory);
    for &address in &leases.addresses {
        let state = match directory.lease(address)? {
            Some(lease) if lease.is_held_by(&record.id) => LeaseState::Ours,
            Some(lease) => lease.holder.map_or(LeaseState::Damaged, LeaseState::HeldBy),
            None => LeaseState::Missing,
        };
        states.insert(address, state);
    }
    Ok(states)
}

pub(crate) fn holds_a_lease(attachment: &Attachment) -> Result<bool> {
    let states = observe(&attachment.record)?;
    Ok(states.values().any(|state| *state == LeaseState::Ours))
}

/// The addresses leased to this attachment in `directory`, whatever the journal says.
pub(crate) fn leased_in(attachment: &Attachment, directory: &Path) -> Result<Vec<IpAddr>> {
    let pool = Pool::open_existing(attachment.host, directory)?;
    pool.map_or(Ok(Vec::new()), |pool| pool.held_by(&attachment.record.id))
}

/// Frees this attachment's leases in `directory`, but for those that the record has, and saves the
/// record. `former` is what it had: a lease among those may be garbled.
pub(crate) fn trim(attachment: &mut Attachment, directory: &Path, former: &Former) -> Result<()> {
    let Some(mut pool) = Pool::open_existing(attachment.host, directory)? else {
        return attachment.save();
    };
    let leases = attachment
        .record
        .leases()
        .filter(|one| pool.leases.is_at(&one.directory));
    let kept = leases.map_or(&[][..], |leases| &leases.addresses);
    pool.release(&attachment.record.id, kept, former)?;
    // Under the lock, or a survey would restore the lease from the journal.
    attachment.save()?;
    pool.close()
}

/// What an attachment has had.
#[derive(Default)]
pub(crate) struct Former {
    pub addresses: Vec<IpAddr>,
    pub sticky: Option<String>,
}
