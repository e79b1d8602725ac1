//! After an upgrade, the old program must not go on judging the new one's records and rules.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result};

use crate::output;

#[derive(Clone)]
pub struct Program {
    path: PathBuf,
    identity: (u64, u64),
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
            })
        };
        find().context("cannot find this program's own file")
    }

    pub fn is_replaced(&self) -> bool {
        identity(&self.path).is_ok_and(|present| present != self.identity)
    }

    /// Becomes the file that is now in its place, if there is another.
    pub fn restart_if_replaced(&self) -> Result<()> {
        if !self.is_replaced() {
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
