//! Making and entering namespaces. All of the harness's `unsafe` is here.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{panic, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{getegid, geteuid};

use crate::Missing;

/// A network and a mount namespace, alive for as long as something refers to them.
#[derive(Clone, Debug)]
pub(crate) struct Namespaces {
    net: Arc<File>,
    mount: Arc<File>,
}

impl Namespaces {
    /// New namespaces, starting from the calling thread's mounts. No mount propagates out.
    pub fn create() -> io::Result<Self> {
        on_spare_thread(|| {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)?;
            let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
            mount(None::<&str>, "/", None::<&str>, private, None::<&str>)?;
            Self::current()
        })
    }

    /// The same mounts, with a new network namespace.
    pub fn with_new_network(&self) -> io::Result<Self> {
        self.enter(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Self::current()
        })
    }

    /// The same mounts, with the network namespace at `path`.
    pub fn with_network_at(&self, path: &Path) -> io::Result<Self> {
        Ok(Self {
            net: self.enter(|| File::open(path))?.into(),
            mount: self.mount.clone(),
        })
    }

    fn current() -> io::Result<Self> {
        Ok(Self {
            net: File::open("/proc/thread-self/ns/net")?.into(),
            mount: File::open("/proc/thread-self/ns/mnt")?.into(),
        })
    }

    /// A path by which other programs can open the network namespace.
    pub fn network_path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.net.as_raw_fd()).into()
    }

    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_spare_thread(|| {
            // Threads share a root directory, and the kernel will not move one that is shared.
            unshare(CloneFlags::CLONE_FS).expect("unsharing the root directory");
            self.join().expect("entering namespaces");
            work()
        })
    }

    /// Makes `command` start in these namespaces, whichever thread spawns it.
    #[allow(unsafe_code)]
    pub fn confine(&self, command: &mut Command) {
        let namespaces = self.clone();
        // SAFETY: `join` makes two system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || namespaces.join()) };
    }

    fn join(&self) -> io::Result<()> {
        setns(&self.mount, CloneFlags::CLONE_NEWNS)?;
        Ok(setns(&self.net, CloneFlags::CLONE_NEWNET)?)
    }
}

fn on_spare_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let name = thread::current().name().unwrap_or("host").to_owned();
    thread::scope(|scope| {
        let spare = thread::Builder::new().name(name).spawn_scoped(scope, work);
        let outcome = spare.expect("starting a thread").join();
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

pub(crate) fn mount_tmpfs(target: impl AsRef<Path>) -> io::Result<()> {
    let (tmpfs, flags) = (Some("tmpfs"), MsFlags::empty());
    Ok(mount(
        tmpfs,
        target.as_ref(),
        tmpfs,
        flags,
        Some("mode=755"),
    )?)
}

pub(crate) fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> io::Result<()> {
    let (source, target, none) = (Some(source.as_ref()), target.as_ref(), None::<&str>);
    Ok(mount(source, target, none, MsFlags::MS_BIND, none)?)
}

/// For tests of what a user namespace does not allow, such as loop devices and cgroups.
pub fn is_real_root() -> Result<(), Missing> {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    if geteuid().is_root() && map.split_whitespace().eq(["0", "0", "4294967295"]) {
        Ok(())
    } else {
        Err(Missing::new("root", "a user namespace is not enough"))
    }
}

/// Only a process with one thread can enter a user namespace, and libtest starts its
/// threads before any test runs. So this runs ahead of `main`.
#[allow(unsafe_code)]
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing that `main` sets
// up.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = become_root_of_a_user_namespace;

extern "C" fn become_root_of_a_user_namespace() {
    let (user, group) = (geteuid(), getegid());
    if !user.is_root() && unshare(CloneFlags::CLONE_NEWUSER).is_ok() {
        // A failure shows, and is reported, when the first host cannot be made.
        let _ = fs::write("/proc/self/setgroups", "deny");
        let _ = fs::write("/proc/self/uid_map", format!("0 {user} 1"));
        let _ = fs::write("/proc/self/gid_map", format!("0 {group} 1"));
    }
}
