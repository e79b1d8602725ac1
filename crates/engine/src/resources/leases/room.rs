//! Whether an ADD would find an address.

use ipam::{LeaseDirectory, RangeSet};
use model::Liveness;

use super::{Links, holder_of};
use crate::attachment::{tags, unmanaged};
use crate::{Host, Result};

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
            Some(_) => !unmanaged::unmanaged_link_may_have(host, address)?,
            None => true,
        };
        if can_be_had && tags::link_with(host, directory.network(), address)?.is_none() {
            return Ok(true);
        }
    }
    Ok(false)
}
