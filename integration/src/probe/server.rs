//! A server for TCP, UDP and HTTP on one port, on one thread.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Ipv6Addr, Shutdown, SocketAddr, SocketAddrV6, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn6, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::{Domain, Socket, Type};

use super::Answer;
use crate::{Node, wait_until};

impl Node {
    /// Answers on `port`, at every address, over TCP and UDP, for as long as this node lives.
    /// An HTTP request gets a page.
    #[track_caller]
    pub fn serve(&self, port: u16) {
        self.serve_on((Ipv6Addr::UNSPECIFIED, port));
    }

    /// Answers at one address only.
    #[track_caller]
    pub fn serve_on(&self, address: impl Into<SocketAddr>) {
        let address = address.into();
        let bind = || self.enter(|| Sockets::bind(self.name(), address));
        let mut bound = bind();
        // A child of another thread keeps a stopped server's sockets open until it has executed its program.
        wait_until("the port to be free", || {
            let is_taken = bound
                .as_ref()
                .is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse);
            if is_taken {
                bound = bind();
            }
            !is_taken
        });
        match bound {
            Ok(sockets) => self.servers.lock().unwrap().push(Server::start(sockets)),
            Err(error) => panic!("serving {address} in {}: {error}", self.name()),
        }
    }
}

pub(crate) struct Server {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    fn start(sockets: Sockets) -> Self {
        let (stop, stopped) = UnixStream::pair().expect("a socket pair");
        let thread = Some(thread::spawn(move || sockets.serve_until(&stopped)));
        Self { stop, thread }
    }
}

impl Drop for Server {
    /// Waits, because an open socket keeps its namespace alive.
    fn drop(&mut self) {
        let _ = self.stop.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

struct Sockets {
    name: String,
    listener: TcpListener,
    datagrams: Socket,
}

impl Sockets {
    /// Both sockets are IPv6 ones, which take IPv4 through mapped addresses.
    fn bind(name: &str, address: SocketAddr) -> io::Result<Self> {
        let address = match address {
            SocketAddr::V4(v4) => SocketAddrV6::new(v4.ip().to_ipv6_mapped(), v4.port(), 0, 0),
            SocketAddr::V6(v6) => v6,
        };
        let bound = |kind| {
            let socket = Socket::new(Domain::IPV6, kind, None)?;
            socket.set_only_v6(false)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into()).map(|()| socket)
        };
        let (listener, datagrams) = (bound(Type::STREAM)?, bound(Type::DGRAM)?);
        // Connections inherit this. One that lingered would keep a dead namespace alive.
        listener.set_linger(Some(Duration::ZERO))?;
        listener.listen(1024)?;
        setsockopt(&datagrams, sockopt::Ipv6RecvPacketInfo, &true)?;
        Ok(Self {
            name: name.to_owned(),
            listener: listener.into(),
            datagrams,
        })
    }

    fn serve_until(&self, stopped: &UnixStream) {
        let mut streams: Vec<TcpStream> = Vec::new();
        loop {
            let fixed = [
                stopped.as_fd(),
                self.listener.as_fd(),
                self.datagrams.as_fd(),
            ];
            let all = fixed.into_iter().chain(streams.iter().map(AsFd::as_fd));
            let mut watched: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            if poll(&mut watched, PollTimeout::NONE).is_err() {
                continue;
            }
            let ready: Vec<_> = watched.iter().map(|fd| fd.any() == Some(true)).collect();
            if ready[0] {
                return;
            }
            let mut is_ready = ready[fixed.len()..].iter();
            streams.retain(|stream| is_ready.next() != Some(&true) || self.reply(stream).is_ok());
            if ready[1] {
                streams.extend(self.listener.accept().map(|(stream, _)| stream));
            }
            if ready[2] {
                // The client's timeout reports an answer that could not be sent.
                let _ = self.reply_to_datagram();
            }
        }
    }

    fn answer(&self, peer: SocketAddr) -> Answer {
        Answer {
            server: self.name.clone(),
            peer: peer.ip().to_canonical(),
        }
    }

    fn reply(&self, mut stream: &TcpStream) -> io::Result<()> {
        let mut request = [0; 4096];
        if stream.read(&mut request)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let answer = self.answer(stream.peer_addr()?);
        if !request.starts_with(b"GET ") {
            return stream.write_all(answer.to_line().as_bytes());
        }
        let page = format!("Hello from {}. You are {}.", answer.server, answer.peer);
        stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{page}\n").as_bytes())?;
        stream.shutdown(Shutdown::Write)
    }

    /// Replies from the address that was asked, which routing alone might not choose.
    fn reply_to_datagram(&self) -> io::Result<()> {
        let (socket, flags) = (self.datagrams.as_raw_fd(), MsgFlags::empty());
        let mut request = [0; 64];
        let mut buffers = [IoSliceMut::new(&mut request)];
        let mut control = nix::cmsg_space!(libc::in6_pktinfo);
        let message = recvmsg::<SockaddrIn6>(socket, &mut buffers, Some(&mut control), flags)?;
        let (Some(peer), Some(ControlMessageOwned::Ipv6PacketInfo(mut asked))) =
            (message.address, message.cmsgs()?.next())
        else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        asked.ipi6_ifindex = 0;
        let line = self.answer(SocketAddrV6::from(peer).into()).to_line();
        let source = [ControlMessage::Ipv6PacketInfo(&asked)];
        sendmsg(
            socket,
            &[IoSlice::new(line.as_bytes())],
            &source,
            flags,
            Some(&peer),
        )?;
        Ok(())
    }
}
