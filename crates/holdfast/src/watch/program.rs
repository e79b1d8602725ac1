//! After an upgrade, the old program must not go on judging the new one's records and rules.
//! After its removal, it must not go on changing the host.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};

use crate::{output, pod};

/// tar and install(1) delete a file before they write its successor.
const LONGEST_ABSENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Program {
    path: PathBuf,
    identity: (u64, u64),
    /// An image's file never changes, and the same path on the host would be another program.
    is_in_image: bool,
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::metadata(path).map(|file| (file.dev(), file.ino()))
}

impl Program {
    pub fn running() -> Result<Self> {
        let find = || {
            Ok::<_, io::Error>(Self {
                path: env::current_exe()?,
                identity: identity(Path::new("/proc/self/exe"))?,
                is_in_image: pod::has_left_its_image(),
            })
        };
        find().context("cannot find this program's own file")
    }

    pub fn is_installed(&self) -> bool {
        self.is_in_image || identity(&self.path).is_ok_and(|present| present == self.identity)
    }

    /// Becomes the file that is now in its place, if there is another, and fails if there is none.
    pub fn follow_its_file(&self) -> Result<()> {
        if self.is_in_image {
            return Ok(());
        }
        let exists = deadline::poll(LONGEST_ABSENCE, || self.path.try_exists());
        ensure!(
            exists.with_context(|| format!("cannot look at {:?}", self.path))?,
            "{} has been removed: stopping",
            self.path.display()
        );
        if self.is_installed() {
            return Ok(());
        }
        output::warn(format_args!(
            "{} has been replaced: starting afresh",
            self.path.display()
        ));
        let error = Command::new(&self.path).args(env::args_os().skip(1)).exec();
        Err(error).with_context(|| format!("cannot start {:?}", self.path))
    }
}
