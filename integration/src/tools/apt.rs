//! Downloads Debian's packages with `apt-get`, and leaves the machine's own state alone.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::unpack::run;

/// By default, apt as this machine has it set up.
#[derive(Default)]
pub(super) struct Apt {
    options: Vec<String>,
}

impl Apt {
    /// Another suite of this machine's mirror, with nothing installed and its lists in `state`.
    /// The `architecture` is this machine's, unless one is named.
    pub fn for_suite(suite: &str, architecture: Option<&str>, state: &Path) -> Result<Self> {
        let (sources, lists) = (state.join("sources.list"), state.join("lists"));
        fs::create_dir_all(lists.join("partial"))?;
        fs::write(&sources, format!("deb {} {suite} main\n", mirror()?))?;
        let mut options = vec![
            format!("Dir::Etc::SourceList={}", sources.display()),
            "Dir::Etc::SourceParts=/nonexistent".to_owned(),
            format!("Dir::State::Lists={}", lists.display()),
            "Dir::State::status=/dev/null".to_owned(),
            format!("Dir::Cache={}", state.display()),
        ];
        if let Some(architecture) = architecture {
            options.push(format!("APT::Architecture={architecture}"));
            options.push(format!("APT::Architectures={architecture}"));
        }
        let apt = Self { options };
        run(apt.command().args(["update", "--error-on=any"]))?;
        Ok(apt)
    }

    /// The packages that installing `names` would bring.
    pub fn would_install(&self, names: &[&str]) -> Result<Vec<String>> {
        let simulate = ["--simulate", "--no-install-recommends", "install"];
        let plan = run(self.command().args(simulate).args(names))?;
        let package = |line: &str| Some(line.strip_prefix("Inst ")?.split(' ').next()?.to_owned());
        Ok(plan.lines().filter_map(package).collect())
    }

    /// Puts the files of `names` and their `dependencies` under `root`.
    pub fn extract(&self, names: &[&str], dependencies: &[String], root: &Path) -> Result<()> {
        let dependencies = dependencies.iter().map(String::as_str);
        let packages: BTreeSet<&str> = dependencies.chain(names.iter().copied()).collect();
        let downloads = root.join(".downloads");
        fs::create_dir_all(&downloads)?;
        run(self
            .command()
            .arg("download")
            .args(packages)
            .current_dir(&downloads))?;
        for archive in fs::read_dir(&downloads)? {
            let archive = archive?.path();
            run(Command::new("dpkg-deb").arg("-x").arg(archive).arg(root))?;
        }
        Ok(fs::remove_dir_all(downloads)?)
    }

    fn command(&self) -> Command {
        let mut command = Command::new("apt-get");
        // In a user namespace there is no other user for apt to become.
        command.args(["--option", "APT::Sandbox::User=root"]);
        for option in &self.options {
            command.args(["--option", option]);
        }
        command
    }
}

/// Where this machine gets Debian's main archive from.
fn mirror() -> Result<String> {
    let query = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
    let mirrors = run(Command::new("apt-get").args(query))?;
    let first = mirrors.lines().next().map(str::to_owned);
    first.context("apt knows no mirror of Debian")
}
