use std::net::IpAddr;

use cni::{CniResult, Code, Target};
use ipam::{LeaseDirectory, RangeSet, Request};
use journal::Store;

use crate::attachment::Attachment;
use crate::{Error, Host, Leases, Part, Result, State, settings};

fn leases(request: &Request, ifname: &str, addresses: Vec<IpAddr>) -> Leases {
    let sticky = request
        .sticky
        .as_ref()
        .map(|workload| cni::digest(format!("{ifname};{workload}"), 32));
    Leases {
        directory: request.directory.clone(),
        sets: request.sets.clone(),
        addresses,
        sticky,
    }
}

impl Host {
    /// host-local never enters the namespace, and its callers may name none that exists.
    pub fn add_leases(&self, target: &Target, request: &Request) -> Result<CniResult> {
        let (namespace, dns) = (target.find_namespace()?, request.dns()?);
        self.add(target, namespace.as_ref(), Part::Leases, |attachment| {
            let before = attachment.record.leases.clone();
            let addresses = attachment.lease(request, false)?;
            attachment.commit()?;
            attachment.drop_old_leases(before)?;
            Ok(CniResult {
                dns: dns.clone(),
                ..request.outcome(&addresses)
            })
        })
    }

    pub fn check_leases(
        &self,
        target: &Target,
        request: &Request,
        previous: Option<&CniResult>,
    ) -> Result<()> {
        self.check(
            target,
            target.find_namespace()?.as_ref(),
            Part::Leases,
            |attachment, _| attachment.presume_leases(request, previous),
        )
    }

    /// Fails with code 50 unless an ADD could be journaled, and given its addresses if `request` is
    /// set.
    pub fn ready_for_add(&self, request: Option<&Request>, of_veths: bool) -> Result<()> {
        let probe = || {
            settings::validate()?;
            Store::probe(self.store.root())?;
            let Some(request) = request else {
                return Ok(());
            };
            Store::probe(&request.directory)?;
            request.dns()?;
            let directory = LeaseDirectory::new(&request.directory);
            for set in &request.sets {
                if !self.has_room(&directory, set, of_veths)? {
                    return Err(Error::Refused(format!(
                        "no IP addresses available in range set {set}: live containers hold them \
                         all"
                    )));
                }
            }
            Ok(())
        };
        probe().map_err(unavailable)
    }

    fn has_room(&self, directory: &LeaseDirectory, set: &RangeSet, of_veths: bool) -> Result<bool> {
        let leased = directory.addresses()?;
        // The free addresses come first, since judging a holder means reading its journal.
        let free = set
            .after(None)
            .filter(|address| leased.binary_search(address).is_err());
        for address in free.chain(
            leased
                .iter()
                .copied()
                .filter(|&address| set.offers(address)),
        ) {
            let can_be_had = match directory.lease(address)? {
                Some(lease) if lease.holder.is_some() => {
                    self.standing(directory, &lease, of_veths)?.0 == State::Dead
                }
                Some(_) => !self.stranger_may_use(address)?,
                None => true,
            };
            if can_be_had
                && self
                    .rival_link(directory.network(), address, None)?
                    .is_none()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// STATUS has one code for every reason.
pub(crate) fn unavailable(error: impl std::fmt::Display) -> Error {
    Code::UNAVAILABLE.because(error).into()
}

impl Attachment<'_> {
    pub(super) fn lease(&mut self, request: &Request, of_veths: bool) -> Result<Vec<IpAddr>> {
        let before = self.record.addresses();
        let addresses = self.allocate(
            leases(request, &self.record.id.ifname, Vec::new()),
            &request.asked,
            of_veths,
        )?;
        if before.iter().any(|address| !addresses.contains(address)) {
            self.withdraw_rules()?;
        }
        Ok(addresses)
    }

    /// Frees what the attachment held `before` this ADD, or without a journal, and no longer uses.
    pub(super) fn drop_old_leases(&mut self, before: Option<Leases>) -> Result<()> {
        let mut directories: Vec<_> = self
            .record
            .leases
            .iter()
            .chain(&before)
            .map(|leases| leases.directory.clone())
            .collect();
        directories.dedup();
        directories
            .iter()
            .try_for_each(|directory| self.trim_leases(directory, &[]))
    }

    /// Without a record, the leases are those of `prevResult`, or else whichever name this
    /// attachment.
    pub(super) fn presume_leases(
        &mut self,
        request: &Request,
        previous: Option<&CniResult>,
    ) -> Result<()> {
        if self.record.leases.is_some() {
            return Ok(());
        }
        let (id, is_offered) = (&self.record.id, |address: &IpAddr| {
            request.sets.iter().any(|set| set.offers(*address))
        });
        let mut addresses: Vec<_> = previous
            .iter()
            .flat_map(|result| &result.ips)
            .map(|ip| ip.address.ip())
            .filter(is_offered)
            .collect();
        if addresses.is_empty() {
            let all = LeaseDirectory::new(&request.directory)
                .leases()?
                .into_iter();
            addresses = all
                .filter(|lease| lease.is_held_by(id))
                .map(|lease| lease.address)
                .collect();
        }
        if addresses.is_empty() {
            return Err(Error::Differences(vec![format!(
                "{id} has no lease in {:?}",
                request.directory
            )]));
        }
        let mut presumed = leases(request, &id.ifname, addresses);
        presumed.sets.retain(|set| {
            presumed
                .addresses
                .iter()
                .any(|&address| set.offers(address))
        });
        self.record.leases = Some(presumed);
        Ok(())
    }

    pub(super) fn holds_a_lease(&self) -> Result<bool> {
        let Some(leases) = &self.record.leases else {
            return Ok(false);
        };
        let Some(&first) = leases.addresses.first() else {
            return Ok(false);
        };
        Ok(LeaseDirectory::new(&leases.directory)
            .lease(first)?
            .is_some_and(|lease| lease.is_held_by(&self.record.id)))
    }
}
