//! The sockets that wait for clients, and the processes that hold them.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use crate::netlink::{Attributes, Request, Socket, Writer, number_at};
use crate::{During, Family, Result, address_from};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp,
}

impl Transport {
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
        }
    }
}

// From linux/sock_diag.h, linux/inet_diag.h and net/tcp_states.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_LENGTH: usize = 56;
const PORT_AT: usize = 4;
const ADDRESS_AT: usize = 8;
const INODE_AT: usize = 68;
const REPLY_LENGTH: usize = 72;
const INET_DIAG_SKV6ONLY: u16 = 11;
const TCP_CLOSE: u32 = 7;
const TCP_LISTEN: u32 = 10;

/// A TCP socket that listens, or a UDP socket that is bound and not connected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    pub address: SocketAddr,
    /// Whether it is bound to `::` and takes IPv4 too.
    pub is_dual_stack: bool,
    pub inode: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub id: u32,
    pub name: String,
}

impl Listener {
    /// Those of the namespace that this thread is in. `None` if the kernel lacks the module that
    /// lists them.
    pub fn all(transport: Transport) -> Result<Option<Vec<Self>>> {
        let state = match transport {
            Transport::Tcp => TCP_LISTEN,
            Transport::Udp => TCP_CLOSE,
        };
        let list = || {
            let socket = Socket::diagnostics()?;
            let mut found = Vec::new();
            for family in Family::BOTH {
                let mut filter = vec![family.on_wire().into(), transport.number(), 0, 0];
                filter.extend((1_u32 << state).to_ne_bytes());
                filter.resize(REQUEST_LENGTH, 0);
                let request = Request::written(SOCK_DIAG_BY_FAMILY, 0, Writer::after(&filter));
                found.extend(socket.dump(&request, |payload| Self::read(payload, family))?);
            }
            Ok::<_, crate::Error>(found)
        };
        (list().unless(&[libc::ENOENT, libc::EPROTONOSUPPORT]))
            .during(|| "list the listening sockets".into())
    }

    fn read(payload: &[u8], family: Family) -> Option<Self> {
        let port = u16::from_be_bytes(*payload.get(PORT_AT..)?.first_chunk()?);
        let address = address_from(payload.get(ADDRESS_AT..ADDRESS_AT + family.pick(4, 16))?)?;
        let is_ipv6_only = Attributes::after(REPLY_LENGTH, payload).flag(INET_DIAG_SKV6ONLY);
        Some(Self {
            address: SocketAddr::new(address.to_canonical(), port),
            is_dual_stack: address.is_ipv6() && address.is_unspecified() && !is_ipv6_only,
            inode: number_at(payload, INODE_AT)?,
        })
    }

    /// Whether it would get a packet that is sent to `address` and its port.
    pub fn serves(&self, address: IpAddr) -> bool {
        let own = self.address.ip();
        own == address
            || self.is_dual_stack
            || (own.is_unspecified() && Family::of(own).has(address))
    }

    /// A process that holds it, among those that we can see. This reads every process's descriptors.
    pub fn holder(&self) -> Option<Process> {
        let wanted = format!("socket:[{}]", self.inode);
        // Processes and descriptors come and go, so an error means only that this is not the one.
        fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
            let id = entry.file_name().to_str()?.parse().ok()?;
            let mut descriptors = fs::read_dir(entry.path().join("fd")).ok()?.flatten();
            descriptors
                .find(|one| fs::read_link(one.path()).is_ok_and(|to| to == Path::new(&wanted)))?;
            let name = fs::read_to_string(entry.path().join("comm")).ok()?;
            let name = name.trim_end().into();
            Some(Process { id, name })
        })
    }
}
