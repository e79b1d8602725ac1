//! Network sysctls of the namespace that the thread is in.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::{During, Family, Result};

/// A sysctl and the value that it should have.
pub struct Setting {
    path: String,
    value: &'static str,
}

impl Setting {
    pub fn forwarding(family: Family) -> Self {
        Self {
            path: family
                .pick("ipv4/ip_forward", "ipv6/conf/all/forwarding")
                .into(),
            value: "1",
        }
    }

    pub fn of_link(family: Family, link: &str, name: &str, on: bool) -> Self {
        let path = format!("{}/conf/{link}/{name}", family.pick("ipv4", "ipv6"));
        Self {
            path,
            value: if on { "1" } else { "0" },
        }
    }

    /// Whether it has its value. Some sysctls have more than one value for "on".
    pub fn holds(&self) -> Result<bool> {
        let value = Procfs::Shared
            .open(&self.path, OFlags::RDONLY)
            .and_then(io::read_to_string)
            .during(|| format!("read {self}"))?;
        Ok((value.trim() == "0") == (self.value == "0"))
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

    fn apply_in(&self, procfs: &Procfs) -> Result<()> {
        procfs
            .open(&self.path, OFlags::WRONLY)
            .and_then(|mut file| file.write_all(self.value.as_bytes()))
            .during(|| format!("set {self} to {}", self.value))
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
