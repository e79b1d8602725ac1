//! Finding a link that has no tag.

use std::net::IpAddr;

use kernel::{Link, Namespace};
use model::{Hints, Ipam, Wiring};

use crate::attachment::unmanaged::{self, UnmanagedLink};
use crate::attachment::{Attachment, ends, tags};
use crate::planning::request::Request;
use crate::resources::{leases, standalone};
use crate::{Host, Result};

/// Says of an untagged link on the host whether it is a veth that is wired as the hints have it.
fn wiring_test(host: &Host, hints: &Hints) -> Result<Option<impl Fn(&Link) -> bool + use<>>> {
    let (is_a_port, bridge) = match &hints.wiring {
        Some(Wiring::Bridge(name)) => (true, host.socket.link_named(name)?),
        Some(Wiring::Routed) => (false, None),
        Some(Wiring::Standalone(_)) | None => return Ok(None),
    };
    let master = bridge.map(|bridge| bridge.index);
    Ok(Some(move |link: &Link| {
        is_untagged(link) && link.master.is_some() == is_a_port && link.master == master
    }))
}

fn is_untagged(link: &Link) -> bool {
    link.is_veth() && tags::key_on(link).is_none()
}

/// The veth of an attachment that the reference plugins made. Its name alone proves nothing: it must
/// match the result, or be wired as ours and have our lease's address.
pub(super) fn untagged_veth(
    host: &Host,
    ifname: &str,
    hints: &Hints,
    leased: &[IpAddr],
    namespace: Option<&Namespace>,
) -> Result<Option<Link>> {
    let Some(is_wired) = wiring_test(host, hints)? else {
        return Ok(None);
    };
    let interfaces = hints.previous.iter().flat_map(|result| &result.interfaces);
    for named in interfaces.filter(|one| one.sandbox.is_none()) {
        let matches = |link: &Link| {
            is_untagged(link) && link.peer_namespace.is_some() && Some(link.mac) == named.ethernet()
        };
        if let Some(link) = host.socket.link_named(&named.name)?.filter(matches) {
            return Ok(Some(link));
        }
    }
    if !leased.is_empty() {
        let has_lease = |UnmanagedLink { link, addresses }: &UnmanagedLink| {
            is_wired(link) && leased.iter().any(|one| addresses.contains(one))
        };
        let mut unmanaged = unmanaged::unmanaged_links(host)?.into_iter().flatten();
        return Ok(unmanaged.find(has_lease).map(|found| found.link));
    }
    match (namespace, &hints.lease_directory) {
        (Some(namespace), None) => Ok(ends::outer_end(host, namespace, ifname)?.filter(is_wired)),
        _ => Ok(None),
    }
}

/// The same, for a standalone link. Where there are leases, it must match one or the result.
pub(super) fn untagged_standalone(
    namespace: &Namespace,
    ifname: &str,
    hints: &Hints,
    leased: &[IpAddr],
) -> Result<Option<Link>> {
    let Some(driver) = hints.driver() else {
        return Ok(None);
    };
    let fits = |link: &Link| driver.could_have_made(link);
    let Some(link) = namespace.route_socket().link_named(ifname)?.filter(fits) else {
        return Ok(None);
    };
    let present = ends::addresses_inside(namespace, ifname)?;
    let mut expected = leased.iter().copied().chain(hints.previous_addresses());
    let is_proven = hints.lease_directory.is_none() || expected.any(|one| present.contains(&one));
    Ok((is_proven && tags::keys_of(namespace, &link)?.is_empty()).then_some(link))
}

/// For ADD: tags the link that the reference plugins gave this attachment, if it has the addresses to
/// prove that.
pub(crate) fn tag_reference_link(
    attachment: &Attachment,
    request: &Request,
    namespace: &Namespace,
) -> Result<()> {
    let Attachment { host, record, .. } = attachment;
    let (id, ifname) = (&record.id, &record.id.ifname);
    if record.makes_interface() {
        return Ok(());
    }
    let (mut leased, mut fixed) = (Vec::new(), Vec::new());
    match request.plugin.ipam() {
        Ipam::Leases(asked) => leased = leases::leased_in(attachment, &asked.directory)?,
        Ipam::Fixed(granted) => {
            let present = ends::addresses_inside(namespace, ifname)?;
            fixed = granted.addresses_of(ifname);
            fixed.retain(|address| present.contains(address));
        }
        Ipam::None | Ipam::External(_) => {}
    }
    let addresses = [&*leased, &fixed].concat();
    if addresses.is_empty() || attachment.link()?.is_some() {
        return Ok(());
    }
    // An ADD's `prevResult` is about other plugins' links.
    let hints = Hints {
        previous: None,
        ..request.hints.clone()
    };
    if let Some(link) = untagged_veth(host, ifname, &hints, &leased, Some(namespace))? {
        tags::tag(host, &link, id, &addresses)?;
    }
    if let Some((link, driver)) =
        untagged_standalone(namespace, ifname, &hints, &leased)?.zip(hints.driver())
    {
        standalone::tag(attachment, namespace, &link, driver, &addresses)?;
    }
    Ok(())
}
