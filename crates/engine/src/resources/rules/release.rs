//! Removing an attachment's rules.

use std::net::IpAddr;

use cni::Key;
use model::Part;
use netfilter::{Forwarding, Owner, Purpose};

use super::{StaleFlows, change, is_idle, owner, zone};
use crate::attachment::Attachment;
use crate::resources::rules::RemovedOwner;
use crate::{Host, Result};

/// Those of `parts`, whether or not the record has them. They may also lead to `addresses`, and
/// `forwarding` is what the attachment may have in firewalld.
pub(crate) fn of_parts(
    attachment: &Attachment,
    parts: &[Part],
    addresses: &[IpAddr],
    forwarding: Option<&Forwarding>,
) -> Result<()> {
    let Attachment { host, record, .. } = attachment;
    let mut purposes = Vec::from_iter(parts.iter().flat_map(|part| part.purposes()).copied());
    purposes.sort_unstable();
    let mut owner = owner(record);
    owner.addresses.extend(addresses);
    let removed = RemovedOwner {
        owner,
        record: Some(record),
        forwarding,
    };
    let is_recorded = parts.iter().any(|&part| record.has(part));
    if is_recorded || !is_idle(host, |batch| batch.release(&removed, &purposes))? {
        release(host, &removed, &purposes)?;
    }
    zone::withdraw(forwarding, &purposes)
}

/// All that have the markers of an attachment whose name is unknown.
pub(crate) fn of_key(host: &Host, key: &Key) -> Result<()> {
    let removed = RemovedOwner {
        owner: Owner {
            key: key.clone(),
            id: None,
            origin: String::new(),
            addresses: Vec::new(),
        },
        record: None,
        forwarding: None,
    };
    if is_idle(host, |batch| batch.release(&removed, &Purpose::ALL))? {
        return Ok(());
    }
    release(host, &removed, &Purpose::ALL)
}

fn release(host: &Host, removed: &RemovedOwner, purposes: &[Purpose]) -> Result<()> {
    let mut flows = StaleFlows::default();
    change(host, &mut flows, |batch| batch.release(removed, purposes))?;
    flows.clear(host)
}
