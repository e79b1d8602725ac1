//! The tags of our own interface. It loses an address before it loses that tag.

use std::net::IpAddr;

use kernel::{Family, Route};
use model::{LinkId, Mode};

use super::{Kernel, link};
use crate::attachment::Attachment;
use crate::{Result, liveness, tags};

pub(crate) fn apply(kernel: &mut Kernel, attachment: &Attachment) -> Result<()> {
    let (spec, id) = (kernel.spec, &attachment.record.id);
    let Some((bearer, namespace)) = spec.interface().zip(kernel.options.namespace) else {
        return Ok(());
    };
    link::observe_once(kernel, attachment, &bearer)?;
    let Some(link) = kernel.observed.link(&bearer).cloned() else {
        return Ok(());
    };
    let mut tagged = tags::addresses_on(&link, &id.network);
    if tags::is_full(&link) && kernel.options.mode == Mode::Add {
        // Nothing else says which further addresses an earlier ADD gave it.
        let is_link_local =
            |one: &IpAddr| matches!(one, IpAddr::V6(one) if one.is_unicast_link_local());
        let present = liveness::addresses_inside(namespace, &id.ifname)?.into_iter();
        tagged.extend(Vec::from_iter(
            present.filter(|one| !is_link_local(one) && !tagged.contains(one)),
        ));
    }
    let mut wanted = spec.container_addresses();
    if wanted.is_empty() && spec.external_ipam.is_some() {
        // Its IPAM plugin has yet to answer.
        wanted.clone_from(&tagged);
    }
    for stale in tagged.iter().copied().filter(|one| !wanted.contains(one)) {
        link::observe_once(kernel, attachment, &LinkId::Container)?;
        // Where the address is out of reach, its tag has to stay.
        let Some((socket, inside)) = kernel.reach(&LinkId::Container) else {
            return Ok(());
        };
        for address in socket.addresses_on(inside, Family::of(stale))? {
            if address.ip() == stale {
                socket.remove_address(inside, address)?;
            }
        }
        if bearer == LinkId::HostEnd && link.master.is_none() {
            let route = Route::to_neighbour(stale, Route::SCOPE_HOST);
            kernel.host.socket.remove_route(&link, &route)?;
        }
    }
    match bearer {
        LinkId::HostEnd => {
            // A static address is the operator's word, and two may have it, as in a rolling update.
            for address in wanted
                .clone()
                .into_iter()
                .filter(|one| spec.leases.is_none() && !tagged.contains(one))
            {
                if tags::other_link_with(kernel.host, id, address)?.is_some() {
                    wanted.retain(|&one| one != address);
                }
            }
            tags::tag(kernel.host, &link, id, &wanted).map(drop)
        }
        _ => tags::tag_stacked(namespace, &link, id, &wanted),
    }
}
