use std::fs::File;
use std::time::Duration;

use netlink_packet_core::NetlinkBuffer;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::os::fd::AsFd;

use crate::{During, Result};

/// What the kernel has announced since the last look.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// A link or an address changed.
    pub links: bool,
    /// An nftables table, chain, rule or set was deleted, as in a flush.
    pub rules: bool,
    /// Anything else in nftables changed, as in every ADD and DEL.
    pub details: bool,
    /// Something was mounted or unmounted, such as a container's namespace.
    pub mounts: bool,
}

/// A subscription to changes in the current network namespace.
pub struct Events {
    links: netlink_sys::Socket,
    rules: Option<netlink_sys::Socket>,
    mounts: File,
}

impl Events {
    pub fn subscribe() -> Result<Self> {
        let link_groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
        ];
        let rules = listen(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES.cast_unsigned()]);
        Ok(Self {
            links: listen(NETLINK_ROUTE, &link_groups)?,
            rules: rules.unless(&[libc::EPROTONOSUPPORT])?,
            mounts: File::open("/proc/thread-self/mounts").during(|| "watch the mounts".into())?,
        })
    }

    /// Sleeps until the kernel announces something or `limit` has passed.
    pub fn wait(&self, limit: Duration) -> Result<Changes> {
        let sockets = [&self.links].into_iter().chain(&self.rules);
        let mut waiting: Vec<_> = sockets
            .map(|s| PollFd::new(s.as_fd(), PollFlags::POLLIN))
            .collect();
        waiting.push(PollFd::new(self.mounts.as_fd(), PollFlags::POLLPRI));
        poll(
            &mut waiting,
            PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX),
        )
        .or_done(&[libc::EINTR])
        .during(|| "wait for netlink events".into())?;

        let mut changes = Changes {
            mounts: waiting.last().and_then(PollFd::any) == Some(true),
            ..Changes::default()
        };
        drain(&self.links, |_| changes.links = true)?;
        if let Some(socket) = &self.rules {
            drain(socket, |message| {
                match message.map(|(kind, _)| i32::from(kind & 0xff)) {
                    None
                    | Some(
                        libc::NFT_MSG_DELTABLE
                        | libc::NFT_MSG_DELCHAIN
                        | libc::NFT_MSG_DELRULE
                        | libc::NFT_MSG_DELSET,
                    ) => changes.rules = true,
                    Some(_) => changes.details = true,
                }
            })?;
        }
        Ok(changes)
    }
}

pub(super) fn listen(protocol: isize, groups: &[u32]) -> Result<netlink_sys::Socket> {
    let subscribe = || {
        let mut socket = netlink_sys::Socket::new(protocol)?;
        socket.bind_auto()?;
        groups
            .iter()
            .try_for_each(|&group| socket.add_membership(group))?;
        Ok::<_, std::io::Error>(socket)
    };
    subscribe().during(|| "subscribe to netlink events".into())
}

/// Passes on the kind and the payload of each queued message, and `None` where some were lost.
pub(super) fn drain(
    socket: &netlink_sys::Socket,
    mut visit: impl FnMut(Option<(u16, &[u8])>),
) -> Result<()> {
    let mut datagram = Vec::with_capacity(16 * 1024);
    loop {
        datagram.clear();
        match socket
            .recv(&mut datagram, libc::MSG_DONTWAIT)
            .unless(&[libc::EAGAIN])
        {
            Ok(None) => return Ok(()),
            Ok(Some(_)) => {}
            Err(error) if error.is(&[libc::ENOBUFS]) => visit(None),
            Err(error) => return Err(error).during(|| "read netlink events".into()),
        }
        let mut rest = datagram.as_slice();
        while let Ok(message) = NetlinkBuffer::new_checked(rest) {
            visit(Some((message.message_type(), message.payload())));
            rest = rest
                .get((message.length() as usize).next_multiple_of(4)..)
                .unwrap_or_default();
        }
    }
}
