use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use deadline::Backoff;
use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkHeader, NetlinkSerializable,
};
use netlink_packet_netfilter::NetfilterMessage;
use nix::sys::socket::{GetSockOpt, SetSockOpt, getsockopt, setsockopt, sockopt};

use super::{Attributes, Writer, number_at};
use crate::{During, Error, Result, sys};

const HEADER_LENGTH: usize = 16;
/// The kernel fills no datagram of a dump beyond 32 KiB, unless one message needs it.
const DATAGRAM_LIMIT: usize = 96 * 1024;
/// The kernel allots at most 8 KiB to a reply about one object, and charges its bookkeeping too.
const ROOM_FOR_A_REPLY: usize = 12 * 1024;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// One encoded request, still without its netlink header.
#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    kind: u16,
    flags: u16,
    payload: Vec<u8>,
}

impl Request {
    pub fn new(kind: u16, flags: u16, body: &impl Emitable) -> Self {
        let mut payload = vec![0; body.buffer_len()];
        body.emit(&mut payload);
        Self {
            kind,
            flags,
            payload,
        }
    }

    pub fn written(kind: u16, flags: u16, body: Writer) -> Self {
        Self {
            kind,
            flags,
            payload: body.0,
        }
    }

    /// For a request that the packet crates have no type for: a family, and attributes.
    pub(crate) fn of_family(kind: u16, family: u8, attribute: &impl Emitable) -> Self {
        let mut request = Self::new(kind, 0, attribute);
        request.payload.splice(0..0, [family, 0, 0, 0]);
        request
    }

    pub fn netfilter(flags: u16, message: &NetfilterMessage) -> Self {
        Self::new(message.message_type(), flags, message)
    }

    /// Its size on the wire.
    pub fn size(&self) -> usize {
        HEADER_LENGTH + self.payload.len()
    }

    /// Appends it to `datagram`, with its header.
    pub(crate) fn frame(&self, flags: u16, sequence: u32, datagram: &mut Vec<u8>) {
        let mut header = NetlinkHeader::default();
        header.length = self.size() as u32;
        header.message_type = self.kind;
        header.flags = NLM_F_REQUEST | self.flags | flags;
        header.sequence_number = sequence;
        let mut bytes = [0; HEADER_LENGTH];
        header.emit(&mut bytes);
        datagram.extend_from_slice(&bytes);
        datagram.extend_from_slice(&self.payload);
    }
}

/// A socket in the network namespace where it was opened.
pub struct Socket {
    inner: netlink_sys::Socket,
    filters_dumps: bool,
    sequence: Cell<u32>,
    /// The last one sent or received.
    datagram: RefCell<Vec<u8>>,
}

impl Socket {
    pub fn route() -> Result<Self> {
        let socket = Self::open(netlink_sys::protocols::NETLINK_ROUTE)?;
        let strict = socket
            .inner
            .set_netlink_get_strict_chk(true)
            .unless(&[libc::ENOPROTOOPT])?;
        Ok(Self {
            filters_dumps: strict.is_some(),
            ..socket
        })
    }

    /// Whether the kernel heeds the filters of a dump, as it does from Linux 4.20.
    pub(crate) fn filters_dumps(&self) -> bool {
        self.filters_dumps
    }

    pub fn netfilter() -> Result<Self> {
        Self::open(netlink_sys::protocols::NETLINK_NETFILTER)
    }

    pub(crate) fn diagnostics() -> Result<Self> {
        Self::open(netlink_sys::protocols::NETLINK_SOCK_DIAG)
    }

    fn open(protocol: isize) -> Result<Self> {
        let inner = netlink_sys::Socket::new(protocol).during(|| "open a netlink socket".into())?;
        // Errors then come with an explanation, and without a copy of the request.
        inner.set_cap_ack(true).or_done(&[libc::ENOPROTOOPT])?;
        inner.set_ext_ack(true).or_done(&[libc::ENOPROTOOPT])?;
        let datagram = RefCell::new(Vec::with_capacity(DATAGRAM_LIMIT));
        Ok(Self {
            inner,
            filters_dumps: false,
            sequence: Cell::new(0),
            datagram,
        })
    }

    /// Makes one change and waits for the kernel's word on it.
    pub fn execute(&self, request: &Request) -> Result<()> {
        self.send([request], NLM_F_ACK)?;
        self.receive(0, |_, _| ()).map(drop)
    }

    /// The same, and returns what the kernel echoed, which may be nothing.
    pub(crate) fn execute_with_echo(&self, request: &Request) -> Result<Vec<u8>> {
        self.send([request], NLM_F_ACK)?;
        let mut echo = Vec::new();
        while !self.receive(0, |_, payload| echo.extend(payload))? {}
        Ok(echo)
    }

    /// Asks for one object and returns its payload.
    pub fn get(&self, request: &Request) -> Result<Vec<u8>> {
        self.send([request], 0)?;
        self.reply()
    }

    /// Asks for many objects, several in a datagram. Returns what `read` makes of each payload, in
    /// order, and `None` for an object that does not exist.
    pub fn get_each<T>(
        &self,
        mut requests: impl Iterator<Item = Request>,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<Option<T>>> {
        // The kernel answers a whole datagram at once, and drops what the socket has no room for.
        let at_once = (getsockopt(self, sockopt::RcvBuf)? / ROOM_FOR_A_REPLY).max(1);
        let mut objects = Vec::new();
        loop {
            let next: Vec<_> = requests.by_ref().take(at_once).collect();
            if next.is_empty() {
                return Ok(objects);
            }
            self.send(&next, 0)?;
            for _ in next {
                let reply = self.reply().unless(&[libc::ENOENT])?;
                objects.push(reply.as_deref().and_then(&read));
            }
        }
    }

    fn reply(&self) -> Result<Vec<u8>> {
        let mut reply = None;
        while !self.receive(0, |_, payload| reply = Some(payload.to_vec()))? && reply.is_none() {}
        reply.ok_or_else(|| io::Error::other("the reply was empty").into())
    }

    /// Lists objects. A listing that a concurrent change interrupted may lack
    /// some, so it is thrown away and asked for again.
    pub fn dump<T>(&self, request: &Request, read: impl Fn(&[u8]) -> Option<T>) -> Result<Vec<T>> {
        let mut backoff = Backoff::new(deadline::for_locks());
        loop {
            self.send([request], NLM_F_DUMP)?;
            let (mut objects, mut interrupted) = (Vec::new(), false);
            while !self.receive(0, |flags, payload| {
                interrupted |= flags & NLM_F_DUMP_INTR != 0;
                objects.extend(
                    Some(payload)
                        .filter(|payload| !payload.is_empty())
                        .and_then(&read),
                );
            })? {}
            if !interrupted {
                return Ok(objects);
            }
            if !backoff.pause() {
                let cause = "the listing was interrupted each time";
                return Err(io::Error::new(io::ErrorKind::TimedOut, cause).into());
            }
        }
    }

    /// Sends requests in one datagram and returns the first error. The kernel
    /// has answered by the time the send returns, so silence means success. `echoed` gets the
    /// payloads of any other answers.
    pub fn execute_all<'a>(
        &self,
        requests: impl IntoIterator<Item = &'a Request>,
        mut echoed: impl FnMut(&[u8]),
    ) -> Result<()> {
        self.send(requests, 0)?;
        let mut outcome = Ok(());
        loop {
            match self
                .receive(libc::MSG_DONTWAIT, |_, payload| echoed(payload))
                .unless(&[libc::EAGAIN])
            {
                Ok(None) => return outcome,
                Ok(Some(_)) => {}
                Err(error) if outcome.is_ok() => outcome = Err(error),
                // Errors that are left unread carry an old sequence number.
                Err(_) => return outcome,
            }
        }
    }

    /// For a process about to exit that has deleted nftables objects.
    ///
    /// Until the kernel has freed those, some 10 ms on, closing any netfilter socket
    /// waits for it. A child keeps this one open until that has passed, also for the
    /// plugins that come next. Without a child, the close merely waits.
    pub fn close_later(&self) {
        const UNTIL_FREED: Duration = Duration::from_millis(40);
        sys::leave_behind(sys::Errand::Sleep(UNTIL_FREED), [self.as_fd(); 2]);
    }

    /// Tries to make room for a datagram of `size` bytes, and returns the size that fits.
    pub fn reserve(&self, size: usize) -> Result<usize> {
        self.grow(sockopt::SndBuf, sockopt::SndBufForce, size)
    }

    /// The same for replies that come before any is read.
    pub fn reserve_for_replies(&self, size: usize) -> Result<usize> {
        self.grow(sockopt::RcvBuf, sockopt::RcvBufForce, size)
    }

    fn grow(
        &self,
        buffer: impl GetSockOpt<Val = usize> + SetSockOpt<Val = usize>,
        forced: impl SetSockOpt<Val = usize>,
        size: usize,
    ) -> Result<usize> {
        const OVERHEAD: usize = 4096;
        let room = || Ok(getsockopt(self, buffer)?.saturating_sub(OVERHEAD));
        let present = room()?;
        if present >= size {
            return Ok(present);
        }
        // Only the machine's own root may pass net.core.wmem_max and rmem_max.
        let forced = setsockopt(self, forced, &size).unless(&[libc::EPERM])?;
        if forced.is_none() {
            setsockopt(self, buffer, &size)?;
        }
        room()
    }

    fn send<'a>(&self, requests: impl IntoIterator<Item = &'a Request>, flags: u16) -> Result<()> {
        let sequence = self.sequence.get().wrapping_add(1);
        self.sequence.set(sequence);
        let mut datagram = self.datagram.borrow_mut();
        datagram.clear();
        for request in requests {
            request.frame(flags, sequence, &mut datagram);
        }
        self.inner.send(&datagram, 0)?;
        Ok(())
    }

    /// Reads one datagram, passing on each message's flags and payload (none
    /// for the one that ends a dump). Returns whether the reply is complete.
    fn receive(&self, flags: i32, mut visit: impl FnMut(u16, &[u8])) -> Result<bool> {
        let mut datagram = self.datagram.borrow_mut();
        datagram.clear();
        while self
            .inner
            .recv(&mut *datagram, flags)
            .unless(&[libc::EINTR])?
            .is_none()
        {}
        let mut rest = datagram.as_slice();
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest)
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))?;
            let length = (message.length() as usize).next_multiple_of(4);
            rest = rest.get(length..).unwrap_or_default();
            if message.sequence_number() != self.sequence.get() {
                continue;
            }
            let (kind, payload) = (message.message_type(), message.payload());
            if kind != NLMSG_ERROR && kind != NLMSG_DONE {
                visit(message.flags(), payload);
                continue;
            }
            visit(message.flags(), &[]);
            let status = number_at(payload, 0).unwrap_or_default().cast_signed();
            if status >= 0 {
                return Ok(true);
            }
            let echoed = if kind == NLMSG_ERROR {
                HEADER_LENGTH
            } else {
                0
            };
            let explanation = Attributes::after(4 + echoed, payload).text(NLMSGERR_ATTR_MSG);
            return Err(Error::refused(status.saturating_neg(), explanation));
        }
        Ok(false)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}
