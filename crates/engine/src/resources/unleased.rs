//! Addresses that come with no lease of ours: static ones, and those of another IPAM plugin.
//!
//! Nothing is reclaimed when such an address goes to the next container, so the rules of a dead one
//! could lead there. A note in `/run` says who has had it. After a reboot, the sweep sees to them.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cni::Key;
use model::Record;

use crate::attachment::{Attachment, journals, liveness};
use crate::host::notes;
use crate::{Error, Host, Result};

fn path(host: &Host, network: &str, address: IpAddr) -> PathBuf {
    notes::run_path(host, "address", Path::new(&format!("{network} {address}")))
}

/// Whether the note names the attachment, and the records of the others that it names and that have the address.
pub(crate) fn holders(attachment: &Attachment, address: IpAddr) -> Result<(bool, Vec<Record>)> {
    let Attachment {
        host, record, key, ..
    } = attachment;
    let note = notes::read(&path(host, &record.id.network, address))?;
    let (own, others): (Vec<_>, Vec<_>) = note
        .lines()
        .filter_map(Key::parse)
        .partition(|one| one == key);
    let others = others.iter().filter_map(|key| journals::read(host, key));
    Ok((
        !own.is_empty(),
        others
            .filter(|one| one.addresses().contains(&address))
            .collect(),
    ))
}

pub(crate) fn note<'r>(
    attachment: &Attachment,
    address: IpAddr,
    holders: impl Iterator<Item = &'r Record>,
) -> Result<()> {
    let path = path(attachment.host, &attachment.record.id.network, address);
    match String::from_iter(holders.map(|one| format!("{}\n", one.id.key()))).as_str() {
        "" => notes::remove(&path),
        keys => notes::write(&path, keys),
    }
}

pub(crate) fn addresses_of(record: &Record) -> Vec<IpAddr> {
    match record.leases() {
        Some(_) => Vec::new(),
        None => record.spec().container_addresses(),
    }
}

/// For a rebuild. A container that has started since, with one of its addresses, keeps that.
pub(crate) fn refuse_if_taken(attachment: &Attachment) -> Result<()> {
    for address in addresses_of(&attachment.record) {
        for other in holders(attachment, address)?.1 {
            if !liveness::is_gone(attachment.host, &other.id.key(), &other)? {
                let id = other.id;
                return Err(Error::Refused(format!(
                    "its address {address} is in use by {id}: stop one of the two"
                )));
            }
        }
    }
    Ok(())
}

/// For an attachment whose interface and rules have gone.
pub(crate) fn give_up(attachment: &Attachment) -> Result<()> {
    for address in addresses_of(&attachment.record) {
        if let (true, others) = holders(attachment, address)? {
            note(attachment, address, others.iter())?;
        }
    }
    Ok(())
}
