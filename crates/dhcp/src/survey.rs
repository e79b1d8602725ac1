//! The leases of running containers, for the operator's command.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cni::{Args, Key, Result, Target};
use kernel::machine;
use model::{DhcpLease, DhcpState};

use crate::rpc::{Daemon, Method};
use crate::site::Site;
use crate::{Keys, Leases, plugin};

/// Which daemon listens at a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renewer {
    Ours,
    Reference,
    Nobody,
}

/// One that does not answer renews nothing, as far as anyone can tell.
pub fn renewer_at(socket: &Path) -> Renewer {
    match Daemon::at(socket, Duration::from_secs(5)).map_err(cni::warn) {
        Ok(Some(daemon)) if daemon.is_ours => Renewer::Ours,
        Ok(Some(_)) => Renewer::Reference,
        Ok(None) | Err(()) => Renewer::Nobody,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Bound,
    /// Its last renewal has failed.
    Failing,
    /// It has expired, or been refused.
    Lost,
    /// No daemon that knows it is running.
    Unattended,
}

fn in_use(journals: &Leases) -> Result<Vec<DhcpLease>> {
    let mut leases = Vec::new();
    for lease in journals.all()? {
        leases.extend(Site::of(Path::new("/"), &lease)?.map(|_| lease));
    }
    Ok(leases)
}

fn socket_of(lease: &DhcpLease) -> Result<PathBuf> {
    Ok(Keys::socket(&lease.call.config()?))
}

pub fn survey(journals: &Leases) -> Result<Vec<(DhcpLease, Condition)>> {
    let (mut renewers, mut found) = (HashMap::new(), Vec::new());
    for lease in in_use(journals)? {
        let renewer = renewers
            .entry(socket_of(&lease)?)
            .or_insert_with_key(|socket| renewer_at(socket));
        let condition = match lease.state(machine::uptime()?) {
            _ if *renewer != Renewer::Ours => Condition::Unattended,
            DhcpState::Lost => Condition::Lost,
            _ if lease.problem.is_some() => Condition::Failing,
            _ => Condition::Bound,
        };
        found.push((lease, condition));
    }
    Ok(found)
}

/// Gives each lease to the reference's daemon if that runs. No address expires by itself from then on, as none
/// of the reference's does. Returns who renews each.
pub fn hand_back(journals: &Leases) -> Result<Vec<Renewer>> {
    let mut renewers = Vec::new();
    for lease in in_use(journals)? {
        let target = Target {
            id: lease.id.clone(),
            sandbox: lease.client.sandbox.clone(),
            args: Args(lease.call.args.clone()),
        };
        renewers.push(match Daemon::at(&socket_of(&lease)?, plugin::patience())? {
            Some(mut ours) if ours.is_ours => ours
                .call(Method::HandBack, &target, &lease.call.input)
                .map(|_| Renewer::Ours)?,
            Some(mut reference) => {
                reference.call(Method::Allocate, &target, &lease.call.input)?;
                leave_to_reference(journals, &lease.id.key()).map(|()| Renewer::Reference)?
            }
            None => journals
                .write(&without_lifetime(lease, Path::new("/"))?)
                .map(|()| Renewer::Nobody)?,
        });
    }
    Ok(renewers)
}

/// For a lease that the reference's daemon has just taken.
pub(crate) fn leave_to_reference(journals: &Leases, key: &Key) -> Result<()> {
    let Some(lease) = journals.read(key)? else {
        return Ok(());
    };
    without_lifetime(lease, Path::new("/"))?;
    journals.remove(key)
}

pub(crate) fn without_lifetime(mut lease: DhcpLease, prefix: &Path) -> Result<DhcpLease> {
    lease.is_handed_back = true;
    if let Some(site) = Site::of(prefix, &lease)?.filter(|_| !lease.is_lost) {
        site.maintain(&mut lease)?;
    }
    Ok(lease)
}
