//! Renewing leases, a thread for each.
//!
//! The daemon goes by what it has in memory, and the journal is for its successor. So a full or emptied disk
//! costs no container its address.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, SystemTime};

use cni::{Code, Key, Result};
use kernel::machine::uptime;
use model::{DhcpLease, DhcpState, Stamp};

use crate::client::{Client, Outcome, Wish};
use crate::site::Site;
use crate::{Flags, Leases};

/// After ADD the list's plugins are still at work on the link, so it is looked at soon, and then ever less often.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
const PAUSE_ONCE_GONE: Duration = Duration::from_hours(24);

pub(crate) struct Keeper {
    pub flags: Flags,
    /// Where the host's files are.
    pub prefix: PathBuf,
    journals: Leases,
    /// Each with a channel, whose end stops its thread.
    held: Mutex<HashMap<Key, (DhcpLease, Sender<()>)>>,
}

impl Keeper {
    /// Goes on with the leases of the journal.
    pub fn start(flags: Flags, prefix: PathBuf, journals: Leases) -> Result<Arc<Self>> {
        let keeper = Arc::new(Self {
            flags,
            prefix,
            journals,
            held: Mutex::default(),
        });
        for lease in keeper.journals.all()? {
            keeper.hold(&mut keeper.lock(), lease)?;
        }
        Ok(keeper)
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Key, (DhcpLease, Sender<()>)>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lease(&self, key: &Key) -> Option<DhcpLease> {
        self.lock().get(key).map(|(lease, _)| lease.clone())
    }

    pub fn any(&self, fits: impl Fn(&DhcpLease) -> bool) -> bool {
        self.lock().values().any(|(lease, _)| fits(lease))
    }

    /// Writes a lease, and renews it from now on.
    pub fn keep(self: &Arc<Self>, lease: DhcpLease) -> Result<()> {
        let mut held = self.lock();
        let written = self.journals.write(&lease);
        match written {
            Err(error) if !held.contains_key(&lease.id.key()) => return Err(error),
            _ => written.unwrap_or_else(cni::warn),
        }
        self.hold(&mut held, lease)
    }

    fn hold(
        self: &Arc<Self>,
        held: &mut HashMap<Key, (DhcpLease, Sender<()>)>,
        lease: DhcpLease,
    ) -> Result<()> {
        let (keeper, key, (sender, ended)) = (self.clone(), lease.id.key(), mpsc::channel());
        held.insert(key.clone(), (lease, sender));
        let thread = thread::Builder::new().spawn(move || keeper.tend(&key, &ended));
        thread
            .map(drop)
            .map_err(|error| Code::OTHER.because(format_args!("cannot start a thread: {error}")))
    }

    pub fn release(&self, key: &Key) {
        let held = self.lock().remove(key);
        release(
            &self.journals,
            key,
            held.map(|(lease, _)| lease),
            &self.prefix,
        );
    }

    fn tend(&self, key: &Key, ended: &Receiver<()>) {
        let mut pause = FIRST_PAUSE;
        while let Some(lease) = self.lease(key) {
            let wait = match self.visit(lease.clone()) {
                Ok(Some(wait)) => wait.min(pause),
                Ok(None) => PAUSE_ONCE_GONE,
                Err(error) => {
                    cni::warn(format_args!("{}: {error}", lease.id));
                    pause
                }
            };
            if ended.recv_timeout(wait) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            pause = (pause * 2)
                .min(LONGEST_PAUSE)
                .min(self.flags.resend_max)
                .max(FIRST_PAUSE);
        }
    }

    /// Returns when it is next due, or `None` if its link has gone.
    fn visit(&self, mut lease: DhcpLease) -> Result<Option<Duration>> {
        let Some(site) = Site::of(&self.prefix, &lease)? else {
            // Until then its container may come back, and ask for the same address.
            let granted =
                Duration::from_secs(lease.term.map_or(0, |term| term.granted_unix_seconds));
            if (SystemTime::UNIX_EPOCH + granted)
                .elapsed()
                .is_ok_and(|age| age > Stamp::MEMORY)
            {
                self.release(&lease.id.key());
            }
            return Ok(None);
        };
        if !self.settle(&mut lease, &site, None)? {
            return Ok(Some(FIRST_PAUSE));
        }
        let outcome = self
            .ask(&lease, &site)
            .unwrap_or_else(|error| Some(Outcome::Unanswered(error.message)));
        if outcome.is_some() {
            self.settle(&mut lease, &site, outcome)?;
        }
        let now = uptime()?;
        // The last attempt has lasted until the state's end, or else for as long as one may.
        Ok(Some(match lease.state(now) {
            DhcpState::Bound => lease.time_in_state(now).unwrap_or_default(),
            _ => lease
                .time_in_state(now)
                .map_or(LONGEST_PAUSE, |left| left / 4),
        }))
    }

    /// `None` if nothing is due.
    fn ask(&self, lease: &DhcpLease, site: &Site) -> Result<Option<Outcome>> {
        let (now, address, key) = (uptime()?, lease.address.ip(), lease.id.key());
        let patience = lease
            .time_in_state(now)
            .unwrap_or(Duration::MAX)
            .min(self.flags.timeout);
        let is_wanted = || self.lease(&key).as_ref() == Some(lease);
        let client = || Client::open(lease, site, &self.flags, patience, &is_wanted);
        Ok(Some(match lease.state(now) {
            DhcpState::Bound => return Ok(None),
            _ if !site.link.up => {
                Outcome::Unanswered(format!("the link {} is down", site.link.name))
            }
            DhcpState::Renewing => client()?.renew(address, lease.term)?,
            DhcpState::Rebinding => client()?.renew(address, None)?,
            DhcpState::Lost => client()?.acquire(Wish::Only(address))?,
        }))
    }

    /// Takes in an exchange's outcome and the time, and makes the link agree. Returns false, having done nothing,
    /// if a call has changed the lease since it was read.
    fn settle(&self, lease: &mut DhcpLease, site: &Site, outcome: Option<Outcome>) -> Result<bool> {
        let mut held = self.lock();
        let Some((kept, _)) = held
            .get_mut(&lease.id.key())
            .filter(|(kept, _)| kept == lease)
        else {
            return Ok(false);
        };
        match outcome {
            Some(Outcome::Granted(_, term)) => lease.note_grant(term),
            Some(Outcome::Refused(why)) => lease.note_refusal(why),
            Some(Outcome::Unanswered(why)) => lease.problem = Some(why),
            None => {}
        }
        lease.is_lost = lease.state(uptime()?) == DhcpState::Lost;
        if !lease.is_lost {
            if kept.is_lost {
                site.reinstate(lease)?;
            }
            site.maintain(lease)?;
        }
        if (kept.is_lost, &kept.problem) != (lease.is_lost, &lease.problem) {
            let state = if lease.is_lost { "has lost" } else { "has" };
            let why = lease
                .problem
                .as_ref()
                .map_or(String::new(), |why| format!(": {why}"));
            cni::warn(
                Code::OTHER.because(format_args!("{} {state} {}{why}", lease.id, lease.address)),
            );
        }
        kept.clone_from(lease);
        self.journals.write(lease).unwrap_or_else(cni::warn);
        if lease.is_lost {
            site.withdraw(lease)?;
        }
        Ok(true)
    }
}

/// Gives an address back, if its link is still there to say so, and forgets it.
pub(crate) fn release(journals: &Leases, key: &Key, lease: Option<DhcpLease>, prefix: &Path) {
    let tell_server = |lease: DhcpLease| -> Result<()> {
        let Some(site) = Site::of(prefix, &lease)?.filter(|site| site.link.up) else {
            return Ok(());
        };
        Client::open(&lease, &site, &Flags::default(), Duration::ZERO, &|| true)?
            .release(lease.address.ip(), lease.term)
    };
    // The lease expires regardless, and DEL needs no writable disk.
    lease
        .filter(|lease| !lease.is_lost)
        .map_or(Ok(()), tell_server)
        .unwrap_or_else(cni::warn);
    journals.remove(key).unwrap_or_else(cni::warn);
}
