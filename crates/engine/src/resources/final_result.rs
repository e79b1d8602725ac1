//! The end of a chain. We cannot rebuild what a foreign plugin made, but we can tell that it is gone.

use std::net::IpAddr;
use std::path::Path;

use cni::CniResult;
use kernel::{Link, Namespace};
use model::{FinalResult, Tag};

use super::Site;
use crate::Result;
use crate::attachment::{Attachment, ends, tags};
use crate::error::despite_the_disk;

pub(super) fn observe(site: &mut Site, attachment: &Attachment) -> Result<()> {
    let Some(namespace) = site.options.namespace else {
        return Ok(());
    };
    let (host, placement) = (site.host, &attachment.record.placement);
    let is_elsewhere = match attachment.link()? {
        Some(link) => !ends::leads_into(host, &link, namespace)?,
        // Our own missing link is reported as such.
        None if site.options.adoption.is_some() || site.spec.makes_interface() => false,
        None => {
            placement.origin.boot_id != host.here.boot_id
                || placement.cookie != namespace.route_socket().cookie()?
        }
    };
    let addresses = ends::addresses_inside(namespace, &attachment.record.id.ifname)?;
    let named = namespace
        .route_socket()
        .link_named(&attachment.record.id.ifname)?;
    site.observed.lacks_foreign_interface = !site.spec.makes_interface()
        && named.is_none()
        && attachment.link()?.is_none()
        && site
            .spec
            .final_result
            .as_ref()
            .is_some_and(|end| !end.addresses.is_empty());
    site.observed.attached_elsewhere = is_elsewhere.then(|| placement.sandbox.clone());
    site.observed.interface_addresses = Some(addresses);
    Ok(())
}

/// A chain's result as it is to be recorded, once the interface has its tags.
pub(crate) fn conclude(
    attachment: &mut Attachment,
    result: CniResult,
    repair: bool,
    namespace: &Namespace,
) -> Result<FinalResult> {
    let addresses = tag_foreign_link(attachment, &result, namespace)?;
    Ok(FinalResult {
        result,
        addresses,
        repair,
    })
}

pub(crate) fn tag_again(attachment: &mut Attachment, namespace: Option<&Namespace>) -> Result<()> {
    let result = attachment
        .record
        .final_result()
        .map(|end| end.result.clone());
    if let Some((result, namespace)) = result.zip(namespace) {
        tag_foreign_link(attachment, &result, namespace)?;
        despite_the_disk(attachment.save())?;
    }
    Ok(())
}

/// Tags the container's interface, if a foreign plugin made it. Returns the addresses of `result`
/// that are on that interface.
pub(crate) fn tag_foreign_link(
    attachment: &mut Attachment,
    result: &CniResult,
    namespace: &Namespace,
) -> Result<Vec<IpAddr>> {
    let (host, id) = (attachment.host, &attachment.record.id);
    let present = ends::addresses_inside(namespace, &id.ifname)?;
    let mut addresses = result.addresses_of(&id.ifname);
    addresses.retain(|address| present.contains(address));
    if attachment.record.makes_interface() || result.inside(&id.ifname).is_none() {
        return Ok(addresses);
    }
    // A link that is tagged on the host is deleted with its attachment. So the result must show that it
    // was made for this one: a plugin may also lend the container one end of the operator's veth.
    let is_its_own = |link: &Link| match tags::key_on(link) {
        Some(key) => key == attachment.key,
        None => result.has_outside(&link.name),
    };
    let tag = match ends::outer_end(host, namespace, &id.ifname)?.filter(is_its_own) {
        Some(link) => tags::tag(host, &link, id, &addresses)?,
        None => match namespace.route_socket().link_named(&id.ifname)? {
            Some(link) if !namespace.is_home() => {
                tags::tag_inside(host, namespace, &link, &attachment.key)?
            }
            _ => return Ok(addresses),
        },
    };
    // Record the tag only once it is on the link: a recorded tag that is missing means that the
    // container has died.
    attachment.record.placement.origin.tag = tag;
    Ok(addresses)
}

/// Takes our tag off a device that outlasts its container. One that was made for it goes with it.
pub(crate) fn untag_device(attachment: &mut Attachment) -> Result<()> {
    let (host, name) = (attachment.host, tags::inner_name(&attachment.key));
    if attachment.record.makes_interface()
        || !matches!(attachment.record.placement.origin.tag, Tag::InNamespace(_))
    {
        return Ok(());
    }
    if let Some(returned) = host.socket.link_known_as(&name)? {
        return Ok(host.socket.remove_names(&returned, &[name])?);
    }
    if let Some(namespace) = Namespace::open(Path::new(&attachment.record.placement.sandbox))?
        && let Some(link) = namespace.route_socket().link_known_as(&name)?
        && link.kind.is_empty()
    {
        attachment.record.placement.origin.tag = Tag::Nowhere;
        despite_the_disk(attachment.save())?;
        namespace.route_socket().remove_names(&link, &[name])?;
    }
    Ok(())
}
