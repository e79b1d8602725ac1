//! Network sysctls of the namespace that the thread is in.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_core::DefaultNla;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::netlink::{Attributes, Request};
use crate::{During, Family, Result, RouteSocket};

/// A sysctl and the value that it should have.
pub struct Setting {
    path: String,
    value: String,
}

/// What a sysctl is now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reading {
    Value(String),
    /// It can only be written.
    Unreadable,
    Absent,
}

impl Setting {
    pub fn forwarding(family: Family) -> Self {
        Self {
            path: family
                .pick("ipv4/ip_forward", "ipv6/conf/all/forwarding")
                .into(),
            value: "1".into(),
        }
    }

    /// `path` is below `/proc/sys/net`, and the caller sees that it stays there.
    pub fn at(path: &str, value: &str) -> Self {
        Self {
            path: path.into(),
            value: value.into(),
        }
    }

    pub fn of_link(family: Family, link: &str, name: &str, on: bool) -> Self {
        let path = format!("{}/conf/{link}/{name}", family.pick("ipv4", "ipv6"));
        Self {
            path,
            value: u8::from(on).to_string(),
        }
    }

    /// With `accept_ra` at 1, a link heeds router advertisements only while it does not forward.
    pub fn accept_ra_while_forwarding(link: &str) -> Self {
        Self {
            value: "2".into(),
            ..Self::of_link(Family::V6, link, "accept_ra", true)
        }
    }

    /// Whether the sysctl has this value now.
    pub fn holds(&self) -> Result<bool> {
        let value = std::fs::read_to_string(format!("/proc/sys/net/{}", self.path));
        Ok(value.during(|| format!("read {self}"))?.trim() == self.value)
    }

    pub fn apply(&self) -> Result<()> {
        self.apply_in(&Procfs::Shared)
    }

    /// For a setting that traffic does not depend on: a kernel without IPv6
    /// lacks some, and a nested host may have them read-only.
    pub fn apply_if_possible(&self) -> Result<()> {
        self.apply_if_possible_in(&Procfs::Shared)
    }

    pub(crate) fn apply_if_possible_in(&self, procfs: &Procfs) -> Result<()> {
        self.apply_in(procfs).or_done(&[libc::ENOENT, libc::EROFS])
    }

    pub(crate) fn apply_in(&self, procfs: &Procfs) -> Result<()> {
        procfs
            .open(&self.path, OFlags::WRONLY)
            .and_then(|mut file| file.write_all(self.value.as_bytes()))
            .during(|| format!("set {self} to {:?}", self.value))
    }
}

impl RouteSocket {
    /// Whether [`Setting::forwarding`] is on.
    pub fn forwards(&self, family: Family) -> Result<bool> {
        // From linux/netconf.h.
        const NETCONFA_IFINDEX: u16 = 1;
        const NETCONFA_FORWARDING: u16 = 2;
        const ALL_LINKS: i32 = -1;
        let links = DefaultNla::new(NETCONFA_IFINDEX, ALL_LINKS.to_ne_bytes().into());
        let request = Request::of_family(libc::RTM_GETNETCONF, family.on_wire().into(), &links);
        let reply = self
            .socket
            .get(&request)
            .during(|| format!("read {}", Setting::forwarding(family)))?;
        Ok(Attributes::after(4, &reply)
            .number(NETCONFA_FORWARDING)
            .is_some_and(|value| value != 0))
    }
}

/// The way to `/proc/sys/net`.
pub(crate) enum Procfs {
    Shared,
    /// An instance that is mounted nowhere and ends when it is dropped.
    Private(OwnedFd),
}

impl Procfs {
    /// For a container's sysctls. A procfs caches each namespace's directories
    /// in one hash chain, so going through `/proc` would slow every later sysctl
    /// on the host by a microsecond for each container. That is the fallback.
    pub fn private() -> Self {
        let mount = || {
            let context = fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&context)?;
            fsmount(
                &context,
                FsMountFlags::FSMOUNT_CLOEXEC,
                MountAttrFlags::empty(),
            )
        };
        mount().map_or(Self::Shared, Self::Private)
    }

    pub fn read(&self, path: &str) -> Result<Reading> {
        let mut value = String::new();
        let file = self.open(path, OFlags::RDONLY);
        match file.and_then(|mut file| file.read_to_string(&mut value)) {
            Ok(_) => Ok(Reading::Value(value.trim_end().into())),
            Err(error) => match error.raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR | libc::EISDIR) => Ok(Reading::Absent),
                // `stable_secret` gives EIO until it is set.
                Some(libc::EACCES | libc::EIO) => Ok(Reading::Unreadable),
                _ => Err(error).during(|| format!("read {}", Setting::at(path, ""))),
            },
        }
    }

    fn open(&self, sysctl: &str, access: OFlags) -> io::Result<File> {
        let (root, path) = match self {
            Self::Shared => (CWD, format!("/proc/sys/net/{sysctl}")),
            Self::Private(root) => (root.as_fd(), format!("sys/net/{sysctl}")),
        };
        Ok(openat(root, path, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the sysctl net.{}", self.path.replace('/', "."))
    }
}
