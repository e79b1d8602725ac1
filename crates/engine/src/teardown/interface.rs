//! Removing an interface of ours, and giving an IPAM plugin its DEL.

use std::net::IpAddr;
use std::path::Path;

use cni::{Invocation, Verb};
use kernel::{Family, Link, Namespace};
use model::{Evidence, Hints};

use super::Removal;
use crate::attachment::Attachment;
use crate::resources::pin_mac_borrowed_from;
use crate::{Error, Host, Result, adoption, liveness, tags};

pub(super) fn external_ipam(attachment: &Attachment, hints: &Hints) -> Option<Invocation> {
    if attachment.record.makes_interface() {
        return attachment.record.spec().external_ipam;
    }
    // One that is not there has given nothing.
    let hinted = hints.external_ipam.clone();
    hinted.filter(|ipam| ipam.locate().is_ok())
}

pub(super) enum Outcome {
    Gone,
    StillOwesIpam(Error),
}

/// The link whose deletion takes the container's interface away.
enum Doomed {
    HostEnd(Link),
    Stacked(Link, Namespace),
    /// In the namespace with this ID, to which no path leads.
    Remote(Link, i32),
}

/// Fails if the link may still be there. Adds the addresses that it was tagged with to `addresses`.
pub(super) fn remove(
    attachment: &mut Attachment,
    ipam: Option<Invocation>,
    removal: &Removal,
    leased: &[IpAddr],
    addresses: &mut Vec<IpAddr>,
) -> Result<Outcome> {
    let record = &attachment.record;
    let is_stacked = record.stacked().is_some()
        || (removal.hints.driver().is_some() && !record.makes_interface());
    let mut doomed = if is_stacked {
        find_stacked(attachment, removal, leased)?
    } else {
        find_veth(attachment, removal, leased)?
    };
    if let Some(Doomed::HostEnd(link) | Doomed::Stacked(link, _) | Doomed::Remote(link, _)) =
        &doomed
    {
        addresses.extend(tags::addresses_on(link, &record.id.network));
    }

    let mut outcome = Outcome::Gone;
    if let Some(ipam) = ipam {
        let namespace = Namespace::open(Path::new(&removal.sandbox))?;
        // DHCP gives its lease back through the link, so that stays for now and only loses its addresses.
        if let Some(link) = &doomed
            && !link.strip(attachment.host, namespace.as_ref())?
        {
            link.delete(attachment, &Removal::default())?;
            doomed = None;
        }
        let target = attachment.target(namespace.map_or("", |_| &removal.sandbox));
        let previous = removal.hints.previous.as_ref();
        let call = |environment: cni::Environment| {
            ipam.call(Verb::Del, Some(&target), previous, environment)
        };
        if let Err(error) = attachment.delegate(&[], call) {
            outcome = Outcome::StillOwesIpam(error);
        }
    }
    doomed.map_or(Ok(()), |link| link.delete(attachment, removal))?;
    Ok(outcome)
}

/// For an attachment that moves to another namespace.
pub(crate) fn remove_link(attachment: &Attachment) -> Result<()> {
    let removal = &Removal::default();
    let doomed = match attachment.link()? {
        Some(link) => Some(Doomed::HostEnd(link)),
        None => find_stacked(attachment, removal, &[])?,
    };
    doomed.map_or(Ok(()), |link| link.delete(attachment, removal))
}

fn find_veth(
    attachment: &Attachment,
    removal: &Removal,
    leased: &[IpAddr],
) -> Result<Option<Doomed>> {
    let Attachment { host, record, .. } = attachment;
    let mut link = attachment.link()?;
    if link.is_none() && !record.makes_interface() {
        let namespace = Namespace::open(Path::new(&removal.sandbox))?;
        let (ifname, hints) = (&record.id.ifname, &removal.hints);
        link = adoption::untagged_veth(host, ifname, hints, leased, namespace.as_ref())?;
    }
    Ok(link.map(Doomed::HostEnd))
}

fn find_stacked(
    attachment: &Attachment,
    removal: &Removal,
    leased: &[IpAddr],
) -> Result<Option<Doomed>> {
    let Attachment {
        host, record, key, ..
    } = attachment;
    if let Some((_, namespace)) = liveness::namespace_to_leave(host, record, &removal.sandbox)? {
        let mut link = attachment.stacked_link(&namespace)?;
        if link.is_none() && !record.makes_interface() {
            let ifname = &record.id.ifname;
            link = adoption::untagged_stacked(&namespace, ifname, &removal.hints, leased)?;
        }
        if let Some(link) = link {
            return Ok(Some(Doomed::Stacked(link, namespace)));
        }
    }
    let remote = match record.placement.origin.evidence(&host.here) {
        Evidence::TagIn(id) => {
            let link = host.socket.link_in(id, &tags::inner_name(key))?;
            link.map(|link| (id, link))
        }
        // The search reads every namespace, so it takes a sign that the journal has been lost.
        _ if !leased.is_empty() || attachment.is_damaged() => {
            let mut all = tags::links_inside(host)?.into_iter();
            all.find(|(_, link)| tags::keys_inside(link).any(|one| one == *key))
        }
        _ => None,
    };
    let remote = remote.filter(|(_, link)| link.stacking.is_some());
    Ok(remote.map(|(id, link)| Doomed::Remote(link, id)))
}

impl Doomed {
    /// Removes the addresses of the container's interface. Returns false if that is out of reach.
    fn strip(&self, host: &Host, namespace: Option<&Namespace>) -> Result<bool> {
        let (inner, namespace) = match (self, namespace) {
            (Self::Stacked(link, namespace), _) => (Some(link.clone()), namespace),
            (Self::HostEnd(link), Some(namespace)) => {
                (liveness::inner_end(host, link, namespace)?, namespace)
            }
            _ => return Ok(false),
        };
        let (Some(inner), socket) = (inner, namespace.route_socket()) else {
            return Ok(false);
        };
        for family in Family::BOTH {
            for address in socket.addresses_on(&inner, family)? {
                socket.remove_address(&inner, address)?;
            }
        }
        Ok(true)
    }

    fn delete(&self, attachment: &Attachment, removal: &Removal) -> Result<()> {
        let host = attachment.host;
        match self {
            Self::HostEnd(link) => {
                pin_mac_borrowed_from(host, link, None)?;
                removal.delete_link(attachment, &host.socket, link)
            }
            Self::Stacked(link, namespace) => {
                removal.delete_link(attachment, namespace.route_socket(), link)
            }
            Self::Remote(link, id) => Ok(host.socket.delete_link_in(*id, link)?),
        }
    }
}
