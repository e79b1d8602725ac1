//! How full ranges are.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use engine::resources::leases::holder_of;
use engine::{Host, Links, Result};
use ipam::{LeaseDirectory, RangeSet};
use model::{Liveness, Record};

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
