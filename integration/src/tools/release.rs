//! The release before this one, built from this repository's history.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::unpack::{once, run};
use super::workspace;
use crate::Missing;

/// That of 0.2.0.
pub const LAST_RELEASE: &str = "1b73676f1232e14acb5ff1e73ab40f1a67e47259";

/// The directory of its plugins and its command, which are built on first use.
pub fn last_release() -> Result<PathBuf, Missing> {
    let name = format!("holdfast-{LAST_RELEASE}");
    once(&name, build).map_err(|error| Missing::new(name, format!("{error:#}")))
}

fn build(root: &Path) -> Result<()> {
    let tree = root.join("tree");
    export(&tree)?;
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

fn export(tree: &Path) -> Result<()> {
    fs::create_dir_all(tree)?;
    let archive = tree.join("source.tar");
    run(Command::new("git")
        .current_dir(workspace())
        .args(["archive", LAST_RELEASE, "--output"])
        .arg(&archive))?;
    let extract = ["--extract", "--no-same-owner", "--file"];
    run(Command::new("tar")
        .current_dir(tree)
        .args(extract)
        .arg(archive))
    .map(drop)
}
