//! SCTP by raw packets, since many kernels have no SCTP sockets.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};

use socket2::{Domain, Socket, Type};

use super::{PATIENCE, SILENCE};
use crate::Node;

impl Node {
    /// Sends an INIT to `to`, and returns the source address and destination port with
    /// which it arrives in `receiver`.
    pub fn sctp(&self, to: impl Into<SocketAddr>, receiver: &Node) -> io::Result<(IpAddr, u16)> {
        self.send_init(to.into(), receiver, PATIENCE)
    }

    /// The same, for when it is not expected to arrive.
    pub fn sctp_briefly(
        &self,
        to: impl Into<SocketAddr>,
        receiver: &Node,
    ) -> io::Result<(IpAddr, u16)> {
        self.send_init(to.into(), receiver, SILENCE)
    }

    fn send_init(
        &self,
        to: SocketAddr,
        receiver: &Node,
        timeout: std::time::Duration,
    ) -> io::Result<(IpAddr, u16)> {
        // std has no raw socket, but its datagram calls suit one.
        let open = || {
            let protocol = Some(libc::IPPROTO_SCTP.into());
            Socket::new(
                Domain::for_address(to),
                Type::from(libc::SOCK_RAW),
                protocol,
            )
            .map(UdpSocket::from)
        };
        let (sender, listener) = (self.enter(open)?, receiver.enter(open)?);
        listener.set_read_timeout(Some(timeout))?;
        sender.send_to(&init(to.port()), (to.ip(), 0))?;

        let mut packet = [0; 128];
        let (_, source) = listener.recv_from(&mut packet)?;
        // Only IPv4 delivers its own header.
        let start = if to.is_ipv4() {
            usize::from(packet[0] & 0xf) * 4
        } else {
            0
        };
        let port = u16::from_be_bytes([packet[start + 2], packet[start + 3]]);
        Ok((source.ip(), port))
    }
}

/// A first packet that connection tracking accepts (RFC 9260, sections 3.1 and 3.3.2).
fn init(port: u16) -> Vec<u8> {
    static SOURCE_PORT: AtomicU16 = AtomicU16::new(40000);
    let source_port = SOURCE_PORT.fetch_add(1, Ordering::Relaxed);
    let mut packet = [
        &source_port.to_be_bytes()[..],
        &port.to_be_bytes(),
        &[0; 8],        // verification tag, checksum
        &[1, 0, 0, 20], // INIT, no flags, length
        &[0, 0, 0, 1],  // initiate tag
        &[0, 1, 0, 0],  // receive window
        &[0, 1, 0, 1],  // streams out and in
        &[0, 0, 0, 1],  // first sequence number
    ]
    .concat();
    let checksum = crc32c::crc32c(&packet);
    packet[8..12].copy_from_slice(&checksum.to_le_bytes());
    packet
}
