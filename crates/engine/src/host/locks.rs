//! Who may work on what.
//!
//! An attachment's lock comes first, then a lease directory's, then one of [`Shared`]. Another
//! attachment's lock is only ever tried.

use std::fmt;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use cni::{Key, digest};
use journal::Lock;

use crate::host::notes;
use crate::{Error, Host, Result};

/// Bears the locks while `/run` has no room for their file. It is always there, is one for each network
/// namespace, and only that namespace's root can open it. Nothing reads or writes it.
pub(crate) const STAND_IN: &str = "/proc/sys/net/ipv4/tcp_fastopen_key";

/// What attachments share. These locks are short, and no plugin runs under one.
#[derive(Clone, Copy)]
pub(crate) enum Shared {
    Boots = 0,
    /// The host's rules, and the index of ports.
    Rules = 1,
    /// The devices that the host lends, while they are on the host.
    Devices = 2,
}

pub(crate) fn lock(host: &Host, what: Shared) -> Result<Lock> {
    let name = match what {
        Shared::Boots => "the list of boots",
        Shared::Rules => "the host's rules",
        Shared::Devices => "the host's devices",
    };
    Ok(host.locks.acquire(what as u64, || name.into())?)
}

/// The process that keeps every call from the host's rules, in words. It is no turn that merely takes long.
pub fn stuck_on_the_rules(host: &Host) -> Result<Option<String>> {
    const LONGEST_TURN: Duration = Duration::from_secs(2);
    let number = Shared::Rules as u64;
    let is_free = || host.locks.any_held(&[number]).map(|is_held| !is_held);
    if is_free()? {
        return Ok(None);
    }
    let holder = host.locks.holder_of(number);
    let is_stuck =
        !deadline::poll(LONGEST_TURN, is_free)? && host.locks.holder_of(number) == holder;
    Ok(is_stuck.then(|| holder.unwrap_or("a process that is out of sight".into())))
}

/// Only keeps two calls from doing the same work.
pub(crate) fn try_lock_sweep(host: &Host, network: &str) -> Result<Option<Lock>> {
    Ok(host.locks.try_acquire(number("sweep", network))?)
}

/// Releases that run side by side during an upgrade must agree on these.
fn number(kind: &str, name: &str) -> u64 {
    u64::from_str_radix(&digest(format!("{kind} {name}"), 15), 16).unwrap_or_default() + 2
}

fn of_holder(key: &Key) -> u64 {
    number("record", key)
}

/// Shared by the plugins that work beneath the holder. One may outlive a holder that is killed.
fn of_borrowers(key: &Key) -> u64 {
    number("beneath", key)
}

pub fn is_in_flight(host: &Host, key: &Key) -> Result<bool> {
    Ok(host.locks.any_held(&[of_holder(key), of_borrowers(key)])?)
}

/// A call's leave for the plugins beneath it to work under its lock.
#[derive(Clone)]
pub struct Loan {
    key: Key,
    /// The number of a further lock. The loan holds while the lender has that.
    token: u64,
}

impl Loan {
    pub fn parse(text: &str) -> Option<Self> {
        let (key, token) = text.split_once(':')?;
        Some(Self {
            key: Key::parse(key)?,
            token: token.parse().ok()?,
        })
    }
}

impl fmt::Display for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.key, self.token)
    }
}

/// Guards an attachment's journal, and everything in the kernel that is the attachment's.
pub struct AttachmentLock {
    // The loan ends first.
    tenure: Tenure,
    lock: Lock,
}

enum Tenure {
    Own,
    Lent { loan: Loan, _token: Lock },
    Borrowed(Loan),
}

impl AttachmentLock {
    pub fn acquire(host: &Host, key: &Key) -> Result<Self> {
        if let Some(loan) = host.settings.loan.as_ref().filter(|loan| loan.key == *key) {
            // In this order, so that a later holder either sees us or has ended the loan.
            let lock = host.locks.share(of_borrowers(key))?;
            if sees_held(&lock, loan.token)? {
                let tenure = Tenure::Borrowed(loan.clone());
                return Ok(Self { tenure, lock });
            }
        }
        let what = || format!("attachment {key}");
        let lock = host.locks.acquire(of_holder(key), what)?;
        let is_alone = || sees_held(&lock, of_borrowers(key)).map(|is_held| !is_held);
        if !deadline::poll(deadline::for_locks(), is_alone)? {
            let cause = ErrorKind::TimedOut.into();
            return Err(journal::Error::Busy {
                what: what(),
                holder: host.locks.holder_of(of_borrowers(key)),
                cause,
            }
            .into());
        }
        let tenure = Tenure::Own;
        Ok(Self { tenure, lock })
    }

    pub fn try_acquire(host: &Host, key: &Key) -> Result<Option<Self>> {
        match host.locks.try_acquire(of_holder(key))? {
            Some(lock) if !sees_held(&lock, of_borrowers(key))? => {
                let tenure = Tenure::Own;
                Ok(Some(Self { tenure, lock }))
            }
            _ => Ok(None),
        }
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(self.tenure, Tenure::Borrowed(_))
    }

    pub fn lend(&mut self, host: &Host, key: &Key) -> Result<Loan> {
        if let Tenure::Lent { loan, .. } | Tenure::Borrowed(loan) = &self.tenure {
            return Ok(loan.clone());
        }
        // No earlier holder of this attachment's lock has had the same.
        let moment = kernel::machine::uptime()?.as_nanos();
        let loan = Loan {
            key: key.clone(),
            token: number("token", &format!("{key} {moment}")),
        };
        let token = host.locks.try_acquire(loan.token)?;
        self.tenure = Tenure::Lent {
            loan: loan.clone(),
            _token: token.ok_or_else(|| Error::Contended(format!("attachment {key}")))?,
        };
        Ok(loan)
    }
}

impl AsFd for AttachmentLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }
}

fn sees_held(lock: &Lock, number: u64) -> Result<bool> {
    let failed = journal::Error::on("look at the locks in", notes::run_directory());
    Ok(lock.sees_held(number).map_err(failed)?)
}
