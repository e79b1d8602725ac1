//! The tags of our own interface. It loses an address before it loses that tag.

use kernel::{Family, Route};
use model::{LinkId, Mode};

use super::{Site, link, standalone};
use crate::Result;
use crate::attachment::{Attachment, ends, tags};
use crate::resources::interface;

pub(crate) fn apply(site: &mut Site, attachment: &Attachment) -> Result<()> {
    let (spec, id) = (site.spec, &attachment.record.id);
    let Some((bearer, namespace)) = spec.interface().zip(site.options.namespace) else {
        return Ok(());
    };
    link::observe_once(site, attachment, &bearer)?;
    let Some(link) = site.observed.link(&bearer).cloned() else {
        return Ok(());
    };
    let mut tagged = tags::addresses_on(&link, &id.network);
    if tags::is_full(&link) && site.options.mode == Mode::Add {
        // Nothing else says which further addresses an earlier ADD gave it.
        let present = ends::addresses_inside(namespace, &id.ifname)?.into_iter();
        tagged.extend(Vec::from_iter(present.filter(|one| {
            !interface::is_link_local(*one) && !tagged.contains(one)
        })));
    }
    let mut wanted = spec.container_addresses();
    if wanted.is_empty() && spec.external_ipam.is_some() {
        // Its IPAM plugin has yet to answer.
        wanted.clone_from(&tagged);
    }
    for stale in tagged.iter().copied().filter(|one| !wanted.contains(one)) {
        link::observe_once(site, attachment, &LinkId::Container)?;
        // Where the address is out of reach, its tag has to stay.
        let Some((socket, inside)) = site.reach(&LinkId::Container) else {
            return Ok(());
        };
        for address in socket.addresses_on(inside, Family::of(stale))? {
            if address.ip() == stale {
                socket.remove_address(inside, address)?;
            }
        }
        if bearer == LinkId::HostEnd && link.master.is_none() {
            let route = Route::to_neighbour(stale, Route::SCOPE_HOST);
            site.host.socket.remove_route(&link, &route)?;
        }
    }
    match spec.standalone() {
        None => {
            // A static address is the operator's word, and two may have it, as in a rolling update.
            for address in wanted
                .clone()
                .into_iter()
                .filter(|one| spec.leases.is_none() && !tagged.contains(one))
            {
                if tags::other_link_with(site.host, id, address)?.is_some() {
                    wanted.retain(|&one| one != address);
                }
            }
            tags::tag(site.host, &link, id, &wanted).map(drop)
        }
        Some(kind) => standalone::tag(attachment, namespace, &link, kind.driver(), &wanted),
    }
}
