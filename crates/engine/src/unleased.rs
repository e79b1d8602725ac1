//! Addresses that come with no lease of ours: static ones, and those of another IPAM plugin.
//!
//! Nothing is reclaimed when such an address goes to the next container, so the rules of a dead one
//! could lead there. A note in `/run` says who had it last. After a reboot, the sweep sees to them.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cni::Key;
use model::{Hints, Part, Record};

use crate::attachment::Attachment;
use crate::error::{best_effort, despite_the_disk};
use crate::liveness::DYING;
use crate::{Error, Host, Result, journals, liveness, notes, teardown};

fn path(host: &Host, network: &str, address: IpAddr) -> PathBuf {
    notes::run_path(host, "address", Path::new(&format!("{network} {address}")))
}

fn last_holder(host: &Host, network: &str, address: IpAddr) -> Result<Option<Key>> {
    Ok(Key::parse(&notes::read(&path(host, network, address))?))
}

fn addresses_of(record: &Record) -> Vec<IpAddr> {
    match record.leases() {
        Some(_) => Vec::new(),
        None => record.spec().container_addresses(),
    }
}

/// Call before the attachment gets its rules.
pub(crate) fn take(attachment: &Attachment) -> Result<()> {
    let Attachment {
        host, record, key, ..
    } = attachment;
    for address in addresses_of(record) {
        let last = last_holder(host, &record.id.network, address)?;
        if last.as_ref() == Some(key) {
            continue;
        }
        let last = last.and_then(|key| journals::read(host, &key));
        let last = last.filter(|last| last.addresses().contains(&address));
        if last.map_or(Ok(true), |last| withdraw_if_dead(host, &last))? {
            best_effort(notes::write(&path(host, &record.id.network, address), key));
        }
    }
    Ok(())
}

/// Returns false if it lives.
fn withdraw_if_dead(host: &Host, last: &Record) -> Result<bool> {
    let key = last.id.key();
    let mut is_withdrawn = false;
    // Unless its namespace is still in reach, that may be ending just now.
    deadline::poll(DYING, || {
        if liveness::is_gone(host, &key, last)?
            && let Some(mut dead) = Attachment::try_lock(host, &last.id)?
            && liveness::is_gone(host, &key, &dead.record)?
        {
            teardown::remove_rules(&dead, &[Part::Interface], &Hints::default(), &[])?;
            teardown::withdraw_rules(&mut dead)?;
            despite_the_disk(dead.save())?;
            is_withdrawn = true;
        }
        Ok::<_, Error>(is_withdrawn || liveness::namespace_of(host, last)?.is_some())
    })?;
    Ok(is_withdrawn)
}

/// For an attachment whose interface and rules have gone.
pub(crate) fn give_up(attachment: &Attachment) -> Result<()> {
    let Attachment {
        host, record, key, ..
    } = attachment;
    for address in addresses_of(record) {
        if last_holder(host, &record.id.network, address)?.as_ref() == Some(key) {
            notes::remove(&path(host, &record.id.network, address))?;
        }
    }
    Ok(())
}
