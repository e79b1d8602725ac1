//! When `watch` last looked at every attachment. It is kept in `/run`.

use std::path::{Path, PathBuf};

use engine::host::notes;
use engine::{Host, Result};

fn look_path(host: &Host) -> PathBuf {
    notes::run_path(host, "looked", Path::new(""))
}

/// Notes that `watch` has looked at every attachment.
pub fn note_look(host: &Host, unix_seconds: u64) -> Result<()> {
    notes::make_directory(notes::run_directory())?;
    notes::replace(&look_path(host), &unix_seconds.to_string())
}

/// When it last did, in Unix seconds. `None` if it has not in this boot.
pub fn last_look(host: &Host) -> Result<Option<u64>> {
    Ok(notes::read(&look_path(host))?.parse().ok())
}
