//! Rate limits, at the host's end of the container's veth.

use kernel::{LinkChange, RootQueue};
use model::{Difference, Direction, LinkId, Problem, Queues, Removal};

use super::{Site, link, refusal};
use crate::Result;
use crate::attachment::Attachment;

pub(super) fn observe(site: &mut Site, attachment: &Attachment) -> Result<()> {
    link::observe_once(site, attachment, &LinkId::HostEnd)?;
    let (socket, host_end) = (&site.host.socket, site.observed.link(&LinkId::HostEnd));
    let Some((host_end, wanted)) = host_end.zip(site.spec.rate_limits.as_ref()) else {
        return Ok(());
    };
    let mut queues = Queues::default();
    if wanted.ingress.is_some() {
        queues.host_end = Some(socket.root_queue(host_end)?);
    }
    if let Some(egress) = &wanted.egress
        && let Some(ifb) = socket.link_named(&egress.ifb)?.filter(|one| one.is_ifb())
    {
        queues.redirects = socket.redirects(host_end)?;
        let root = socket.root_queue(&ifb)?;
        queues.ifb = Some((ifb, root));
    }
    site.observed.queues = queues;
    Ok(())
}

pub(super) fn correct(site: &Site, difference: &Difference) -> Result<()> {
    let (socket, observed) = (&site.host.socket, &site.observed);
    let host_end = observed.link(&LinkId::HostEnd);
    let host_end = host_end.ok_or_else(|| refusal(difference))?;
    let limits = site.spec.rate_limits.as_ref();
    let egress = limits.and_then(|limits| limits.egress.as_ref());
    let ifb = observed.queues.ifb.as_ref().map(|(link, _)| link);
    match (&difference.problem, egress, ifb) {
        // Someone else's discipline is not ours to remove.
        (
            Problem::Limit {
                actual: RootQueue::Other(_),
                ..
            },
            ..,
        ) => return Err(refusal(difference)),
        (
            &Problem::Limit {
                direction: Direction::Ingress,
                wanted,
                ..
            },
            ..,
        ) => socket.set_bucket(host_end, wanted)?,
        (&Problem::Limit { wanted, .. }, _, Some(ifb)) => socket.set_bucket(ifb, wanted)?,
        (Problem::IfbMissing(name), Some(egress), _) => {
            socket.create_ifb(name, egress.mac, host_end.mtu)?
        }
        (Problem::IfbDown(_), _, Some(ifb)) => socket.change(ifb, LinkChange::Up)?,
        (Problem::RedirectMissing(_), _, Some(ifb)) => socket.add_redirect(host_end, ifb)?,
        (&Problem::DeadRedirect(redirect), ..) => socket.remove_redirect(host_end, redirect)?,
        _ => return Err(refusal(difference)),
    }
    Ok(())
}

pub(super) fn remove(site: &mut Site, attachment: &Attachment, removal: &Removal) -> Result<()> {
    match (site.look_for(attachment, &LinkId::HostEnd)?, removal) {
        (Some((socket, link)), Removal::IngressLimit) => socket.remove_bucket(&link)?,
        (Some((socket, link)), Removal::Redirects) => socket.remove_ingress(&link)?,
        _ => {}
    }
    Ok(())
}
