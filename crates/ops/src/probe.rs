//! Single packets that test a path, and that no application has to answer.
//!
//! A TCP probe is a SYN from a raw socket. No socket here waits for the answer, so the kernel
//! resets it: the handshake never completes, and the server's `accept` never sees it.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrStorage, bind, getsockname,
    sendto, socket,
};

use kernel::{During, Family, Result, Transport, octets};

pub const TCP_SYN: u8 = 0x02;
pub const TCP_RST: u8 = 0x04;
pub const TCP_ACK: u8 = 0x10;
pub const TCP_FLAGS_AT: u8 = 13;
const TCP_SEQUENCE_AT: u8 = 4;
/// Of TCP's acknowledgement, and also of UDP's payload.
const ANSWER_AT: u8 = 8;

/// Bytes at an offset from the start of the transport header.
pub type Signature = (u8, Vec<u8>);

/// What tells one probe and its answer from all other traffic, whatever NAT does to them.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub transport: Transport,
    number: u32,
}

impl Token {
    pub fn random(transport: Transport) -> Self {
        let number = random() as u32;
        Self { transport, number }
    }

    pub fn in_probe(self) -> Signature {
        match self.transport {
            // The sequence number, and an acknowledgement of zero that no later segment has.
            Transport::Tcp => (
                TCP_SEQUENCE_AT,
                [self.number.to_be_bytes(), [0; 4]].concat(),
            ),
            Transport::Udp => (ANSWER_AT, [self.number.to_be_bytes(), *b"why?"].concat()),
        }
    }

    pub fn in_answer(self) -> Signature {
        match self.transport {
            Transport::Tcp => (ANSWER_AT, self.number.wrapping_add(1).to_be_bytes().into()),
            Transport::Udp => (ANSWER_AT, [self.number.to_be_bytes(), *b"why!"].concat()),
        }
    }
}

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// The sending end of one probe, in the namespace where it was opened.
pub struct Probe {
    pub source: SocketAddr,
    destination: SocketAddr,
    token: Token,
    /// Keeps the source port from every real connection.
    _reservation: OwnedFd,
    raw: OwnedFd,
}

impl Probe {
    pub fn open(token: Token, from: IpAddr, destination: SocketAddr) -> Result<Self> {
        let open = || {
            let kind = match token.transport {
                Transport::Tcp => SockType::Stream,
                Transport::Udp => SockType::Datagram,
            };
            let reservation = bound(kind, token.transport, from)?;
            let name: SockaddrStorage = getsockname(reservation.as_raw_fd())?;
            let port = (name.as_sockaddr_in().map(|name| name.port()))
                .or(name.as_sockaddr_in6().map(|name| name.port()));
            Ok::<_, nix::Error>(Self {
                source: SocketAddr::new(from, port.ok_or(nix::Error::EAFNOSUPPORT)?),
                destination,
                token,
                _reservation: reservation,
                raw: bound(SockType::Raw, token.transport, from)?,
            })
        };
        open().during(|| format!("open a socket for a probe from {from}"))
    }

    pub fn send(&self) -> Result<()> {
        let (from, to) = (self.source, self.destination);
        let segment = match self.token.transport {
            Transport::Tcp => tcp_segment(from, to, self.token.number, TCP_SYN),
            Transport::Udp => udp_datagram(from, to, &self.token.in_probe().1),
        };
        send(&self.raw, to.ip(), &segment)
    }

    /// Has a TCP server forget the handshake, also if its answer never got here to be reset.
    pub fn reset(&self) -> Result<()> {
        let (to, next) = (self.destination, self.token.number.wrapping_add(1));
        match self.token.transport {
            Transport::Tcp => send(
                &self.raw,
                to.ip(),
                &tcp_segment(self.source, to, next, TCP_RST),
            ),
            Transport::Udp => Ok(()),
        }
    }

    /// Answers a UDP probe in its server's place, from the namespace that this thread is in.
    pub fn answer(&self, from: SocketAddr, to: SocketAddr) -> Result<()> {
        let raw = bound(SockType::Raw, Transport::Udp, from.ip())
            .during(|| format!("open a socket for an answer from {from}"))?;
        send(
            &raw,
            to.ip(),
            &udp_datagram(from, to, &self.token.in_answer().1),
        )
    }
}

fn without_port(address: IpAddr) -> SockaddrStorage {
    SocketAddr::new(address, 0).into()
}

fn bound(kind: SockType, transport: Transport, address: IpAddr) -> nix::Result<OwnedFd> {
    let domain = Family::of(address).pick(AddressFamily::Inet, AddressFamily::Inet6);
    let protocol = match transport {
        Transport::Tcp => SockProtocol::Tcp,
        Transport::Udp => SockProtocol::Udp,
    };
    let socket = socket(domain, kind, SockFlag::SOCK_CLOEXEC, protocol)?;
    bind(socket.as_raw_fd(), &without_port(address))?;
    Ok(socket)
}

fn send(raw: &OwnedFd, to: IpAddr, segment: &[u8]) -> Result<()> {
    // A rule or a route has stopped the packet on its way out, which is for a trace to tell.
    const STOPPED: &[i32] = &[
        libc::EPERM,
        libc::EINVAL,
        libc::EACCES,
        libc::ENETUNREACH,
        libc::EHOSTUNREACH,
    ];
    sendto(
        raw.as_raw_fd(),
        segment,
        &without_port(to),
        MsgFlags::MSG_DONTWAIT,
    )
    .or_done(STOPPED)
    .during(|| format!("send a probe to {to}"))
}

fn ports(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    [from.port().to_be_bytes(), to.port().to_be_bytes()].concat()
}

fn tcp_segment(from: SocketAddr, to: SocketAddr, sequence: u32, flags: u8) -> Vec<u8> {
    // Every real SYN has this option, and some firewalls drop one that does not.
    const MSS_1220: [u8; 4] = [2, 4, 0x04, 0xc4];
    const SIX_WORDS: u8 = 6 << 4;
    const WINDOW: u16 = 64_240;
    let mut head = ports(from, to);
    head.extend(sequence.to_be_bytes());
    head.extend([0, 0, 0, 0, SIX_WORDS, flags]);
    head.extend(WINDOW.to_be_bytes());
    let tail = [&[0, 0], &MSS_1220[..]].concat();
    with_checksum(Transport::Tcp, from, to, &head, &tail)
}

fn udp_datagram(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let mut head = ports(from, to);
    head.extend((8 + payload.len() as u16).to_be_bytes());
    with_checksum(Transport::Udp, from, to, &head, payload)
}

/// Joins what comes before the checksum and what comes after it. Both have an even length.
fn with_checksum(
    transport: Transport,
    from: SocketAddr,
    to: SocketAddr,
    head: &[u8],
    tail: &[u8],
) -> Vec<u8> {
    let length = (head.len() + 2 + tail.len()) as u32;
    let covered = [&octets(from.ip()), &octets(to.ip()), head, tail].concat();
    let words = covered.as_chunks().0.iter();
    let mut sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    sum += length + u32::from(transport.number());
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    // To UDP, zero would mean that there is no checksum.
    let checksum = if sum == 0xffff { 0xffff } else { !(sum as u16) };
    [head, &checksum.to_be_bytes(), tail].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has(packet: &[u8], (offset, bytes): Signature) -> bool {
        packet[offset.into()..].starts_with(&bytes)
    }

    #[test]
    fn only_the_probe_itself_has_the_probes_signature() {
        let (from, to) = (
            "203.0.113.9:4000".parse().unwrap(),
            "192.0.2.1:80".parse().unwrap(),
        );
        let token = |transport| Token {
            transport,
            number: u32::MAX,
        };
        let (tcp, udp) = (token(Transport::Tcp), token(Transport::Udp));
        assert!(has(
            &tcp_segment(from, to, u32::MAX, TCP_SYN),
            tcp.in_probe()
        ));
        assert!(!has(&tcp_segment(from, to, 0, TCP_RST), tcp.in_probe()));
        assert!(has(
            &udp_datagram(from, to, &udp.in_probe().1),
            udp.in_probe()
        ));
        assert!(!has(
            &udp_datagram(to, from, &udp.in_answer().1),
            udp.in_probe()
        ));
    }
}
