//! A system call that a stopped thread is about to make, read through `/proc`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

use super::netlink;

pub const SYNCS: [i64; 4] = [
    libc::SYS_fdatasync,
    libc::SYS_fsync,
    libc::SYS_sync,
    libc::SYS_syncfs,
];

/// Which of a call's arguments tell what it changes, if anything.
#[derive(Clone, Copy)]
enum Subject {
    Descriptor,
    Path(usize),
    /// A path, followed by the flags of `open`.
    OpenedPath(usize),
    Datagram,
    SocketOption,
}

const WATCHED: &[(i64, &str, Subject)] = &[
    (libc::SYS_fallocate, "allocate", Subject::Descriptor),
    (libc::SYS_fchmod, "chmod", Subject::Descriptor),
    (libc::SYS_fchmodat, "chmod", Subject::Path(1)),
    (libc::SYS_fdatasync, "sync", Subject::Descriptor),
    (libc::SYS_fsync, "sync", Subject::Descriptor),
    (libc::SYS_ftruncate, "truncate", Subject::Descriptor),
    (libc::SYS_linkat, "link", Subject::Path(3)),
    (libc::SYS_mkdirat, "mkdir", Subject::Path(1)),
    (libc::SYS_openat, "create", Subject::OpenedPath(1)),
    (libc::SYS_pwrite64, "write", Subject::Descriptor),
    (libc::SYS_pwritev, "write", Subject::Descriptor),
    (libc::SYS_renameat, "rename", Subject::Path(1)),
    (libc::SYS_renameat2, "rename", Subject::Path(1)),
    (libc::SYS_sendmsg, "send", Subject::Datagram),
    (libc::SYS_sendto, "send", Subject::Datagram),
    (libc::SYS_setsockopt, "replace", Subject::SocketOption),
    (libc::SYS_symlinkat, "symlink", Subject::Path(2)),
    (libc::SYS_syncfs, "sync", Subject::Descriptor),
    (libc::SYS_truncate, "truncate", Subject::Path(0)),
    (libc::SYS_unlinkat, "remove", Subject::Path(1)),
    (libc::SYS_write, "write", Subject::Descriptor),
    (libc::SYS_writev, "write", Subject::Descriptor),
];

/// Newer architectures have only the `at` forms of these.
#[cfg(target_arch = "x86_64")]
const WATCHED_OLD_FORMS: &[(i64, &str, Subject)] = &[
    (libc::SYS_chmod, "chmod", Subject::Path(0)),
    (libc::SYS_creat, "create", Subject::Path(0)),
    (libc::SYS_link, "link", Subject::Path(1)),
    (libc::SYS_mkdir, "mkdir", Subject::Path(0)),
    (libc::SYS_open, "create", Subject::OpenedPath(0)),
    (libc::SYS_rename, "rename", Subject::Path(0)),
    (libc::SYS_rmdir, "remove", Subject::Path(0)),
    (libc::SYS_symlink, "symlink", Subject::Path(1)),
    (libc::SYS_unlink, "remove", Subject::Path(0)),
];
#[cfg(not(target_arch = "x86_64"))]
const WATCHED_OLD_FORMS: &[(i64, &str, Subject)] = &[];

/// `IPT_SO_SET_REPLACE`, by which iptables-legacy commits a table of either family.
const REPLACE_TABLE: u64 = 64;

pub fn watched() -> impl Iterator<Item = i64> {
    WATCHED.iter().chain(WATCHED_OLD_FORMS).map(|call| call.0)
}

/// Unknown for a relative path. The tracer runs among the same mounts as the plugins.
fn exists(path: &str) -> Option<bool> {
    path.starts_with('/')
        .then(|| fs::symlink_metadata(path).is_ok())
}

#[derive(Clone, PartialEq, Eq)]
pub struct Syscall {
    thread: Pid,
    pub number: i64,
    pub arguments: [u64; 6],
}

impl Syscall {
    /// None if the thread has died meanwhile.
    pub(super) fn of(thread: Pid) -> Option<Self> {
        let line = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
        let mut words = line.split_whitespace();
        let number = words.next()?.parse().ok()?;
        let mut arguments = [0; 6];
        for argument in &mut arguments {
            *argument = u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
        }
        Some(Self {
            thread,
            number,
            arguments,
        })
    }

    /// Whether the kernel has started `last`, the thread's call before this one, over again. It does
    /// that to a write to some of its settings for as long as anyone holds the RTNL lock.
    pub(super) fn restarts(&self, last: &Self) -> bool {
        // A procfs that is mounted nowhere has its sysctls under `/sys` too.
        let is_a_setting =
            |file: String| file.starts_with("/proc/sys/") || file.starts_with("/sys/");
        self == last
            && self.number == libc::SYS_write
            && self.descriptor().is_some_and(is_a_setting)
    }

    /// What the call would change, such as `write /var/lib/cni/x`. None if it only reads, or
    /// changes what dies with the process.
    pub fn change(&self) -> Option<String> {
        let mut calls = WATCHED.iter().chain(WATCHED_OLD_FORMS);
        let &(_, verb, subject) = calls.find(|call| call.0 == self.number)?;
        let subject = match subject {
            Subject::Descriptor => {
                let file = self.descriptor()?;
                let is_private = file.starts_with("/memfd:") || file.starts_with("anon_inode:");
                (!is_private).then_some(file)?
            }
            Subject::Path(index) => {
                let path = self.text_at(self.arguments[index])?;
                let is_futile = matches!(
                    (verb, exists(&path)),
                    ("mkdir", Some(true)) | ("remove", Some(false))
                );
                (!is_futile).then_some(path)?
            }
            Subject::OpenedPath(index) => {
                let flags = self.arguments[index + 1] as i32;
                let (creates, truncates) = (flags & libc::O_CREAT != 0, flags & libc::O_TRUNC != 0);
                let path =
                    (creates || truncates).then(|| self.text_at(self.arguments[index]))??;
                // Opening a sysctl does not empty it.
                let empties = truncates && !path.starts_with("/proc/sys/");
                (empties || exists(&path) != Some(true)).then_some(path)?
            }
            Subject::Datagram => netlink::change(&self.datagram()?)?,
            Subject::SocketOption => {
                let [_, level, name, ..] = self.arguments;
                let is_ip = [libc::SOL_IP, libc::SOL_IPV6].contains(&(level as i32));
                (is_ip && name == REPLACE_TABLE).then(|| "an iptables table".to_owned())?
            }
        };
        Some(format!("{verb} {subject}"))
    }

    /// The name of the program that makes the call.
    pub fn program(&self) -> String {
        let name = fs::read_to_string(format!("/proc/{}/comm", self.thread));
        name.unwrap_or_default().trim().to_owned()
    }

    /// What is being sent. Of several pieces, only the first.
    pub fn datagram(&self) -> Option<Vec<u8>> {
        let word = |at: u64| Some(u64::from_ne_bytes(self.read(at, 8)?.try_into().ok()?));
        let (start, length) = match self.number {
            libc::SYS_sendto => (self.arguments[1], self.arguments[2]),
            libc::SYS_sendmsg => {
                let piece = word(self.arguments[1] + size_of::<[usize; 2]>() as u64)?;
                (word(piece)?, word(piece + 8)?)
            }
            _ => return None,
        };
        self.read(start, length as usize)
    }

    /// Up to `length` bytes of the thread's memory: fewer if its mapping ends.
    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        let length = self.memory()?.read_at(&mut bytes, address).ok()?;
        bytes.truncate(length);
        Some(bytes)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.memory().unwrap().write_all_at(bytes, address).unwrap();
    }

    fn memory(&self) -> Option<File> {
        let path = format!("/proc/{}/mem", self.thread);
        File::options().read(true).write(true).open(path).ok()
    }

    fn text_at(&self, address: u64) -> Option<String> {
        let bytes = self.read(address, 512)?;
        let text = bytes.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    fn descriptor(&self) -> Option<String> {
        let link = format!("/proc/{}/fd/{}", self.thread, self.arguments[0]);
        Some(fs::read_link(link).ok()?.to_string_lossy().into_owned())
    }
}
