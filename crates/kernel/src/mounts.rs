//! Another process's view of the files.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};

use crate::{During, Result};

pub struct MountNamespace(File);

impl MountNamespace {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).during(|| format!("open the mount namespace {path:?}"))?;
        Ok(Self(file))
    }

    pub fn is_current(&self) -> Result<bool> {
        let identity = |file: Metadata| (file.dev(), file.ino());
        let current = fs::metadata("/proc/thread-self/ns/mnt").map(identity);
        let compared = current.and_then(|current| Ok(current == identity(self.0.metadata()?)));
        compared.during(|| "identify a mount namespace".into())
    }

    /// Moves this thread there for good. The threads and programs that it starts are there too.
    pub fn enter(self) -> Result<()> {
        // Threads share a root directory, and the kernel will not move one that is shared.
        unshare(CloneFlags::CLONE_FS)
            .and_then(|()| setns(&self.0, CloneFlags::CLONE_NEWNS))
            .during(|| "enter the mount namespace".into())
    }
}
