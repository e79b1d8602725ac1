//! Small files that are never synced: indexes and caches.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use cni::digest;
use journal::{Disk, RealDisk};

use crate::{Host, Result};

pub(crate) const RUN_DIRECTORY: &str = "/run/holdfast";

/// For what must not outlive a boot.
///
/// A rootless runtime has a `/run` of its own, which starts with a link to each of the host's entries.
/// The one to the real root's directory is of no use there.
pub fn run_directory() -> &'static Path {
    static IS_ANOTHER_ROOTS: LazyLock<bool> = LazyLock::new(|| {
        let usual = Path::new(RUN_DIRECTORY);
        usual.is_symlink() && !usual.metadata().is_ok_and(|target| target.uid() == 0)
    });
    Path::new(if *IS_ANOTHER_ROOTS {
        "/run/holdfast-rootless"
    } else {
        RUN_DIRECTORY
    })
}

/// A path in `/run` for something that belongs to these journals and to `subject`.
pub fn run_path(host: &Host, kind: &str, subject: &Path) -> PathBuf {
    let whose = [host.store.root(), subject].map(|path| path.as_os_str().as_encoded_bytes());
    run_directory().join(format!("{kind}-{}", digest(whose.join(&0), 16)))
}

/// Those of this kind, for any journals and subject.
pub fn run_paths(kind: &str) -> Result<Vec<PathBuf>> {
    let mut names = list(run_directory())?;
    names.retain(|name| {
        name.rsplit_once('-')
            .is_some_and(|(start, _)| start == kind)
    });
    Ok(names
        .iter()
        .map(|name| run_directory().join(name))
        .collect())
}

/// Empty if there is none.
pub fn read(path: &Path) -> Result<String> {
    Ok(read_if_there(path)?.unwrap_or_default())
}

pub(crate) fn read_if_there(path: &Path) -> Result<Option<String>> {
    let bytes = RealDisk
        .read(path)
        .map_err(journal::Error::on("read", path))?;
    Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
}

pub(crate) fn write(path: &Path, text: &str) -> Result<()> {
    Ok(fs::write(path, text).map_err(journal::Error::on("write", path))?)
}

/// Writes so that a reader, or a kill, leaves either the old text or the new. Writers hold a lock.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_extension("draft");
    let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, path));
    if written.is_err() {
        remove(&draft)?;
    }
    Ok(written.map_err(journal::Error::on("write", path))?)
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        // A read-only filesystem refuses before it has looked.
        Err(error) if error.kind() == io::ErrorKind::NotFound || !path.exists() => Ok(()),
        removed => Ok(removed.map_err(journal::Error::on("remove", path))?),
    }
}

pub fn make_directory(path: &Path) -> Result<()> {
    Ok(RealDisk
        .make_directory(path)
        .map_err(journal::Error::on("make", path))?)
}

pub fn list(directory: &Path) -> Result<Vec<String>> {
    Ok(RealDisk
        .list(directory)
        .map_err(journal::Error::on("list", directory))?)
}

/// A line with a checksum, for a file that a power cut may tear.
pub(crate) fn seal(line: &str) -> String {
    format!("{line} {:08x}\n", crc32fast::hash(line.as_bytes()))
}

/// The sealed lines of `text` that are whole.
pub(crate) fn unseal(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|sealed| {
        let (line, checksum) = sealed.rsplit_once(' ')?;
        let checksum = u32::from_str_radix(checksum, 16).ok()?;
        (checksum == crc32fast::hash(line.as_bytes())).then_some(line)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_line_is_dropped_and_the_rest_are_read() {
        let (first, second, third) = (seal("one 1"), seal("two 2"), seal("three 3"));
        let text = [&first, &second.replace("2 ", "7 "), "\0\0\n", &third].concat();
        assert!(unseal(&text).eq(["one 1", "three 3"]));
    }
}
