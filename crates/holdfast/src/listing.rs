//! The configuration files in a directory.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Those with one of these extensions, in the order of their names.
pub fn files_in(path: &Path, extensions: &[&str]) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<io::Result<Vec<_>>>()?;
    let is_config = |extension: &OsStr| extensions.iter().any(|known| extension == *known);
    files.retain(|file| file.is_file() && file.extension().is_some_and(is_config));
    files.sort();
    Ok(files)
}
