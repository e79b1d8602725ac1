//! The names of a host's nftables tables. Asking the kernel saves starting nft, thousands of times.

use std::io::{self, Read, Write};

use socket2::{Domain, Protocol, Socket, Type};

use super::Host;

const GET_TABLES: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETTABLE) as u16;
/// A message's header, and netfilter's after it.
const HEADERS: usize = 20;

impl Host {
    /// Each table's family, as nft calls it, and its name.
    pub fn nftables_tables(&self) -> Vec<(&'static str, String)> {
        self.enter(list).expect("listing the nftables tables")
    }
}

fn list() -> io::Result<Vec<(&'static str, String)>> {
    let netfilter = Protocol::from(libc::NETLINK_NETFILTER);
    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(netfilter))?;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let length = (HEADERS as u32).to_ne_bytes();
    socket.write_all(
        &[
            &length[..],
            &GET_TABLES.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 12],
        ]
        .concat(),
    )?;
    let (mut tables, mut buffer) = (Vec::new(), [0; 8192]);
    loop {
        let received = socket.read(&mut buffer)?;
        let mut messages = &buffer[..received];
        while let &[a, b, c, d, e, f, ..] = messages {
            let (message, rest) = messages.split_at(u32::from_ne_bytes([a, b, c, d]) as usize);
            match u16::from_ne_bytes([e, f]).into() {
                libc::NLMSG_DONE => return Ok(tables),
                libc::NLMSG_ERROR => return Err(io::Error::other("the kernel has refused")),
                _ => tables.push(table_in(message)),
            }
            messages = rest;
        }
    }
}

/// The name is the first attribute.
fn table_in(message: &[u8]) -> (&'static str, String) {
    let family = match message[HEADERS - 4].into() {
        libc::NFPROTO_IPV4 => "ip",
        libc::NFPROTO_IPV6 => "ip6",
        libc::NFPROTO_BRIDGE => "bridge",
        libc::NFPROTO_ARP => "arp",
        libc::NFPROTO_NETDEV => "netdev",
        _ => "inet",
    };
    let name =
        std::ffi::CStr::from_bytes_until_nul(&message[HEADERS + 4..]).expect("a table's name");
    (family, name.to_string_lossy().into_owned())
}
