//! What the operator's command asks of the engine: the same passes, with only the journal to go by.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cni::{AttachmentId, Key};
use ipam::{LeaseDirectory, RangeSet};
use kernel::{Family, Link, LinkChange, Namespace};

use crate::attachment::Attachment;

use crate::host::Flag;
use crate::pass::{Aim, Pass};
use crate::witness::Stranger;
use crate::{Chain, Displacement, Host, Part, Record, Result, State};

/// One journal.
pub struct Entry {
    pub key: Key,
    /// `None` if nothing of it can be read.
    pub record: Option<Record>,
    pub state: State,
    /// What is wrong with the file.
    pub problem: Option<String>,
    /// Whether a DEL has begun and not finished.
    pub deleting: bool,
}

/// How far a look at an attachment goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// What Holdfast made. This runs no plugin.
    Own,
    /// Also the CHECK of each plugin that a `checkpoint` ran.
    Delegates,
}

pub struct RangeUse {
    pub network: String,
    pub directory: PathBuf,
    pub set: RangeSet,
    /// Leases whose holder lives, or may.
    pub live: u64,
    /// Leases that an ADD would reclaim.
    pub dead: u64,
}

impl Host {
    /// Every journal. Like all that only looks, this takes no lock.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for key in self.keys()? {
            entries.extend(self.entry(key)?);
        }
        Ok(entries)
    }

    pub fn entry(&self, key: Key) -> Result<Option<Entry>> {
        let (record, problem) = match self.journal(&key) {
            Ok((journal, None)) if !journal.exists() => return Ok(None),
            Ok((journal, record)) => (
                record,
                journal
                    .is_damaged()
                    .then(|| format!("the journal {:?} is damaged", journal.path())),
            ),
            Err(error) => (None, Some(error.to_string())),
        };
        Ok(Some(Entry {
            state: self.state(&key, record.as_ref(), None)?,
            deleting: self.is_flagged(Flag::Deleted, &key),
            key,
            record,
            problem,
        }))
    }

    /// The veths that no attachment claims, such as the reference plugins', by the
    /// addresses behind them. `None` where the kernel cannot tell.
    pub fn unclaimed_links(&self) -> Result<Option<BTreeMap<IpAddr, Link>>> {
        let by_address = |Stranger { link, addresses }| {
            addresses.into_iter().map(move |one| (one, link.clone()))
        };
        Ok(self
            .strangers()?
            .map(|links| links.into_iter().flat_map(by_address).collect()))
    }

    /// Whether a call is at work on an attachment, so that a difference may be a passing one.
    pub fn is_busy(&self, id: &AttachmentId) -> Result<bool> {
        self.is_in_flight(&id.key())
    }

    /// How an attachment differs from its journal. Where its namespace cannot be reached, only
    /// the host's side is compared. Displaced ports are in the journal, and so no difference.
    pub fn examine(&self, id: &AttachmentId, depth: Depth) -> Result<Vec<(Part, String)>> {
        let mut attachment = self.peek(id).readable()?;
        let namespace = self.namespace_of(&attachment.record)?;
        let mut pass = Pass::new(Aim::Observe, namespace.as_ref());
        let mut differences = Vec::new();
        for part in Part::ALL {
            attachment.reconcile(&mut pass, &[part])?;
            if part == Part::Interface {
                reconcile_loopback(&mut pass)?;
            }
            differences.extend(pass.differences.drain(..).map(|text| (part, text)));
        }
        let losses = &attachment.record.displaced;
        // Several parts may miss the same shared table.
        let mut known: BTreeSet<_> = losses.iter().map(Displacement::describe).collect();
        differences.retain(|(_, text)| known.insert(text.clone()));
        // A `portmap` among the delegates would fail over the displaced ports.
        if depth == Depth::Delegates
            && differences.is_empty()
            && losses.is_empty()
            && let Some(namespace) = &namespace
        {
            let sandbox = attachment.record.placement.sandbox.clone();
            let checked = attachment.verify_chains(&sandbox, namespace, false);
            differences.extend(checked.err().map(|why| (Part::Checkpoint, why.to_string())));
        }
        Ok(differences)
    }

    /// How full each range set is that one of `records` has an address from.
    pub fn range_use<'a>(
        &self,
        records: impl Iterator<Item = &'a Record>,
    ) -> Result<Vec<RangeUse>> {
        let leases = records.filter_map(|record| record.leases.as_ref());
        let sets: BTreeSet<_> = leases
            .flat_map(|leases| leases.sets.iter().map(|set| (&leases.directory, set)))
            .collect();
        sets.into_iter()
            .map(|(path, set)| self.use_of(path, set))
            .collect()
    }

    fn use_of(&self, lease_directory: &Path, set: &RangeSet) -> Result<RangeUse> {
        let directory = LeaseDirectory::new(lease_directory);
        let mut used = RangeUse {
            network: directory.network().into(),
            directory: lease_directory.into(),
            set: set.clone(),
            live: 0,
            dead: 0,
        };
        for lease in directory
            .leases()?
            .iter()
            .filter(|lease| set.offers(lease.address))
        {
            let is_dead =
                lease.holder.is_none() || self.standing(&directory, lease, false)?.0 == State::Dead;
            *if is_dead {
                &mut used.dead
            } else {
                &mut used.live
            } += 1;
        }
        Ok(used)
    }
}

/// `loopback` keeps no record, but `lo` has an IPv4 address only if it has once been up.
pub(crate) fn reconcile_loopback(pass: &mut Pass) -> Result<()> {
    if let Some(stack) = pass.namespace.map(Namespace::route_socket)
        && let Some(link) = stack
            .link_at(kernel::LOOPBACK_INDEX)?
            .filter(|link| !link.up)
        && !stack.addresses_on(&link, Family::V4)?.is_empty()
        && pass.mend("the loopback interface lo is down".into())
    {
        stack.change(&link, LinkChange::Up)?;
    }
    Ok(())
}

impl Attachment<'_> {
    pub fn verify_chains(
        &mut self,
        sandbox: &str,
        namespace: &Namespace,
        repairs: bool,
    ) -> Result<Vec<String>> {
        let (target, mut mended) = (self.target(sandbox), Vec::new());
        for slot in 0..self.record.chains.len() {
            if let Some(result) = self
                .record
                .chains
                .get(slot)
                .and_then(Chain::result)
                .cloned()
            {
                mended.extend(self.verify_chain(slot, &result, &target, namespace, repairs)?);
            }
        }
        Ok(mended)
    }
}
