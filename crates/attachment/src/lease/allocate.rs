//! Choosing addresses.

use std::net::IpAddr;

use std::time::{Duration, Instant};

use deadline::Backoff;
use ipam::Lease;

use super::Pool;
use super::graveyard::{Graveyard, Obstacle};
use crate::attachment::{Attachment, Seized};

use crate::{Error, Leases, Result, witness};

/// How long a holder gets to turn out dead: its namespace may be ending just now.
const LAST_BREATH: Duration = Duration::from_secs(1);

impl<'h> Attachment<'h> {
    /// Leases an address from each of the sets of `wanted`, and records them.
    /// Leases that it held before stay until [`Attachment::trim_leases`].
    pub fn allocate(
        &mut self,
        wanted: Leases,
        required: &[IpAddr],
        of_veths: bool,
    ) -> Result<Vec<IpAddr>> {
        let (start, mut backoff) = (Instant::now(), Backoff::new(deadline::for_locks()));
        let mut required = required.to_vec();
        if let Some(link) = self.link()? {
            let in_use = witness::addresses_on(&link, &self.record.id.network).into_iter();
            let is_open = |address| {
                wanted
                    .sets
                    .iter()
                    .any(|set| set.offers(address) && !required.iter().any(|&one| set.offers(one)))
            };
            required.extend(
                in_use
                    .filter(|&address| is_open(address))
                    .collect::<Vec<_>>(),
            );
        }
        let mut preferred = self
            .record
            .leases
            .as_ref()
            .map(|leases| leases.addresses.clone())
            .unwrap_or_default();
        let (mut graveyard, mut surveyed) = (
            Graveyard::new(self.host, &wanted.directory, of_veths),
            false,
        );
        loop {
            let mut pool = Pool::open(self.host, &wanted.directory)?.whole()?;
            preferred.extend(pool.held_by(&self.record.id)?);
            if let Some(predecessor) = self.predecessor(&pool, &wanted, &preferred)? {
                preferred.extend(predecessor.attachment.record.addresses());
                drop(pool);
                graveyard.evict(predecessor, &format!("{} succeeds it", self.record.id));
                continue;
            }
            let obstacle = match self.choose(&pool, &wanted, &required, &preferred)? {
                Ok(chosen) => return self.take(&mut pool, wanted.clone(), &chosen),
                Err(obstacle) => obstacle,
            };
            if graveyard.is_barren() {
                // A lease that was garbled in place shows only in a survey.
                if !std::mem::replace(&mut surveyed, true) {
                    pool.survey()?;
                    continue;
                }
                // Only under the lock does a search see every lease at one moment.
                if start.elapsed() >= LAST_BREATH
                    && graveyard.search(&obstacle, &self.record.id)?.is_barren()
                {
                    return Err(self.explain(&pool, &obstacle)?);
                }
            }
            // Searching reads every journal, and a removal takes the lock itself.
            drop(pool);
            match graveyard.oldest(&obstacle, &self.record.id)? {
                Some(victim) => {
                    graveyard.evict(victim, &format!("{} needs its address", self.record.id))
                }
                None if backoff.pause() || graveyard.is_barren() => {}
                None => {
                    return Err(Error::Contended(
                        "the last address that could be reclaimed".into(),
                    ));
                }
            }
        }
    }

    /// An address of each set, and whether it is new to this attachment.
    fn choose<'a>(
        &self,
        pool: &Pool,
        wanted: &'a Leases,
        required: &[IpAddr],
        preferred: &[IpAddr],
    ) -> Result<std::result::Result<Vec<(IpAddr, bool)>, Obstacle<'a>>> {
        let id = &self.record.id;
        let is_available = |address: IpAddr| {
            let claimed = self
                .record
                .leases
                .as_ref()
                .is_some_and(|leases| leases.addresses.contains(&address));
            Ok::<_, Error>(match pool.leases.lease(address)? {
                Some(lease) if lease.is_held_by(id) => self
                    .host
                    .rival_link(&id.network, address, Some(&self.key))?
                    .is_none(),
                Some(Lease { holder, .. }) if holder.is_some() || !claimed => false,
                // The stranger's link that has it may be this attachment's own, from the reference
                // plugins.
                _ if claimed && required.contains(&address) => self
                    .host
                    .rival_link(&id.network, address, Some(&self.key))?
                    .is_none(),
                _ => !pool.is_in_use(id, address)?,
            })
        };
        let mut chosen = Vec::new();
        'sets: for (number, set) in wanted.sets.iter().enumerate() {
            if let Some(&address) = required.iter().find(|&&address| set.offers(address)) {
                if !is_available(address)? {
                    return Ok(Err(Obstacle::Taken(address)));
                }
                chosen.push((address, !preferred.contains(&address)));
                continue;
            }
            let old = preferred
                .iter()
                .filter(|&&address| set.offers(address))
                .map(|&address| (address, false));
            for (address, new) in old.chain(
                set.after(pool.leases.last_reserved(number)?)
                    .map(|address| (address, true)),
            ) {
                if is_available(address)? {
                    chosen.push((address, new));
                    continue 'sets;
                }
            }
            return Ok(Err(Obstacle::Full(set)));
        }
        Ok(Ok(chosen))
    }

    fn take(
        &mut self,
        pool: &mut Pool,
        wanted: Leases,
        chosen: &[(IpAddr, bool)],
    ) -> Result<Vec<IpAddr>> {
        let addresses: Vec<_> = chosen.iter().map(|&(address, _)| address).collect();
        let sticky = wanted.sticky.clone();
        pool.begin();
        self.record.leases = Some(Leases {
            addresses: addresses.clone(),
            ..wanted
        });
        self.save()?;
        pool.grant(&self.record.id, &addresses, &self.record.placement.origin)?;
        for (number, &(address, _)) in chosen.iter().enumerate().filter(|(_, (_, new))| *new) {
            pool.leases.set_last_reserved(number, address)?;
        }
        if let Some(sticky) = sticky {
            pool.set_predecessor(&sticky, Some(&self.key));
        }
        pool.close()?;
        Ok(addresses)
    }

    /// The dead attachment of the same workload, for one that has no address of its own to return
    /// to.
    fn predecessor(
        &self,
        pool: &Pool,
        wanted: &Leases,
        preferred: &[IpAddr],
    ) -> Result<Option<Seized<'h>>> {
        let Some(sticky) = wanted.sticky.as_ref().filter(|_| preferred.is_empty()) else {
            return Ok(None);
        };
        let Some(record) = pool
            .predecessor(sticky)?
            .and_then(|key| self.host.journal(&key).ok()?.1)
        else {
            return Ok(None);
        };
        Ok(self
            .host
            .seize_dead(&record.id)?
            .filter(|seized| seized.attachment.record.leases.is_some()))
    }

    fn explain(&self, pool: &Pool, obstacle: &Obstacle) -> Result<Error> {
        let network = &self.record.id.network;
        Ok(Error::Refused(match *obstacle {
            Obstacle::Full(set) => format!(
                "no IP addresses available in range set {set} of the network {network:?}: live \
                 containers hold them all, so widen the range"
            ),
            Obstacle::Taken(address) => {
                let link = self
                    .host
                    .rival_link(network, address, Some(&self.key))?
                    .map(|link| self.host.describe(&link));
                let holder = pool
                    .leases
                    .lease(address)?
                    .and_then(|lease| lease.holder)
                    .map(|holder| holder.to_string());
                let holder = link.or(holder).unwrap_or("another container".into());
                format!("the requested IP address {address} is not available: {holder} has it")
            }
        }))
    }
}
