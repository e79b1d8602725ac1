//! Whether this program's `/run/holdfast` is the plugins'. In a pod it may be another, and then it sees
//! neither their locks nor the DELs that have begun.
//!
//! ADD notes beside the journals which filesystem the directory is on. That stays the same through a
//! bind mount, and when the directory is deleted and made again.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use model::Origin;

use crate::error::despite_the_disk;
use crate::host::notes::{self, RUN_DIRECTORY};
use crate::{Host, Result};

/// Proof that this program does not share the plugins' locks.
#[derive(Debug, thiserror::Error)]
pub enum Unshared {
    #[error(
        "the host's {RUN_DIRECTORY} is not mounted here, so the plugins' locks cannot be seen: \
         mount it at the same path (if this is the host, and its /run has been replaced, delete \
         {note:?})"
    )]
    NotMounted { note: PathBuf },
    #[error(
        "the {RUN_DIRECTORY} that is mounted here has been deleted on the host, so the plugins' \
         locks cannot be seen: mount it again, as by restarting the pod"
    )]
    Deleted,
}

fn note_path(host: &Host) -> PathBuf {
    host.store.root().join("run-device")
}

/// Of the directory, or else of the one in which it would be made.
fn metadata() -> Result<Metadata> {
    let path = notes::run_directory();
    let found = fs::metadata(path).or_else(|_| fs::metadata(path.parent().unwrap_or(path)));
    Ok(found.map_err(journal::Error::on("look at", path))?)
}

/// `None` unless it was noted in this boot, and on this host: nested hosts may share journals.
fn noted_device(host: &Host) -> Result<Option<u64>> {
    let parse = |line: &str| {
        let (origin, device) = line.split_once(' ')?;
        let is_ours = Origin::parse(origin)?.is_on_same_host(&host.here);
        is_ours.then_some(device.parse().ok()?)
    };
    Ok(notes::unseal(&notes::read(&note_path(host))?).find_map(parse))
}

/// For an ADD, before it has any effect. It writes once a boot.
pub(crate) fn note(host: &Host) -> Result<()> {
    let update = || {
        let device = metadata()?.dev();
        if noted_device(host)? == Some(device) {
            return Ok(());
        }
        let line = notes::seal(&format!("{} {device}", host.here));
        notes::write(&note_path(host), &line)
    };
    despite_the_disk(update())
}

/// `None` also while nothing can tell, which is until the boot's first ADD.
pub fn unshared_locks(host: &Host) -> Result<Option<Unshared>> {
    let directory = metadata()?;
    if noted_device(host)?.is_some_and(|device| device != directory.dev()) {
        let note = note_path(host);
        return Ok(Some(Unshared::NotMounted { note }));
    }
    // Only a mount keeps a deleted directory in its place. The second look rules out one that was
    // deleted during the first.
    let is_deleted = directory.nlink() == 0 && metadata()?.nlink() == 0;
    Ok(is_deleted.then_some(Unshared::Deleted))
}
