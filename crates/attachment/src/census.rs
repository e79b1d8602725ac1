//! Finding the attachments that no DEL will come for: once a boot and a day, at GC, and for the
//! operator.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cni::{AttachmentId, Key, LinkName};
use ipam::LeaseDirectory;
use netfilter::{Expected, Owner, Purpose};

use crate::error::{Failures, best_effort};
use crate::host::{Guarded, read_note, write_note};
use crate::lease::Pool;
use crate::pass::{Aim, Pass};
use crate::{Clues, Host, Origin, Part, Result, Stamp, State};

/// How long a dead attachment keeps its address when nobody else needs it.
const KEPT_FOR: Duration = Duration::from_hours(7 * 24);
const CENSUS_INTERVAL: Duration = Duration::from_hours(24);

/// Any trace of an attachment: a journal, a lease or a rule.
#[derive(Clone, Debug)]
pub struct Remains {
    pub key: Key,
    /// Unknown if only rules or a ruined journal are left.
    pub id: Option<AttachmentId>,
    pub state: State,
    pub lease_directory: Option<PathBuf>,
}

/// Whom a release may remove.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Dead,
    /// Also one whose namespace lives on with no process and no socket in it.
    Abandoned,
    Live,
}

/// The note of the last census.
struct Census {
    boot_number: u64,
    /// The uptime then.
    taken: Duration,
}

impl Census {
    fn parse(note: &str, boot_id: &str) -> Option<Self> {
        let (number, taken) = note
            .strip_prefix(boot_id)?
            .strip_suffix('\n')?
            .trim()
            .split_once(' ')?;
        Some(Self {
            boot_number: number.parse().ok()?,
            taken: Duration::from_secs(taken.parse().ok()?),
        })
    }
}

impl Host {
    pub(crate) fn now(&self) -> Result<Stamp> {
        Ok(Stamp::now(self.take_census()?)?)
    }

    /// Numbers this boot, and tends the dead unless that was done in the last day.
    fn take_census(&self) -> Result<u64> {
        let (path, uptime) = (
            self.run_path("census", Path::new("")),
            kernel::machine::uptime()?,
        );
        let last = || Ok::<_, crate::Error>(Census::parse(&read_note(&path)?, &self.boot_id));
        let is_recent = |census: &Census| uptime.saturating_sub(census.taken) < CENSUS_INTERVAL;
        if let Some(census) = last()?.filter(is_recent) {
            return Ok(census.boot_number);
        }
        if let Some(&boot_number) = self.unnoted_boot.get() {
            return Ok(boot_number);
        }
        let _lock = self.lock(Guarded::Census)?;
        let boot_number = match last()? {
            Some(census) if is_recent(&census) => return Ok(census.boot_number),
            Some(census) => census.boot_number,
            None => self.count_boots()?,
        };
        // Written first: plugins that the tending runs may be ours, and must not wait for us.
        let note = format!("{} {boot_number} {}\n", self.boot_id, uptime.as_secs());
        if best_effort(write_note(&path, Some(&note))).is_none() {
            return Ok(*self.unnoted_boot.get_or_init(|| boot_number));
        }
        best_effort(self.tend());
        Ok(boot_number)
    }

    fn count_boots(&self) -> Result<u64> {
        let numbers = self.records()?.into_iter().map(|(_, record)| {
            let is_earlier = record.placement.origin.boot_id != self.boot_id;
            let added = record
                .placement
                .added
                .boot_number
                .saturating_add(is_earlier.into());
            added.max(
                record
                    .dead_since
                    .map_or(0, |since| since.boot_number.saturating_add(1)),
            )
        });
        Ok(numbers.max().unwrap_or(1))
    }

    /// Takes their rules from the dead, which may outlive a boot where a host saves and
    /// restores them, and everything from those that have been dead for a week.
    pub fn tend(&self) -> Result<()> {
        let (now, mut failures) = (self.now()?, Failures::default());
        for remains in self
            .remains(None, &[], false)?
            .into_iter()
            .filter(|remains| remains.state == State::Dead)
        {
            failures.keep(self.tend_one(&remains, now));
        }
        failures.into_result()
    }

    fn tend_one(&self, remains: &Remains, now: Stamp) -> Result<()> {
        let Some(id) = &remains.id else {
            return self.release_nameless(&remains.key, Reach::Dead).map(drop);
        };
        let Some(mut seized) = self.seize(id)? else {
            return Ok(());
        };
        let dead = &mut seized.attachment;
        if dead.record.is_empty() || !self.is_gone(&dead.key, &dead.record)? {
            return Ok(());
        }
        if now.since(*dead.record.dead_since.get_or_insert(now)) >= KEPT_FOR {
            return dead.reclaim(None, None, "it has been dead for seven days");
        }
        dead.save()
            .and(dead.remove_rules(&Part::ALL, &Clues::default(), &[]))
    }

    pub(crate) fn staked_origin(&self, key: &Key) -> Result<Option<Origin>> {
        let stakes = self.netfilter()?.plan()?.owner_markers()?;
        Ok(stakes
            .iter()
            .filter(|stake| stake.key == *key)
            .find_map(|stake| Origin::parse(&stake.origin)))
    }

    /// Every attachment that has left a trace: of one network or of all, in the
    /// journals, the rules and `lease_directories`. This reads them all.
    pub fn remains(
        &self,
        network: Option<&str>,
        lease_directories: &[PathBuf],
        of_veths: bool,
    ) -> Result<Vec<Remains>> {
        let mut found = BTreeMap::new();
        let mut ruined = Vec::new();
        for key in self.keys()? {
            match best_effort(self.journal(&key)) {
                Some((_, Some(record))) => {
                    let state = self.state(&key, Some(&record), None)?;
                    found.insert(
                        key.clone(),
                        Some(Remains {
                            key,
                            id: Some(record.id),
                            state,
                            lease_directory: None,
                        }),
                    );
                }
                Some((_, None)) => ruined.push(key),
                // A journal that we may not read keeps all that is its attachment's.
                None => drop(found.insert(key, None)),
            }
        }
        for path in lease_directories {
            let directory = LeaseDirectory::new(path);
            for lease in directory.leases()? {
                let (state, _) = self.standing(&directory, &lease, of_veths)?;
                if let Some(id) = lease.holder {
                    let new = Remains {
                        key: id.key(),
                        id: Some(id),
                        state,
                        lease_directory: None,
                    };
                    if let Some(remains) = found.entry(new.key.clone()).or_insert(Some(new)) {
                        remains.lease_directory = Some(path.clone());
                    }
                }
            }
        }
        let stakes = self
            .netfilter()?
            .plan()?
            .owner_markers()?
            .into_iter()
            .filter(|stake| network.is_none_or(|network| stake.is_on(network)));
        let staked = stakes.map(|stake| (Origin::parse(&stake.origin), stake.key));
        // With no lease, rule or link beside it, a ruined journal stands for nothing.
        let ruined = ruined
            .into_iter()
            .filter(|_| network.is_none())
            .map(|key| (Some(Origin::default()), key));
        for (origin, key) in staked.chain(ruined) {
            if !found.contains_key(&key) {
                let state = self.state(&key, None, origin.as_ref())?;
                found.insert(
                    key.clone(),
                    Some(Remains {
                        key,
                        id: None,
                        state,
                        lease_directory: None,
                    }),
                );
            }
        }
        let is_on_network = |remains: &Remains| {
            network
                .zip(remains.id.as_ref())
                .is_none_or(|(network, id)| id.network == network)
        };
        Ok(found
            .into_values()
            .flatten()
            .filter(is_on_network)
            .collect())
    }

    /// Removes all of an attachment. Returns false, having done nothing, if a call
    /// is at work on it, or if it turns out to be out of `reach`.
    pub fn release(
        &self,
        remains: &Remains,
        reach: Reach,
        bridge: Option<&LinkName>,
        reason: &str,
    ) -> Result<bool> {
        let Some(id) = &remains.id else {
            return self.release_nameless(&remains.key, reach);
        };
        let Some(mut seized) = self.seize(id)? else {
            return Ok(false);
        };
        let attachment = &mut seized.attachment;
        let is_dead =
            remains.state == State::Dead && self.is_gone(&remains.key, &attachment.record)?;
        let may_go = is_dead
            || reach == Reach::Live
            || (reach == Reach::Abandoned && self.is_abandoned(&attachment.record)?);
        if !may_go {
            return Ok(false);
        }
        attachment
            .reclaim(remains.lease_directory.as_deref(), bridge.cloned(), reason)
            .map(|()| true)
    }

    fn release_nameless(&self, key: &Key, reach: Reach) -> Result<bool> {
        let lock = if self.is_in_flight(key)? {
            None
        } else {
            self.try_lock(Guarded::Record(key))?
        };
        let (mut journal, record) = self.journal(key)?;
        let link = self.link_of(key, None)?;
        if lock.is_none() || record.is_some() || (link.is_some() && reach != Reach::Live) {
            return Ok(false);
        }
        let (owner, mut pass) = (
            Owner {
                key: key.clone(),
                id: None,
                origin: String::new(),
                addresses: Vec::new(),
            },
            Pass::new(Aim::Add, None),
        );
        link.map_or(Ok(()), |link| self.stack.delete_link(&link))?;
        self.release_rules(
            &owner,
            &Purpose::ALL.map(|purpose| (purpose, None)),
            Expected::Rules,
            &mut pass,
        )?;
        pass.stale_flows.clear(self)?;
        Ok(journal.remove().map(|()| true)?)
    }

    /// GC of one network. The runtime's list is its word: the listed stay and the
    /// others go, alive or not. Without a list, only the dead and the abandoned go.
    pub fn collect_garbage(
        &self,
        network: &str,
        valid: Option<&[AttachmentId]>,
        clues: &Clues,
    ) -> Result<()> {
        let mut failures = Failures::default();
        let directories = Vec::from_iter(clues.lease_directory.clone());
        for directory in &directories {
            // It frees the garbled leases, which name nobody.
            failures.keep(
                Pool::open_existing(self, directory)
                    .and_then(|pool| pool.map_or(Ok(()), |mut pool| pool.survey())),
            );
        }
        let listed: Option<HashSet<_>> = valid.map(|valid| {
            valid
                .iter()
                .flat_map(|id| [id.key(), id.without_ifname().key()])
                .collect()
        });
        for remains in self.remains(Some(network), &directories, clues.bridge.is_some())? {
            let (reach, reason) = match (&listed, remains.state) {
                (Some(listed), _) if listed.contains(&remains.key) => continue,
                (Some(_), _) => (Reach::Live, "GC did not list it"),
                (None, State::Dead) => (Reach::Dead, "GC found it dead"),
                // Looked at first without its lock, which a call of the living might want.
                (None, State::Live) if self.seems_abandoned(&remains.key)? => (
                    Reach::Abandoned,
                    "GC found nothing running in its namespace",
                ),
                (None, _) => continue,
            };
            failures.keep(self.release(&remains, reach, clues.bridge.as_ref(), reason));
        }
        failures.into_result()
    }

    fn seems_abandoned(&self, key: &Key) -> Result<bool> {
        let record = best_effort(self.journal(key)).and_then(|(_, record)| record);
        record.map_or(Ok(false), |record| self.is_abandoned(&record))
    }
}
