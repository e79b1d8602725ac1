//! Queueing disciplines.

use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};

use crate::netlink::Request;
use crate::{During, Link, Result, RouteSocket};

impl RouteSocket {
    /// Removes a token bucket at the link's root, and an ingress discipline. Other kinds stay.
    pub fn remove_shaping(&self, link: &Link) -> Result<()> {
        for (parent, kind) in [(TcHandle::ROOT, "tbf"), (TcHandle::INGRESS, "ingress")] {
            let mut message = TcMessage::with_index(link.index.cast_signed());
            message.header.parent = parent;
            message.attributes.push(TcAttribute::Kind(kind.into()));
            (self
                .socket
                .execute(&Request::new(libc::RTM_DELQDISC, 0, &message)))
            // There is none, or it is of another kind.
            .or_done(&[libc::ENOENT, libc::EINVAL])
            .during(|| format!("remove the {kind} queueing discipline of {:?}", link.name))?;
        }
        Ok(())
    }
}
