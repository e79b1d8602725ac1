use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::sys::socket::{setsockopt, sockopt};

use super::events::{drain, listen};
use crate::{During, Result};

/// The messages of one of netfilter's groups, in the namespace where it was opened.
pub struct Subscription(netlink_sys::Socket);

impl Subscription {
    pub fn netfilter(group: u32) -> Result<Self> {
        const ROOM: usize = 8 << 20;
        let socket = listen(NETLINK_NETFILTER, &[group])?;
        // Only the machine's own root may pass net.core.rmem_max.
        setsockopt(&socket, sockopt::RcvBufForce, &ROOM)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &ROOM))
            .during(|| "make room for netlink events".into())?;
        Ok(Self(socket))
    }

    /// Passes on the payload of each queued message, and `None` where some were lost.
    pub fn drain(&self, mut visit: impl FnMut(Option<&[u8]>)) -> Result<()> {
        drain(&self.0, |message| {
            visit(message.map(|(_, payload)| payload))
        })
    }
}
