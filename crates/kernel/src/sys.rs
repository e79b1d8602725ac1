//! The calls that have no safe wrapper. All of Holdfast's `unsafe` is here.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use nix::unistd::{Pid, getpid, getppid};
use rustix::net::SendFlags;
use rustix::thread::{NanosleepRelativeResult, Timespec, nanosleep};

use crate::netlink::number_at;
use crate::{During, Family, Result};

/// An ELF note, which the linker puts at the start of each of our programs.
#[repr(C, align(4))]
pub(crate) struct ReleaseNote {
    name_length: u32,
    description_length: u32,
    kind: u32,
    pub name: [u8; 12],
    pub release: [u8; 32],
}

// SAFETY: the loader ignores a note whose name it does not know, and this one is well formed.
#[unsafe(link_section = ".note.holdfast")]
#[used]
pub(crate) static RELEASE_NOTE: ReleaseNote = ReleaseNote {
    name_length: 9,
    description_length: 32,
    kind: 1,
    name: padded("Holdfast"),
    release: padded(env!("CARGO_PKG_VERSION")),
};

const fn padded<const LENGTH: usize>(text: &str) -> [u8; LENGTH] {
    let mut bytes = [0; LENGTH];
    let (start, _) = bytes.split_at_mut(text.len());
    start.copy_from_slice(text.as_bytes());
    bytes
}

/// Defines the `main` of a `#![no_main]` program. Rust's own reads the process's memory map and sets up a
/// signal stack, only to name a stack overflow, and a runtime pays for that with every plugin.
#[macro_export]
macro_rules! lean_main {
    ($run:expr) => {
        // SAFETY: `#![no_main]` leaves this name free, and the C library calls it with this signature.
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        extern "C" fn main() -> std::ffi::c_int {
            $crate::start(|| $run)
        }
    };
}

/// The part of Rust's own start that a plugin needs. Returns the exit status.
pub fn start(run: fn() -> ExitCode) -> i32 {
    // SAFETY: no handler is installed. A write to a closed pipe then fails, and the call can be undone.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    for stream in 0..3 {
        // SAFETY: the first call only asks, and the second gets a valid path. A journal that got a closed
        // stream's number would get its output too.
        let is_open = unsafe {
            libc::fcntl(stream, libc::F_GETFD) >= 0
                || libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) >= 0
        };
        if !is_open {
            return 1;
        }
    }
    (run() != ExitCode::SUCCESS).into()
}

/// Reads a socket option into `value`, whose contents the kernel may read first.
fn socket_option(socket: &impl AsFd, level: i32, name: i32, value: &mut [u8]) -> nix::Result<()> {
    let mut length = libc::socklen_t::try_from(value.len()).map_err(|_| Errno::E2BIG)?;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: `value` is valid for `length` bytes, and the options that this
    // file asks for hold no pointers and are never longer than that.
    let status =
        unsafe { libc::getsockopt(socket, level, name, value.as_mut_ptr().cast(), &mut length) };
    Errno::result(status).map(drop)
}

pub(crate) fn namespace_cookie(socket: &impl AsFd) -> nix::Result<u64> {
    let mut cookie = [0; 8];
    socket_option(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, &mut cookie)?;
    Ok(u64::from_ne_bytes(cookie))
}

/// Binds a packet socket to a link, for frames of every protocol.
pub(crate) fn bind_to_link(socket: &impl AsFd, index: u32) -> nix::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the address is valid for `length` bytes, and the kernel only reads it.
    let status = unsafe {
        libc::bind(
            socket.as_fd().as_raw_fd(),
            (&raw const address).cast(),
            length,
        )
    };
    Errno::result(status).map(drop)
}

/// Makes a link through an open `/dev/net/tun`. Until the last step, it would go with that file.
pub(crate) fn create_tun(
    tun: &fs::File,
    name: &str,
    flags: i32,
    owner: Option<u32>,
    group: Option<u32>,
) -> nix::Result<()> {
    let mut request = [0u8; size_of::<libc::ifreq>()];
    let (name_field, rest) = request.split_at_mut(libc::IFNAMSIZ);
    name_field
        .iter_mut()
        .zip(name.bytes().take(libc::IFNAMSIZ - 1))
        .for_each(|(slot, byte)| *slot = byte);
    rest.iter_mut()
        .zip((flags as u16).to_ne_bytes())
        .for_each(|(slot, byte)| *slot = byte);
    // SAFETY: the request is as long as the `ifreq` that the kernel reads and writes.
    Errno::result(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })?;
    for (command, number) in [
        (libc::TUNSETOWNER, owner),
        (libc::TUNSETGROUP, group),
        (libc::TUNSETPERSIST, Some(1)),
    ] {
        if let Some(number) = number {
            // SAFETY: each of these commands takes a number, and no pointer.
            Errno::result(unsafe {
                libc::ioctl(tun.as_raw_fd(), command, libc::c_ulong::from(number))
            })?;
        }
    }
    Ok(())
}

/// Has the kernel kill the program if the thread that started it dies.
pub(crate) fn die_with_parent(command: &mut Command) {
    let parent = getpid();
    let arrange = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() == parent {
            Ok(())
        } else {
            Err(io::Error::from(Errno::ESRCH))
        }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arrange) };
}

/// What a child that outlives its parent does. Each is one system call.
pub(crate) enum Errand {
    /// On the first descriptor that it keeps.
    Send(Vec<u8>),
    Sleep(Duration),
}

/// All that such a child touches. It is never freed.
struct Orphan {
    errand: Errand,
    kept: [RawFd; 2],
}

/// Starts a child that closes every descriptor but those in `kept`, runs its errand and exits.
/// `None` if there can be no such child, or it would stay as a zombie.
///
/// The child shares our memory, which saves copying the page tables and then each page that we write.
pub(crate) fn leave_behind(errand: Errand, kept: [BorrowedFd; 2]) -> Option<Pid> {
    const STACK_WORDS: usize = 1024;
    // Before Linux 5.9 it would keep the caller's pipes.
    if !close_range(u32::MAX, u32::MAX) || !crate::machine::reaps_orphans() {
        return None;
    }
    let kept = kept.map(|one| one.as_raw_fd());
    let orphan = Box::into_raw(Box::new(Orphan { errand, kept }));
    let stack = Box::leak(Box::<[u128]>::new_uninit_slice(STACK_WORDS));
    let (top, flags) = (stack.as_mut_ptr_range().end, libc::CLONE_VM | libc::SIGCHLD);
    // SAFETY: the stack is aligned, and it and `orphan` are the child's alone for as long as either process lives.
    let child = unsafe { libc::clone(run_errand, top.cast(), flags, orphan.cast()) };
    (child > 0).then(|| Pid::from_raw(child))
}

/// It shares the parent's `errno`, so it makes the calls that can fail without the C library.
extern "C" fn run_errand(orphan: *mut libc::c_void) -> i32 {
    // SAFETY: `leave_behind` has leaked it, and nothing writes to it.
    let Orphan {
        errand,
        kept: [socket, other],
    } = unsafe { &*orphan.cast::<Orphan>() };
    let mut first = 0;
    for end in [
        socket.min(other).cast_unsigned(),
        socket.max(other).cast_unsigned(),
        u32::MAX,
    ] {
        if first < end {
            close_range(first, end - 1);
        }
        first = end.saturating_add(1);
    }
    let is_done = match errand {
        Errand::Send(message) => {
            // SAFETY: the child has its own copy of the descriptor, and has just kept it.
            let socket = unsafe { BorrowedFd::borrow_raw(*socket) };
            rustix::net::send(socket, message, SendFlags::empty()).is_ok()
        }
        Errand::Sleep(time) => Timespec::try_from(*time)
            .is_ok_and(|time| matches!(nanosleep(&time), NanosleepRelativeResult::Ok)),
    };
    (!is_done).into()
}

/// For a valid range, it fails only if the kernel lacks the call.
fn close_range(first: u32, last: u32) -> bool {
    // SAFETY: the parent names no open descriptor, and the child never uses or drops their owners.
    unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) == 0 }
}

/// A table of iptables-legacy, in the kernel's own encoding.
pub struct LegacyTable {
    info: [u8; INFO_LENGTH],
    entries: Vec<u8>,
}

// The layout of `ipt_getinfo` and `ipt_get_entries`, from linux/netfilter_ipv4/ip_tables.h.
// IPv6 has the same.
const SO_GET_INFO: i32 = 64;
const SO_GET_ENTRIES: i32 = 65;
const NAME_LENGTH: usize = 32;
const FORWARD_START: usize = 44;
const FORWARD_POLICY: usize = 64;
const SIZE: usize = 80;
const INFO_LENGTH: usize = 84;
const ENTRIES_START: usize = (NAME_LENGTH + 4).next_multiple_of(align_of::<u64>());

impl LegacyTable {
    /// Bytes that change when a rule is added or removed, and not with traffic.
    pub fn outline(&self) -> &[u8] {
        &self.info
    }

    /// Whether a chain's name, a comment or an address holds these bytes.
    pub fn mentions(&self, bytes: &[u8]) -> bool {
        let mut windows = self.entries.windows(bytes.len().max(1));
        windows.any(|window| window.first() == bytes.first() && window == bytes)
    }

    /// Whether the FORWARD chain has a rule, or a policy other than ACCEPT.
    pub fn filters_forwarding(&self, family: Family) -> bool {
        const ACCEPT: i32 = -2;
        let policy = number_at(&self.info, FORWARD_POLICY);
        // The verdict follows the entry and its target's header.
        let verdict_offset = ENTRIES_START + family.pick(112, 168) + 32;
        let verdict = policy.and_then(|at| number_at(&self.entries, at as usize + verdict_offset));
        policy != number_at(&self.info, FORWARD_START) || verdict != Some(ACCEPT.cast_unsigned())
    }
}

/// Reads a table of iptables-legacy without running a program; `None` if it is not in use.
pub fn legacy_table(family: Family, name: &str) -> Result<Option<LegacyTable>> {
    let read = || {
        // Asking for a table would create it, so look at the list first.
        let list = family.pick(
            "/proc/thread-self/net/ip_tables_names",
            "/proc/thread-self/net/ip6_tables_names",
        );
        // In a user namespace the list may belong to the machine's root.
        let names = fs::read_to_string(list)
            .unless(&[libc::ENOENT, libc::EACCES])?
            .unwrap_or_default();
        if !names.lines().any(|listed| listed == name) {
            return Ok(None);
        }
        let (domain, level) = family.pick(
            (AddressFamily::Inet, libc::SOL_IP),
            (AddressFamily::Inet6, libc::SOL_IPV6),
        );
        let socket = socket(
            domain,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::Raw,
        )?;
        let mut table = None;
        // EAGAIN says that the table changed size between the two calls.
        deadline::poll(deadline::for_locks(), || {
            table = fetch_table(&socket, level, name).unless(&[libc::EAGAIN])?;
            Ok::<_, crate::Error>(table.is_some())
        })?;
        Ok::<_, crate::Error>(Some(table.ok_or(Errno::ETIMEDOUT)?))
    };
    read().during(|| format!("read the {family} {name} table of iptables-legacy"))
}

fn fetch_table(socket: &impl AsFd, level: i32, name: &str) -> nix::Result<LegacyTable> {
    let mut info = [0; INFO_LENGTH];
    info.iter_mut()
        .zip(name.bytes().take(NAME_LENGTH - 1))
        .for_each(|(slot, byte)| *slot = byte);
    socket_option(socket, level, SO_GET_INFO, &mut info)?;
    let size = number_at(&info, SIZE).unwrap_or_default();
    let mut entries = [&info[..NAME_LENGTH], &size.to_ne_bytes()].concat();
    entries.resize(ENTRIES_START + size as usize, 0);
    socket_option(socket, level, SO_GET_ENTRIES, &mut entries)?;
    Ok(LegacyTable { info, entries })
}
