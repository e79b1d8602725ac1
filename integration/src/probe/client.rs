//! Clients of [`Node::serve`].

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::{Answer, PATIENCE, Protocol, SILENCE};
use crate::Node;

/// A TCP connection, or a UDP flow from one source port. Drop it before destroying its node.
#[derive(Debug)]
pub struct Connection(Socket);

impl Connection {
    fn open(
        protocol: Protocol,
        from: Option<IpAddr>,
        to: SocketAddr,
        timeout: Duration,
    ) -> io::Result<Self> {
        let kind = match protocol {
            Protocol::Tcp => Type::STREAM,
            Protocol::Udp => Type::DGRAM,
        };
        let socket = Socket::new(Domain::for_address(to), kind, None)?;
        socket.set_linger(Some(Duration::ZERO))?;
        if let Some(from) = from {
            socket.bind(&SocketAddr::new(from, 0).into())?;
        }
        socket.connect_timeout(&to.into(), timeout)?;
        Ok(Self(socket))
    }

    /// From a port that the kernel never picks. One that it does may still have a tracked flow, which
    /// outlasts the rules that let it through.
    fn open_untracked(to: SocketAddr) -> io::Result<Self> {
        static COUNT: AtomicU16 = AtomicU16::new(0);
        let port = 61_000 + COUNT.fetch_add(1, Ordering::Relaxed) % 4096;
        let any: IpAddr = match to {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((any, port)).expect("a free port");
        socket.connect(to)?;
        Ok(Self(socket.into()))
    }

    /// Sends one request, and waits for the answer.
    pub fn ask(&self) -> io::Result<Answer> {
        self.ask_within(PATIENCE)
    }

    /// The same, for when no answer is expected.
    pub fn ask_briefly(&self) -> io::Result<Answer> {
        self.ask_within(SILENCE)
    }

    fn ask_within(&self, timeout: Duration) -> io::Result<Answer> {
        let mut socket = &self.0;
        socket.set_read_timeout(Some(timeout))?;
        socket.write_all(b"?")?;
        let mut line = [0; 512];
        loop {
            // With a timeout set, even a signal that is ignored interrupts the read.
            match socket.read(&mut line) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                length => return Answer::from_line(&line[..length?]),
            }
        }
    }
}

impl Node {
    pub fn connect(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> io::Result<Connection> {
        let to = to.into();
        self.enter(|| Connection::open(protocol, None, to, PATIENCE))
    }

    /// Asks once, on a new connection. A lost datagram is not sent again.
    pub fn ask(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> io::Result<Answer> {
        self.connect(protocol, to)?.ask()
    }

    /// Asks from one of this node's addresses.
    pub fn ask_from(
        &self,
        from: IpAddr,
        protocol: Protocol,
        to: impl Into<SocketAddr>,
    ) -> io::Result<Answer> {
        let to = to.into();
        self.enter(|| Connection::open(protocol, Some(from), to, PATIENCE))?
            .ask()
    }

    /// Asks, and waits only a moment: for polling, or for when no answer is expected.
    pub fn ask_briefly(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> io::Result<Answer> {
        let to = to.into();
        self.enter(|| Connection::open(protocol, None, to, SILENCE))?
            .ask_briefly()
    }

    pub fn tcp(&self, to: impl Into<SocketAddr>) -> io::Result<Answer> {
        self.ask(Protocol::Tcp, to)
    }

    pub fn udp(&self, to: impl Into<SocketAddr>) -> io::Result<Answer> {
        self.ask(Protocol::Udp, to)
    }

    /// Fetches `/` over HTTP, and returns the body.
    pub fn http_get(&self, to: impl Into<SocketAddr>) -> io::Result<String> {
        let Connection(mut socket) = self.connect(Protocol::Tcp, to)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let response = io::read_to_string(socket)?;
        match response.split_once("\r\n\r\n") {
            Some((head, body)) if head.contains(" 200 ") => Ok(body.to_owned()),
            _ => Err(io::Error::other(format!("not a page: {response:?}"))),
        }
    }

    /// Asserts that `server` answers at `to` over both TCP and UDP, and returns the
    /// address that it saw.
    #[track_caller]
    pub fn assert_reaches(&self, to: impl Into<SocketAddr>, server: &str) -> IpAddr {
        let (from, to) = (self.name(), to.into());
        let answers = Protocol::BOTH.map(|protocol| self.ask(protocol, to));
        match &answers {
            [Ok(tcp), Ok(udp)] if tcp == udp && tcp.server == server => tcp.peer,
            [tcp, udp] => panic!("{from} should reach {server} at {to}: TCP {tcp:?}, UDP {udp:?}"),
        }
    }

    /// Asserts that nothing answers at `to`, over TCP or UDP.
    #[track_caller]
    pub fn assert_unreachable(&self, to: impl Into<SocketAddr>) {
        let (from, to) = (self.name(), to.into());
        let tcp = self.ask_briefly(Protocol::Tcp, to);
        let udp = self.enter(|| Connection::open_untracked(to)?.ask_briefly());
        assert!(
            tcp.is_err() && udp.is_err(),
            "{from} should reach nothing at {to}: TCP {tcp:?}, UDP {udp:?}"
        );
    }
}
