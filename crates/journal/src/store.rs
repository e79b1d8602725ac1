use std::io;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};

use crate::format::{self, Entry, Members, Replay};
use crate::{Disk, Error, FORMAT, RealDisk, Result};

const DIRECTORY: &str = "attachments";
const EXTENSION: &str = ".jsonl";
/// Its presence says that every directory on the way to the journals has been synced.
const ROOTED: &str = ".rooted";
/// A file with this many lines is rewritten as one entry.
const LINE_LIMIT: usize = 32;

/// A directory of journals.
#[derive(Clone)]
pub struct Store<D = RealDisk> {
    disk: D,
    root: PathBuf,
}

impl<D: Disk + Clone> Store<D> {
    pub fn new(disk: D, root: PathBuf) -> Self {
        Self { disk, root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn names(&self) -> Result<Vec<String>> {
        let directory = self.root.join(DIRECTORY);
        let files = self
            .disk
            .list(&directory)
            .map_err(Error::on("list the journals in", &directory))?;
        Ok(files
            .iter()
            .filter_map(|file| file.strip_suffix(EXTENSION))
            .map(String::from)
            .collect())
    }

    /// Replays a journal, which need not exist. To write to it, hold a lock from before this call.
    pub fn open(&self, name: &str) -> Result<Journal<D>> {
        let path = self.root.join(DIRECTORY).join(format!("{name}{EXTENSION}"));
        let bytes = self
            .disk
            .read(&path)
            .map_err(Error::on("read the journal", &path))?;
        let newer = |why| Error::NewerFormat {
            path: path.clone(),
            why,
        };
        let replay = Replay::of(bytes.as_deref().unwrap_or_default()).map_err(newer)?;
        let has_record = !replay.members.is_empty();
        let condition = match bytes {
            None => Condition::Absent,
            Some(_) if has_record && replay.is_recycled => Condition::Recycled,
            Some(bytes) if has_record && bytes.len() == replay.length => Condition::Whole,
            Some(_) => Condition::Damaged,
        };
        Ok(Journal {
            store: self.clone(),
            path,
            replay,
            condition,
            uncommitted: false,
        })
    }

    /// Makes the directory of journals, durably.
    fn take_root(&self) -> io::Result<()> {
        let marker = self.root.join(ROOTED);
        self.disk.make_directory(&self.root)?;
        self.disk.remove(&marker)?;
        self.disk.make_directory(&self.root.join(DIRECTORY))?;
        for directory in self
            .root
            .ancestors()
            .filter(|directory| !directory.as_os_str().is_empty())
        {
            match self.disk.sync_directory(directory) {
                // A read-only image above our mount has nothing to sync, and may not know how.
                Err(error)
                    if directory != self.root && error.kind() == io::ErrorKind::InvalidInput => {}
                other => other?,
            }
        }
        self.disk.create(&marker, &[])
    }

    fn create(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        if self.disk.read(&self.root.join(ROOTED))?.is_some() {
            match self.disk.create(path, bytes) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                other => return other,
            }
        }
        self.take_root()?;
        self.disk.create(path, bytes)
    }
}

impl Store {
    /// Fails if no file could be made in `directory`, which need not exist yet.
    pub fn probe(directory: &Path) -> Result<()> {
        let probe = || {
            let existing = directory
                .ancestors()
                .find(|path| path.exists())
                .unwrap_or(Path::new("."));
            if !existing.is_dir() {
                return Err(io::ErrorKind::NotADirectory.into());
            }
            access(existing, AccessFlags::W_OK)?;
            let disk = statvfs(existing)?;
            let full = (disk.blocks() > 0 && disk.blocks_free() == 0)
                || (disk.files() > 0 && disk.files_free() == 0);
            if full {
                Err(io::Error::from_raw_os_error(libc::ENOSPC))
            } else {
                Ok(())
            }
        };
        probe().map_err(Error::on("write to", directory))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Absent,
    Whole,
    /// It is whole, and the next write replaces it, since it ends in another file's contents.
    Recycled,
    /// Something follows the valid prefix, so nothing can be appended.
    Damaged,
}

/// One record's file.
pub struct Journal<D = RealDisk> {
    store: Store<D>,
    path: PathBuf,
    replay: Replay,
    condition: Condition,
    uncommitted: bool,
}

impl<D: Disk + Clone> Journal<D> {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its record. There is none if this is empty.
    pub fn members(&self) -> &Members {
        &self.replay.members
    }

    /// The format that its record was written in. The next write makes that [`FORMAT`].
    pub fn format(&self) -> u64 {
        self.replay.format
    }

    pub fn exists(&self) -> bool {
        self.condition != Condition::Absent
    }

    /// Whether this handle has written anything since it was opened or committed.
    pub fn has_uncommitted(&self) -> bool {
        self.uncommitted
    }

    pub fn is_damaged(&self) -> bool {
        self.condition == Condition::Damaged
    }

    /// Makes these the members of its record, but for any that are `null`.
    /// It then survives a kill; [`Journal::commit`] makes it survive a power cut.
    pub fn write(&mut self, members: Members) -> Result<()> {
        self.try_write(members)
            .map_err(Error::on("write the journal", &self.path))
    }

    fn try_write(&mut self, wanted: Members) -> io::Result<()> {
        if self.condition != Condition::Whole || self.format() != FORMAT {
            return self.rewrite(FORMAT, wanted);
        }
        let changes = self.replay.changes_to(wanted.clone());
        if changes.is_empty() {
            Ok(())
        } else if self.replay.lines < LINE_LIMIT {
            self.append(Entry::Set(changes))
        } else {
            self.rewrite(FORMAT, wanted)
        }
    }

    fn append(&mut self, entry: Entry) -> io::Result<()> {
        let (disk, line) = (&self.store.disk, format::line(&entry)?);
        if let Err(error) = disk.append(&self.path, &line) {
            if disk
                .truncate(&self.path, self.replay.length as u64)
                .is_err()
            {
                self.condition = Condition::Damaged;
            }
            return Err(error);
        }
        self.replay.apply(entry, line.len());
        self.uncommitted = true;
        Ok(())
    }

    fn rewrite(&mut self, format: u64, wanted: Members) -> io::Result<()> {
        let disk = &self.store.disk;
        let bytes = [
            format::header(format)?,
            format::line(&Entry::Set(Replay::default().changes_to(wanted)))?,
        ]
        .concat();
        // A file that may hold something acknowledged is replaced only by a durable one.
        let draft = if self.exists() {
            self.draft()
        } else {
            self.path.clone()
        };
        let mut written = self.store.create(&draft, &bytes);
        if self.exists() {
            written = written
                .and_then(|()| disk.sync_file(&draft))
                .and_then(|()| disk.rename(&draft, &self.path));
        }
        if written.is_err() && disk.remove(&draft).is_err() {
            self.condition = Condition::Damaged;
        }
        written?;
        self.replay = Replay::of(&bytes).unwrap_or_default();
        (self.condition, self.uncommitted) = (Condition::Whole, true);
        Ok(())
    }

    /// Makes all that has been written durable, also by a process that was killed before it could.
    pub fn commit(&mut self) -> Result<()> {
        self.try_commit()
            .map_err(Error::on("sync the journal", &self.path))
    }

    fn try_commit(&mut self) -> io::Result<()> {
        if !self.replay.linked {
            self.store
                .disk
                .sync_directory(&self.store.root.join(DIRECTORY))?;
            self.append(Entry::Linked)?;
        }
        if let Err(error) = self.store.disk.sync_file(&self.path) {
            // Linux now takes the unwritten pages for clean, and a second sync would succeed in
            // vain.
            return self
                .rewrite(self.format(), self.replay.members.clone())
                .and(Err(error));
        }
        self.uncommitted = false;
        Ok(())
    }

    /// Removes the file. This is not synced: a record that comes back after a
    /// power cut belongs to an earlier boot, and is reclaimed like any other.
    pub fn remove(&mut self) -> Result<()> {
        for path in [self.draft(), self.path.clone()] {
            self.store
                .disk
                .remove(&path)
                .map_err(Error::on("remove the journal", &path))?;
        }
        (self.replay, self.condition) = (Replay::default(), Condition::Absent);
        Ok(())
    }

    fn draft(&self) -> PathBuf {
        self.path.with_extension("draft")
    }
}
