//! Holdfast's past releases, built from this repository's history.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::unpack::{once, run};
use super::workspace;
use crate::Missing;

/// A release that hosts may still be running.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub commit: &'static str,
    pub plugins: &'static [&'static str],
}

impl Release {
    pub const FIRST: Self = Self {
        commit: "2d0d34d85c4a151c5a38593afbc624fa77833cb3",
        plugins: &[
            "bridge",
            "checkpoint",
            "firewall",
            "host-local",
            "loopback",
            "portmap",
        ],
    };

    /// The directory of its plugins and its command, which are built on first use.
    pub fn binaries(self) -> Result<PathBuf, Missing> {
        let name = format!("holdfast-{}", self.commit);
        once(&name, |root| self.build(root))
            .map_err(|error| Missing::new(name, format!("{error:#}")))
    }

    fn build(self, root: &Path) -> Result<()> {
        let tree = root.join("tree");
        self.export(&tree)?;
        let messages = run(Command::new(env!("CARGO"))
            .current_dir(&tree)
            .args(["build", "--quiet", "--locked", "--target-dir", "target"])
            .args(["--package", "holdfast-plugins", "--package", "holdfast"])
            .arg("--message-format=json-render-diagnostics"))?;
        for line in messages.lines() {
            let message: Value = serde_json::from_str(line)?;
            if let Some(program) = message["executable"].as_str().map(Path::new) {
                let name = program.file_name().context("a program with no name")?;
                fs::rename(program, root.join(name))?;
            }
        }
        Ok(fs::remove_dir_all(tree)?)
    }

    fn export(self, tree: &Path) -> Result<()> {
        fs::create_dir_all(tree)?;
        let archive = tree.join("source.tar");
        run(Command::new("git")
            .current_dir(workspace())
            .args(["archive", self.commit, "--output"])
            .arg(&archive))?;
        let extract = ["--extract", "--no-same-owner", "--file"];
        run(Command::new("tar")
            .current_dir(tree)
            .args(extract)
            .arg(archive))
        .map(drop)
    }
}
