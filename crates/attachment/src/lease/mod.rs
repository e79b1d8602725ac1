//! The part that `host-local` sets up: a lease on one address of each range set.

mod allocate;
mod graveyard;
mod index;
mod pool;

use std::net::IpAddr;
use std::path::Path;
use std::time::SystemTime;

use ipam::{Lease, LeaseDirectory};

use crate::attachment::Attachment;
use crate::pass::Pass;
use crate::{Host, Origin, Result, Stamp, State};

pub(crate) use pool::Pool;

impl Host {
    /// The state of a lease's holder, and when it was attached.
    ///
    /// Another program's lease counts as live, with one exception for networks
    /// `of_veths`: it is older than this boot, and no veth has its address.
    pub(crate) fn standing(
        &self,
        directory: &LeaseDirectory,
        lease: &Lease,
        of_veths: bool,
    ) -> Result<(State, Stamp)> {
        let living = Ok((State::Live, Stamp::default()));
        let Some(holder) = &lease.holder else {
            return living;
        };
        // A journal that we may not read could be a living container's.
        let Ok((_, record)) = self.journal(&holder.key()) else {
            return living;
        };
        let mut origin = None;
        if record.is_none() {
            origin = directory
                .note(lease.address)
                .and_then(|note| Origin::parse(&note));
            let booted = SystemTime::now().checked_sub(kernel::machine::uptime()?);
            let predates_boot = directory
                .written_at(lease.address)
                .zip(booted)
                .is_some_and(|(written, booted)| written < booted);
            if origin.is_none()
                && of_veths
                && predates_boot
                && !self.stranger_may_use(lease.address)?
            {
                origin = Some(Origin::default());
            }
        }
        let state = self.state(&holder.key(), record.as_ref(), origin.as_ref())?;
        Ok((
            state,
            record
                .map(|record| record.placement.added)
                .unwrap_or_default(),
        ))
    }
}

impl Attachment<'_> {
    pub fn reconcile_leases(&mut self, pass: &mut Pass) -> Result<()> {
        let Some(leases) = self.record.leases.clone() else {
            return Ok(());
        };
        let (directory, mut lost) = (LeaseDirectory::new(&leases.directory), false);
        for &address in &leases.addresses {
            let problem = match directory.lease(address)? {
                Some(lease) if lease.is_held_by(&self.record.id) => continue,
                Some(Lease {
                    holder: Some(holder),
                    ..
                }) => format!("is held by {holder}"),
                Some(_) => "is damaged".into(),
                None => "is missing".into(),
            };
            lost |= pass.mend(format!("the lease on {address} {problem}"));
        }
        if lost {
            let required = leases.addresses.clone();
            self.allocate(leases, &required, self.record.interface.is_some())?;
        }
        Ok(())
    }

    /// The addresses leased to this attachment in `directory`, whatever the journal says.
    pub fn leased_in(&self, directory: &Path) -> Result<Vec<IpAddr>> {
        Pool::open_existing(self.host, directory)?
            .map_or(Ok(Vec::new()), |pool| pool.held_by(&self.record.id))
    }

    /// Frees this attachment's leases in `directory`, but for those that the record has.
    /// `formerly` is what an earlier record had: a lease among those may be garbled.
    pub fn trim_leases(&mut self, directory: &Path, formerly: &[IpAddr]) -> Result<()> {
        let Some(mut pool) = Pool::open_existing(self.host, directory)? else {
            return self.save();
        };
        let leases = self
            .record
            .leases
            .as_ref()
            .filter(|leases| leases.directory == directory);
        let released = pool.release(
            &self.record.id,
            leases.map_or(&[], |leases| &leases.addresses),
            formerly,
        );
        // Under the lock, or a survey would restore the lease from the journal.
        released
            .and_then(|()| self.save())
            .and_then(|()| pool.close())
    }
}
