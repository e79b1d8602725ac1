//! How full ranges are.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ipam::{LeaseDirectory, RangeSet};
use model::{Liveness, Record};

use super::{Links, holder_of};
use crate::{Host, Result, liveness, tags};

pub struct RangeUse {
    pub network: String,
    pub directory: PathBuf,
    pub set: RangeSet,
    /// Leases whose holder lives, or may.
    pub live: u64,
    /// Leases that an ADD would reclaim.
    pub dead: u64,
}

/// Of each range set that one of `records` has an address from.
pub fn range_use<'a>(
    host: &Host,
    records: impl Iterator<Item = &'a Record>,
) -> Result<Vec<RangeUse>> {
    let leases = records.filter_map(Record::leases);
    let sets = leases.flat_map(|leases| leases.sets.iter().map(|set| (&leases.directory, set)));
    let sets = BTreeSet::from_iter(sets).into_iter();
    sets.map(|(path, set)| use_of(host, path, set)).collect()
}

fn use_of(host: &Host, path: &Path, set: &RangeSet) -> Result<RangeUse> {
    let directory = LeaseDirectory::new(path);
    let mut used = RangeUse {
        network: directory.network().into(),
        directory: path.into(),
        set: set.clone(),
        live: 0,
        dead: 0,
    };
    for lease in directory
        .leases()?
        .iter()
        .filter(|lease| set.offers(lease.address))
    {
        if lease.holder.is_none()
            || holder_of(host, &directory, lease, Links::Any)?.0 == Liveness::Dead
        {
            used.dead += 1;
        } else {
            used.live += 1;
        }
    }
    Ok(used)
}

pub(crate) fn has_room(
    host: &Host,
    directory: &LeaseDirectory,
    set: &RangeSet,
    links: Links,
) -> Result<bool> {
    let leased = directory.addresses()?;
    // The free addresses come first, since judging a holder means reading its journal.
    let free = set
        .after(None)
        .filter(|address| leased.binary_search(address).is_err());
    for address in free.chain(leased.iter().copied().filter(|&one| set.offers(one))) {
        let can_be_had = match directory.lease(address)? {
            Some(lease) if lease.holder.is_some() => {
                holder_of(host, directory, &lease, links)?.0 == Liveness::Dead
            }
            Some(_) => !liveness::unmanaged_link_may_have(host, address)?,
            None => true,
        };
        if can_be_had && tags::link_with(host, directory.network(), address)?.is_none() {
            return Ok(true);
        }
    }
    Ok(false)
}
