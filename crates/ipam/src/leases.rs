//! Lease files. Their names, contents and lock are the reference host-local's,
//! because it may share the directory with us and other tools read it.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::net::IpAddr;
use std::ops::Deref;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cni::AttachmentId;
use journal::if_present;
use serde::{Deserialize, Serialize};
use xattr::FileExt;

/// Holds [`LeaseDirectory::note`], where the file system allows it.
const NOTE: &str = "user.holdfast";

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path:?}: {cause}")]
pub struct Error {
    action: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl Error {
    pub fn timed_out(&self) -> bool {
        self.cause.kind() == ErrorKind::TimedOut
    }
}

type Result<T> = std::result::Result<T, Error>;

fn attempt<T>(
    action: &'static str,
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T>,
) -> Result<T> {
    work(path).map_err(|cause| Error {
        action,
        path: path.into(),
        cause,
    })
}

#[derive(Clone, Debug)]
pub struct Lease {
    pub address: IpAddr,
    /// `None` if the file is empty or garbled, as after a power cut.
    pub holder: Option<AttachmentId>,
}

impl Lease {
    /// The oldest leases name no interface, and belong to any of their container's.
    pub fn is_held_by(&self, id: &AttachmentId) -> bool {
        let holder = self.holder.as_ref();
        holder.is_some_and(|holder| {
            holder.container == id.container && [&id.ifname, ""].contains(&&*holder.ifname)
        })
    }
}

/// One network's leases, for reading.
#[derive(Clone, Debug)]
pub struct LeaseDirectory {
    path: PathBuf,
    network: String,
}

impl LeaseDirectory {
    /// The directory's last component is its network's name.
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            network: path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn network(&self) -> &str {
        &self.network
    }

    /// The same for every spelling of its path. `None` if it does not exist.
    pub fn identity(&self) -> Option<(u64, u64)> {
        let directory = self.path.metadata().ok()?;
        Some((directory.dev(), directory.ino()))
    }

    /// Whether `path` leads here too, as `/var/run` does to `/run`.
    pub fn is_at(&self, path: &Path) -> bool {
        let is_the_same = |identity| Self::new(path).identity() == Some(identity);
        self.path == path || self.identity().is_some_and(is_the_same)
    }

    pub fn exists(&self) -> bool {
        self.path.is_dir()
    }

    fn file(&self, address: IpAddr) -> PathBuf {
        self.path.join(address.to_string())
    }

    pub fn lease(&self, address: IpAddr) -> Result<Option<Lease>> {
        let contents = attempt("read the lease", &self.file(address), |path| {
            if_present(fs::read(path))
        })?;
        Ok(contents.map(|contents| {
            let text = String::from_utf8_lossy(&contents);
            let (container, ifname) = text.trim().split_once('\n').unwrap_or((text.trim(), ""));
            Lease {
                address,
                holder: AttachmentId::new(&self.network, container.trim(), ifname),
            }
        }))
    }

    /// The leased addresses, in order.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        attempt("list the leases in", &self.path, |path| {
            let mut addresses = Vec::new();
            for entry in if_present(fs::read_dir(path))?.into_iter().flatten() {
                addresses.extend(
                    entry?
                        .file_name()
                        .to_str()
                        .and_then(|name| name.parse::<IpAddr>().ok()),
                );
            }
            addresses.sort_unstable();
            Ok(addresses)
        })
    }

    pub fn leases(&self) -> Result<Vec<Lease>> {
        self.addresses()?
            .into_iter()
            .filter_map(|address| self.lease(address).transpose())
            .collect()
    }

    /// What Holdfast noted when it wrote a lease; `None` for another program's.
    pub fn note(&self, address: IpAddr) -> Option<String> {
        String::from_utf8(xattr::get(self.file(address), NOTE).ok()??).ok()
    }

    /// Makes a lease look like another program's.
    pub fn remove_note(&self, address: IpAddr) -> Result<()> {
        if self.note(address).is_none() {
            return Ok(());
        }
        attempt("remove the note on", &self.file(address), |path| {
            xattr::remove(path, NOTE)
        })
    }

    pub fn written_at(&self, address: IpAddr) -> Option<SystemTime> {
        self.file(address)
            .metadata()
            .and_then(|file| file.modified())
            .ok()
    }

    /// Makes the directory if need be, and takes its lock.
    pub fn lock(&self) -> Result<LockedDirectory> {
        let lock = attempt("take the lock", &self.path.join("lock"), |path| {
            // Read-only, so that DEL gets this far on a disk that has failed.
            let file = match if_present(File::open(path))? {
                Some(file) => file,
                None => {
                    DirBuilder::new()
                        .recursive(true)
                        .mode(0o755)
                        .create(&self.path)?;
                    OpenOptions::new()
                        .append(true)
                        .create(true)
                        .mode(0o660)
                        .open(path)?
                }
            };
            match file.try_lock() {
                Ok(()) => Ok(file),
                Err(TryLockError::Error(error)) => Err(error),
                Err(TryLockError::WouldBlock) => {
                    deadline::queue_for_lock(path, move || file.lock().map(|()| file))
                }
            }
        })?;
        Ok(LockedDirectory {
            directory: self.clone(),
            _lock: lock,
        })
    }
}

/// It changes whenever anyone adds or removes a lease.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// As [`LeaseDirectory::identity`] has it.
    pub identity: (u64, u64),
    changed: (i64, i64),
}

fn changed_at(file: &fs::Metadata) -> (i64, i64) {
    (file.ctime(), file.ctime_nsec())
}

/// One network's leases, for writing. Nothing here is synced: the journal is what lasts.
pub struct LockedDirectory {
    directory: LeaseDirectory,
    _lock: File,
}

impl Deref for LockedDirectory {
    type Target = LeaseDirectory;

    fn deref(&self) -> &LeaseDirectory {
        &self.directory
    }
}

impl LockedDirectory {
    pub fn revision(&self) -> Result<Revision> {
        let directory = attempt("look at", &self.path, Path::metadata)?;
        Ok(Revision {
            identity: (directory.dev(), directory.ino()),
            changed: changed_at(&directory),
        })
    }

    /// Whether a lease may have been written after the directory had this revision.
    pub fn may_be_newer(&self, address: IpAddr, revision: Revision) -> bool {
        let file = self.file(address).metadata().ok();
        file.is_none_or(|file| changed_at(&file) >= revision.changed)
    }

    /// Writes a lease, in place of any that is there.
    pub fn write(&self, address: IpAddr, holder: &AttachmentId, note: &str) -> Result<()> {
        self.remove(address)?;
        attempt("write the lease", &self.file(address), |path| {
            let mut file = OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(path)?;
            // The note only hastens reclaim once a journal is lost, and not every file system has
            // room for one.
            let _ = file.set_xattr(NOTE, note.as_bytes());
            let contents = format!("{}\r\n{}", holder.container, holder.ifname);
            file.write_all(contents.as_bytes())
                .or_else(|error| fs::remove_file(path).and(Err(error)))
        })
    }

    pub fn remove(&self, address: IpAddr) -> Result<()> {
        attempt("remove the lease", &self.file(address), |path| {
            if_present(fs::remove_file(path))
        })
        .map(drop)
    }

    /// The address that a range set gave out last.
    pub fn last_reserved(&self, set: usize) -> Result<Option<IpAddr>> {
        let contents = attempt("read", &self.bookmark(set), |path| {
            if_present(fs::read(path))
        })?;
        Ok(contents.and_then(|contents| String::from_utf8(contents).ok()?.trim().parse().ok()))
    }

    pub fn set_last_reserved(&self, set: usize, address: IpAddr) -> Result<()> {
        attempt("write", &self.bookmark(set), |path| {
            // Truncating a file to nothing first would make ext4 write it out on close.
            let mut file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(path)?;
            let text = address.to_string();
            file.write_all(text.as_bytes())?;
            file.set_len(text.len() as u64)
        })
    }

    fn bookmark(&self, set: usize) -> PathBuf {
        self.path.join(format!("last_reserved_ip.{set}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_old_and_torn_leases_are_told_apart() {
        let scratch = tempfile::tempdir().unwrap();
        let leases = LeaseDirectory::new(&scratch.path().join("net"))
            .lock()
            .unwrap();
        let id = AttachmentId::new("net", "c1", "eth0").unwrap();
        leases
            .write("10.0.0.2".parse().unwrap(), &id, "note")
            .unwrap();
        assert_eq!(
            fs::read(leases.path().join("10.0.0.2")).unwrap(),
            b"c1\r\neth0"
        );
        for (name, contents) in [
            ("10.0.0.3", "c1\n"),
            ("10.0.0.4", "c1\r\neth1"),
            ("10.0.0.5", ""),
            ("10.0.0.6", "\0\0\0"),
        ] {
            fs::write(leases.path().join(name), contents).unwrap();
        }
        let read: Vec<_> = leases
            .leases()
            .unwrap()
            .iter()
            .map(|one| (one.holder.is_some(), one.is_held_by(&id)))
            .collect();
        assert_eq!(
            read,
            [
                (true, true),
                (true, true),
                (true, false),
                (false, false),
                (false, false)
            ]
        );
    }
}
