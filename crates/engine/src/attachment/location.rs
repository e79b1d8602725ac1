//! Whether an attachment is in a given namespace.

use kernel::Namespace;
use model::Evidence;

use crate::attachment::{Attachment, ends, liveness};
use crate::{Error, Result};

pub(crate) fn cookie_of(namespace: Option<&Namespace>) -> Result<Option<u64>> {
    namespace.map_or(Ok(None), |namespace| {
        Ok(namespace.route_socket().cookie()?)
    })
}

/// Whether the record already places the attachment in this namespace, under this path.
pub(crate) fn is_placed_in(
    attachment: &Attachment,
    sandbox: &str,
    namespace: Option<&Namespace>,
) -> Result<bool> {
    let placement = &attachment.record.placement;
    Ok(placement.origin.is_on_same_host(&attachment.host.here)
        && placement.sandbox == sandbox
        && placement.cookie == cookie_of(namespace)?)
}

pub(crate) fn lives_outside(attachment: &Attachment, namespace: &Namespace) -> Result<bool> {
    let (host, record) = (attachment.host, &attachment.record);
    if let Some(link) = attachment.link()? {
        return Ok(!ends::leads_into(host, &link, namespace)?);
    }
    match record.placement.origin.evidence(&host.here) {
        Evidence::Died => Ok(false),
        Evidence::TagIn(id) => Ok(host.socket.id_of(namespace)? != Some(id)
            && !liveness::is_gone(host, &attachment.key, record)?),
        Evidence::None if record.placement.cookie == cookie_of(Some(namespace))? => Ok(false),
        // Without a tag, the best evidence is the old namespace itself.
        Evidence::None => match liveness::namespace_of(host, record)? {
            Some(old) => has_an_address_in(attachment, &old),
            None => Ok(false),
        },
    }
}

/// Whether the interface of the attachment's name in `namespace` has any recorded address.
pub fn has_an_address_in(attachment: &Attachment, namespace: &Namespace) -> Result<bool> {
    let present = ends::addresses_inside(namespace, &attachment.record.id.ifname)?;
    Ok(attachment
        .record
        .addresses()
        .iter()
        .any(|one| present.contains(one)))
}

/// Fails if the container has an interface by our name. For when we have none in it.
pub(crate) fn refuse_foreign_interface(
    attachment: &Attachment,
    namespace: &Namespace,
) -> Result<()> {
    let id = &attachment.record.id;
    match namespace.route_socket().link_named(&id.ifname)? {
        None => Ok(()),
        Some(_) => Err(Error::Refused(format!(
            "the container's interface {:?} already exists and does not belong to {id}: remove it, \
             or use another CNI_IFNAME",
            id.ifname
        ))),
    }
}
