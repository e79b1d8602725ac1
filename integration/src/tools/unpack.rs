//! Fetches packages and unpacks them into a directory. Nothing is installed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use super::apt::Apt;
use super::{PATCHELF, PROGRAM_DIRS, Package, Source, library_dirs};

/// Written last, so that an interrupted attempt starts again.
const COMPLETE: &str = ".complete";

/// Remembered so that a machine with no network waits for each package once, not once a test.
static FAILURES: Mutex<BTreeMap<PathBuf, String>> = Mutex::new(BTreeMap::new());

pub(super) fn packages(package: &Package) -> Result<PathBuf> {
    let Package { source, names, .. } = *package;
    let name = names.join("+").replace('=', "-");
    match source {
        Source::Debian => once(&name, |root| from_debian(names, root)),
        Source::DebianSuite(suite) => once(&format!("{suite}-{name}"), |root| {
            from_debian_suite(suite, package, root)
        }),
        Source::DebianArm64 => once(&format!("arm64-{name}"), |root| {
            from_debian_arm64(names, root)
        }),
        Source::CondaForge => once(&name, |root| from_conda_forge(names, root)),
    }
}

/// The directory `name` among the tools. Of all the tests that want it, one runs `fill`.
pub(super) fn once(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let tools = super::directory();
    fs::create_dir_all(&tools).with_context(|| format!("creating {}", tools.display()))?;
    let root = tools.canonicalize()?.join(name);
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
        fill_afresh(&root, fill).inspect_err(|error| {
            failures().insert(root.clone(), format!("{error:#}"));
        })?;
    }
    Ok(root)
}

fn fill_afresh(root: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if root.exists() {
        fs::remove_dir_all(root)?;
    }
    fill(root)?;
    Ok(fs::write(root.join(COMPLETE), "")?)
}

fn from_debian(names: &[&str], root: &Path) -> Result<()> {
    let apt = Apt::default();
    apt.extract(names, &apt.would_install(names)?, root)
}

fn from_debian_suite(suite: &str, package: &Package, root: &Path) -> Result<()> {
    let (state, names) = (root.join(".apt"), package.names);
    let apt = Apt::for_suite(suite, None, &state)?;
    let is_needed = |name: &String| name.starts_with("lib") && !package.programs.is_empty();
    let mut libraries = apt.would_install(names)?;
    libraries.retain(is_needed);
    apt.extract(names, &libraries, root)?;
    for program in package
        .find_in(&PROGRAM_DIRS.map(|dir| root.join(dir)))?
        .values()
    {
        bind_to_own_libraries(program, root)?;
    }
    Ok(fs::remove_dir_all(state)?)
}

/// The C library has to match the loader, so the program gets both from `root`.
fn bind_to_own_libraries(program: &Path, root: &Path) -> Result<()> {
    let (patchelf, dirs) = (PATCHELF.get()?, library_dirs(root));
    let patchelf = || patchelf.command("patchelf");
    let usual = run(patchelf().arg("--print-interpreter").arg(program))?;
    let name = Path::new(usual.trim()).file_name().context("no loader")?;
    let loader = dirs
        .iter()
        .map(|dir| dir.join(name))
        .find(|one| one.exists());
    run(patchelf()
        .arg("--set-interpreter")
        .arg(loader.context("the packages have no loader")?)
        .args(["--force-rpath", "--set-rpath"])
        .arg(std::env::join_paths(dirs)?)
        .arg(program))
    .map(drop)
}

fn from_debian_arm64(names: &[&str], root: &Path) -> Result<()> {
    let state = root.join(".apt");
    let apt = Apt::for_suite("bookworm", Some("arm64"), &state)?;
    apt.extract(names, &apt.would_install(names)?, root)?;
    Ok(fs::remove_dir_all(state)?)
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

pub(super) fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .env("LC_ALL", "C")
        .output()
        .with_context(|| format!("running {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
