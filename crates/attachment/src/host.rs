use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cni::{Key, digest};
use journal::{Disk, Journal, Lock, Locks, RealDisk, Store};
use kernel::RouteSocket;
use netfilter::Netfilter;

use crate::error::best_effort;
use crate::{Origin, Record, Result, settings};

/// For what must not outlive a boot: locks, flags and indexes.
const RUN_DIRECTORY: &str = "/run/holdfast";

/// The machine as one call sees it: its network namespace, its journals and its boot.
///
/// Dropping it may wait for the kernel, so let it outlive every lock.
pub struct Host {
    pub(crate) stack: RouteSocket,
    pub(crate) store: Store,
    pub(crate) boot_id: String,
    pub(crate) cookie: Option<u64>,
    /// This boot's number, where `/run` could not take the note of it.
    pub(crate) unnoted_boot: OnceCell<u64>,
    netfilter: OnceCell<Netfilter>,
    locks: Locks,
}

/// What a lock guards. A holder may wait only for a lock further down this
/// list, and only try those of another attachment. A lease directory's own lock
/// comes between the last two.
#[derive(Clone, Copy)]
pub(crate) enum Guarded<'a> {
    /// Held by `checkpoint` across its delegates, which may be ours and take the others.
    Chain(&'a Key),
    /// Held by `bridge` across a foreign IPAM plugin.
    Ipam(&'a Key),
    /// The attachment's journal, and everything in the kernel that is the attachment's.
    Record(&'a Key),
    Census,
    /// Rules that attachments share or compete for.
    Rules,
}

impl Guarded<'_> {
    fn name(self) -> String {
        match self {
            Self::Chain(key) => format!("the chain of attachment {key}"),
            Self::Ipam(key) => format!("the IPAM of attachment {key}"),
            Self::Record(key) => format!("attachment {key}"),
            Self::Census => "the census of attachments".into(),
            Self::Rules => "the host's rules".into(),
        }
    }

    /// Releases that run side by side during an upgrade must agree on this.
    fn number(self) -> u64 {
        let (kind, key) = match self {
            Self::Census => return 0,
            Self::Rules => return 1,
            Self::Chain(key) => ("chain", key),
            Self::Ipam(key) => ("ipam", key),
            Self::Record(key) => ("record", key),
        };
        u64::from_str_radix(&digest(format!("{kind} {key}"), 15), 16).unwrap_or_default() + 2
    }
}

/// A fact about an attachment that lasts until it is cleared or the host reboots.
#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// A DEL has begun, so repair must not put anything back.
    Deleted,
    /// Its UDP ports have changed, and their flows have not been cleared yet.
    StaleFlows,
}

impl Host {
    pub fn open() -> Result<Self> {
        let stack = RouteSocket::current()?;
        Ok(Self {
            cookie: stack.cookie()?,
            stack,
            store: Store::new(RealDisk, settings::state_directory()),
            boot_id: kernel::machine::boot_id()?,
            unnoted_boot: OnceCell::new(),
            netfilter: OnceCell::new(),
            locks: Locks::new(Path::new(RUN_DIRECTORY)),
        })
    }

    pub fn route_socket(&self) -> &RouteSocket {
        &self.stack
    }

    pub fn netfilter(&self) -> Result<&Netfilter> {
        match self.netfilter.get() {
            Some(netfilter) => Ok(netfilter),
            None => {
                // Nested hosts may share a `/run`.
                let name = format!("forwarding-{}", self.cookie.unwrap_or_default());
                let opened = Netfilter::open(Path::new(RUN_DIRECTORY).join(name))?;
                Ok(self.netfilter.get_or_init(|| opened))
            }
        }
    }

    pub(crate) fn origin(&self, witnessed: bool) -> Origin {
        Origin {
            boot_id: self.boot_id.clone(),
            host: self.cookie,
            witnessed,
        }
    }

    pub(crate) fn journal(&self, key: &Key) -> journal::Result<(Journal, Option<Record>)> {
        let (journal, record) = self.store.open::<Record>(key)?;
        // A file that was copied over another must not speak for it.
        Ok((journal, record.filter(|record| record.id.key() == *key)))
    }

    /// The keys of all journals. Few calls may afford to read them all.
    pub(crate) fn keys(&self) -> Result<Vec<Key>> {
        Ok(self
            .store
            .names()?
            .iter()
            .filter_map(|name| Key::parse(name))
            .collect())
    }

    /// Every record that can be read.
    pub(crate) fn records(&self) -> Result<Vec<(Key, Record)>> {
        let read = |key: Key| Some((crate::error::best_effort(self.journal(&key))?.1?, key));
        Ok(self
            .keys()?
            .into_iter()
            .filter_map(read)
            .map(|(record, key)| (key, record))
            .collect())
    }

    pub(crate) fn lock(&self, what: Guarded) -> Result<Lock> {
        Ok(self.locks.acquire(what.number(), || what.name())?)
    }

    pub(crate) fn try_lock(&self, what: Guarded) -> Result<Option<Lock>> {
        Ok(self.locks.try_acquire(what.number())?)
    }

    pub(crate) fn is_in_flight(&self, key: &Key) -> Result<bool> {
        Ok(self.locks.any_held(
            &[
                Guarded::Chain(key),
                Guarded::Ipam(key),
                Guarded::Record(key),
            ]
            .map(Guarded::number),
        )?)
    }

    /// A path in `/run` for something that belongs to these journals and to `subject`.
    pub(crate) fn run_path(&self, kind: &str, subject: &Path) -> PathBuf {
        let whose = [self.store.root(), subject]
            .map(|path| path.as_os_str().as_encoded_bytes())
            .join(&0);
        Path::new(RUN_DIRECTORY).join(format!("{kind}-{}", digest(whose, 16)))
    }

    pub(crate) fn is_flagged(&self, flag: Flag, key: &Key) -> bool {
        flag_path(flag, key).exists()
    }

    /// A flag only matters if the call is cut short, so a full `/run` is no reason to fail it.
    pub(crate) fn set_flag(&self, flag: Flag, key: &Key, on: bool) {
        best_effort(write_note(&flag_path(flag, key), on.then_some("")));
    }
}

fn flag_path(flag: Flag, key: &Key) -> PathBuf {
    let kind = match flag {
        Flag::Deleted => "deleted",
        Flag::StaleFlows => "flows",
    };
    Path::new(RUN_DIRECTORY).join(format!("{kind}-{key}"))
}

/// A small file in `/run`; empty if there is none.
pub(crate) fn read_note(path: &Path) -> Result<String> {
    let bytes = RealDisk
        .read(path)
        .map_err(journal::Error::on("read", path))?;
    Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
}

/// Writes a small file in `/run`, or with `None` removes it.
pub(crate) fn write_note(path: &Path, text: Option<&str>) -> Result<()> {
    let outcome = match text {
        Some(text) => fs::write(path, text),
        None => fs::remove_file(path).or_else(|error| {
            // A read-only filesystem refuses before it has looked.
            if error.kind() == io::ErrorKind::NotFound || !path.exists() {
                Ok(())
            } else {
                Err(error)
            }
        }),
    };
    Ok(outcome.map_err(journal::Error::on("write", path))?)
}
