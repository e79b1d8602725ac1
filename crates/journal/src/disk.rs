use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// Every file operation of the journal, so that tests can stand in a disk that loses power.
///
/// Nothing is durable until it is synced: a file's contents by [`Disk::sync_file`],
/// and a name that was made, moved or removed by [`Disk::sync_directory`].
pub trait Disk {
    /// A file's contents; `None` if it does not exist.
    fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>>;
    /// The names in a directory; none if it does not exist.
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
    /// Makes a directory and any missing parents.
    fn make_directory(&self, path: &Path) -> io::Result<()>;
    /// Makes a file with these contents, in place of any that is there.
    fn create(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&self, path: &Path, length: u64) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file if it exists.
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn sync_file(&self, path: &Path) -> io::Result<()>;
    fn sync_directory(&self, path: &Path) -> io::Result<()>;
}

#[derive(Clone, Copy)]
pub struct RealDisk;

/// `None` for a file that is not there.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

impl Disk for RealDisk {
    fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        if_present(fs::read(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let entries = if_present(fs::read_dir(directory))?.into_iter().flatten();
        entries
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn make_directory(&self, path: &Path) -> io::Result<()> {
        // Only the directory itself is private: /var/lib/cni belongs to others too.
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)
    }

    fn create(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path)?
            .write_all(bytes)
    }

    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        OpenOptions::new().append(true).open(path)?.write_all(bytes)
    }

    fn truncate(&self, path: &Path, length: u64) -> io::Result<()> {
        OpenOptions::new().write(true).open(path)?.set_len(length)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        // A read-only file system refuses even to remove what is not there.
        match if_present(fs::symlink_metadata(path))? {
            Some(_) => if_present(fs::remove_file(path)).map(drop),
            None => Ok(()),
        }
    }

    fn sync_file(&self, path: &Path) -> io::Result<()> {
        // Opened for writing, so that a disk that has gone read-only is noticed.
        OpenOptions::new().write(true).open(path)?.sync_data()
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }
}
