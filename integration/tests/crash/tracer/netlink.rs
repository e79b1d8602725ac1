//! Just enough netlink to tell a change from a question, and to interrupt a dump.

use std::collections::BTreeSet;
use std::iter;

use super::{Observer, Syscall, Verdict};

const HEADER_LENGTH: usize = 16;
const FLAGS_OFFSET: usize = 6;
const DUMP: u16 = libc::NLM_F_DUMP as u16;
const INTERRUPTED: u16 = libc::NLM_F_DUMP_INTR as u16;
const CONNTRACK_NEW: u16 = 0x100;
const CONNTRACK_DELETE: u16 = 0x102;

struct Message {
    offset: usize,
    length: usize,
    kind: u16,
    flags: u16,
    sequence: u32,
}

impl Message {
    fn at(datagram: &[u8], offset: usize) -> Option<Self> {
        let header: [u8; HEADER_LENGTH] = *datagram.get(offset..)?.first_chunk()?;
        let [l0, l1, l2, l3, k0, k1, f0, f1, s0, s1, s2, s3, ..] = header;
        let length = u32::from_ne_bytes([l0, l1, l2, l3]) as usize;
        (HEADER_LENGTH..=datagram.len() - offset)
            .contains(&length)
            .then_some(Self {
                offset,
                length,
                kind: u16::from_ne_bytes([k0, k1]),
                flags: u16::from_ne_bytes([f0, f1]),
                sequence: u32::from_ne_bytes([s0, s1, s2, s3]),
            })
    }

    /// Routing kinds come in fours: new, delete, get, set. Netfilter's start at 256, and nftables
    /// takes changes only in a batch.
    fn is_a_change(&self) -> bool {
        match self.kind {
            ..0x100 => self.kind % 4 != 2,
            kind => kind == CONNTRACK_NEW || kind == CONNTRACK_DELETE,
        }
    }

    /// The kind is also that of `RTM_NEWLINK`, which is never this short.
    fn opens_a_batch(&self) -> bool {
        i32::from(self.kind) == libc::NFNL_MSG_BATCH_BEGIN && self.length < 2 * HEADER_LENGTH
    }
}

fn messages(datagram: &[u8]) -> impl Iterator<Item = Message> {
    iter::successors(Message::at(datagram, 0), |message| {
        Message::at(
            datagram,
            message.offset + message.length.next_multiple_of(4),
        )
    })
}

/// Describes a datagram, unless it holds only netlink questions.
pub fn change(datagram: &[u8]) -> Option<String> {
    let messages: Vec<_> = messages(datagram).collect();
    let Some(last) = messages.last() else {
        return Some("a packet".to_owned());
    };
    if messages[0].opens_a_batch() {
        let is_empty = messages.len() <= 2;
        return (!is_empty).then(|| "an nftables batch".to_owned());
    }
    let name = match last.kind {
        libc::RTM_NEWLINK => "RTM_NEWLINK",
        libc::RTM_DELLINK => "RTM_DELLINK",
        libc::RTM_SETLINK => "RTM_SETLINK",
        libc::RTM_NEWADDR => "RTM_NEWADDR",
        libc::RTM_NEWROUTE => "RTM_NEWROUTE",
        kind => &format!("netlink message {kind}"),
    };
    let changes = messages.iter().any(Message::is_a_change);
    changes.then(|| name.to_owned())
}

/// Makes the first attempt at each dump look as if a concurrent change had interrupted it: the
/// kernel's warning is set, and the objects are blanked. A real race does this too rarely to test.
#[derive(Default)]
pub struct DumpSpoiler {
    /// The requests, without their headers' sequence numbers, that are yet to be repeated.
    pub unrepeated: BTreeSet<(u16, Vec<u8>)>,
    pub spoiled: usize,
    target: Option<Dump>,
}

/// The dump that is being spoiled.
struct Dump {
    socket: u64,
    sequence: u32,
    request: (u16, Vec<u8>),
}

impl Observer for DumpSpoiler {
    const ALSO_WATCHES: &[i64] = &[libc::SYS_recvfrom];

    fn before(&mut self, syscall: &Syscall) -> Verdict {
        let socket = syscall.arguments[0];
        if let Some(datagram) = syscall.datagram() {
            let request = Message::at(&datagram, 0);
            let dump = request.filter(|m| !m.is_a_change() && m.flags & DUMP == DUMP);
            self.target = dump.and_then(|dump| {
                let request = (dump.kind, datagram[HEADER_LENGTH..].to_vec());
                let is_first =
                    !self.unrepeated.remove(&request) && self.unrepeated.insert(request.clone());
                is_first.then_some(Dump {
                    socket,
                    sequence: dump.sequence,
                    request,
                })
            });
            self.spoiled += usize::from(self.target.is_some());
        }
        match &self.target {
            Some(dump) if dump.socket == socket && syscall.number == libc::SYS_recvfrom => {
                Verdict::RunAndReport
            }
            _ => Verdict::Run,
        }
    }

    fn after(&mut self, receive: &Syscall) {
        let [_, buffer, capacity, ..] = receive.arguments;
        let reply = receive.read(buffer, capacity as usize).unwrap();
        let dump = self.target.as_ref().unwrap();
        for message in messages(&reply).take_while(|message| message.sequence == dump.sequence) {
            // A dump that the kernel refuses, as of a table that is not there, never began.
            if i32::from(message.kind) == libc::NLMSG_ERROR {
                self.spoiled -= usize::from(self.unrepeated.remove(&dump.request));
                return;
            }
            let at = |offset| buffer + (message.offset + offset) as u64;
            let flags = message.flags | INTERRUPTED;
            receive.write(at(FLAGS_OFFSET), &flags.to_ne_bytes());
            if i32::from(message.kind) >= libc::NLMSG_MIN_TYPE {
                receive.write(at(HEADER_LENGTH), &vec![0; message.length - HEADER_LENGTH]);
            }
        }
    }
}
