//! The tags of our own veth. An address is on the container's end only while ours is tagged with it.

use kernel::Family;
use model::LinkId;

use super::{Kernel, link};
use crate::attachment::Attachment;
use crate::{Result, liveness, tags};

pub(crate) fn apply(kernel: &mut Kernel, attachment: &Attachment) -> Result<()> {
    link::observe_once(kernel, attachment, &LinkId::HostEnd)?;
    let host_end = kernel.observed.link(&LinkId::HostEnd);
    let Some((host_end, namespace)) = host_end.zip(kernel.options.namespace) else {
        return Ok(());
    };
    let (spec, id) = (kernel.spec, &attachment.record.id);
    let tagged = tags::addresses_on(host_end, &id.network);
    let mut wanted = spec.container_addresses();
    if wanted.is_empty() && spec.external_ipam.is_some() {
        // Its IPAM plugin has yet to answer.
        wanted.clone_from(&tagged);
    }
    for stale in tagged.into_iter().filter(|one| !wanted.contains(one)) {
        // Where the address is out of reach, its tag has to stay.
        let Some(inside) = liveness::inner_end(kernel.host, host_end, namespace)? else {
            return Ok(());
        };
        let socket = namespace.route_socket();
        for address in socket.addresses_on(&inside, Family::of(stale))? {
            if address.ip() == stale {
                socket.remove_address(&inside, address)?;
            }
        }
    }
    tags::tag(kernel.host, host_end, id, &wanted).map(drop)
}
