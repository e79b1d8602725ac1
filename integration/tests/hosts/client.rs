//! Sends hundreds of probes at once, so that all the unanswered ones share one wait.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use holdfast_integration::{Answer, Protocol};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Socket, Type};

use crate::addresses::Family;
use crate::probes::Probe;

/// A probe that has been sent.
pub enum Exchange {
    Connecting(Socket),
    Asked(Socket),
    Over(Option<Answer>),
}

impl Exchange {
    /// Call it inside the node that asks.
    pub fn start(probe: &Probe, source_port: u16) -> Self {
        let socket = open(probe, source_port).expect("opening a socket");
        match socket.connect(&probe.to.into()) {
            Ok(()) => Self::ask(socket),
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {
                Self::Connecting(socket)
            }
            Err(_) => Self::Over(None),
        }
    }

    fn ask(mut socket: Socket) -> Self {
        match socket.write_all(b"?") {
            Ok(()) => Self::Asked(socket),
            Err(_) => Self::Over(None),
        }
    }

    fn awaited(&self) -> Option<PollFd<'_>> {
        match self {
            Self::Connecting(socket) => Some(PollFd::new(socket.as_fd(), PollFlags::POLLOUT)),
            Self::Asked(socket) => Some(PollFd::new(socket.as_fd(), PollFlags::POLLIN)),
            Self::Over(_) => None,
        }
    }

    fn advance(&mut self) {
        *self = match std::mem::replace(self, Self::Over(None)) {
            Self::Connecting(socket) => Self::ask(socket),
            Self::Asked(socket) => Self::Over(read_answer(&socket)),
            over => over,
        };
    }
}

/// Waits until every exchange is over, or none has advanced for `patience`. A refusal and
/// silence both count as no answer, since the kernel limits the rate of its ICMP errors.
pub fn finish(mut exchanges: Vec<Exchange>, patience: Duration) -> Vec<Option<Answer>> {
    let timeout = PollTimeout::try_from(patience).expect("a short wait");
    loop {
        let open = exchanges.iter().enumerate();
        let (indices, mut awaited): (Vec<_>, Vec<_>) = open
            .filter_map(|(index, exchange)| Some((index, exchange.awaited()?)))
            .unzip();
        if awaited.is_empty() {
            break;
        }
        match poll(&mut awaited, timeout) {
            Ok(0) => break,
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => panic!("waiting for answers: {error}"),
        }
        let ready: Vec<_> = awaited.iter().map(|fd| fd.any() == Some(true)).collect();
        for (index, is_ready) in indices.into_iter().zip(ready) {
            if is_ready {
                exchanges[index].advance();
            }
        }
    }
    let answer = |exchange| match exchange {
        Exchange::Over(answer) => answer,
        _ => None,
    };
    exchanges.into_iter().map(answer).collect()
}

fn open(probe: &Probe, source_port: u16) -> io::Result<Socket> {
    let kind = match probe.protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Udp => Type::DGRAM,
    };
    let socket = Socket::new(Domain::for_address(probe.to), kind, None)?;
    socket.set_nonblocking(true)?;
    // A connection that lingered would keep its namespace alive.
    socket.set_linger(Some(Duration::ZERO))?;
    let any: IpAddr = Family::of(probe.to.ip())
        .either(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into());
    socket.bind(&SocketAddr::new(any, source_port).into())?;
    Ok(socket)
}

fn read_answer(mut socket: &Socket) -> Option<Answer> {
    let mut line = [0; 128];
    let length = socket.read(&mut line).ok()?;
    let line = str::from_utf8(&line[..length]).ok()?;
    let (server, peer) = line.trim_end().split_once(' ')?;
    Some(Answer {
        server: server.to_owned(),
        peer: peer.parse().ok()?,
    })
}
