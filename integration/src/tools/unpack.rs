//! Fetches packages and unpacks them into a directory. Nothing is installed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use super::Source;

/// Written last, so that an interrupted attempt starts again.
const COMPLETE: &str = ".complete";

/// Remembered so that a machine with no network waits for each package once, not once a test.
static FAILURES: Mutex<BTreeMap<PathBuf, String>> = Mutex::new(BTreeMap::new());

pub(super) fn once(source: Source, names: &[&str]) -> Result<PathBuf> {
    let name = names.join("+").replace('=', "-");
    let tools = super::directory();
    fs::create_dir_all(&tools).with_context(|| format!("creating {}", tools.display()))?;
    let root = tools.canonicalize()?.join(&name);
    if root.join(COMPLETE).exists() {
        return Ok(root);
    }

    let lock = File::create(tools.join(format!("{name}.lock")))?;
    lock.lock()?;
    let failures = || FAILURES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(failure) = failures().get(&root) {
        bail!("{failure}");
    }
    if !root.join(COMPLETE).exists() {
        unpack(source, names, &root).inspect_err(|error| {
            failures().insert(root.clone(), format!("{error:#}"));
        })?;
    }
    Ok(root)
}

fn unpack(source: Source, names: &[&str], root: &Path) -> Result<()> {
    if root.exists() {
        fs::remove_dir_all(root)?;
    }
    match source {
        Source::Debian => from_debian(names, root)?,
        Source::CondaForge => from_conda_forge(names, root)?,
    }
    Ok(fs::write(root.join(COMPLETE), "")?)
}

fn from_debian(names: &[&str], root: &Path) -> Result<()> {
    let simulate = ["--simulate", "--no-install-recommends", "install"];
    let plan = run(Command::new("apt-get").args(simulate).args(names))?;
    let lacking = plan
        .lines()
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    let packages: BTreeSet<&str> = lacking.chain(names.iter().copied()).collect();

    let downloads = root.join(".downloads");
    fs::create_dir_all(&downloads)?;
    run(Command::new("apt-get")
        // In a user namespace there is no other user for apt to become.
        .args(["--option", "APT::Sandbox::User=root", "download"])
        .args(packages)
        .current_dir(&downloads))?;
    for archive in fs::read_dir(&downloads)? {
        let archive = archive?.path();
        run(Command::new("dpkg-deb").arg("-x").arg(archive).arg(root))?;
    }
    Ok(fs::remove_dir_all(downloads)?)
}

fn from_conda_forge(names: &[&str], root: &Path) -> Result<()> {
    run(Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--channel", "conda-forge"])
        .arg("--root-prefix")
        .arg(root.with_file_name(".micromamba"))
        .arg("--prefix")
        .arg(root)
        .args(names))
    .map(drop)
}

fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .env("LC_ALL", "C")
        .output()
        .with_context(|| format!("running {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
