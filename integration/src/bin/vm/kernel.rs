//! Debian's kernel and its modules, unpacked.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use holdfast_integration::tools::{Package, Tool};

use crate::run;

const KMOD: Package = Package::debian(&["kmod"], &["kmod"]);

pub struct Kernel {
    pub release: String,
    /// Holds `boot` and `lib/modules`.
    pub root: PathBuf,
    pub kmod: Tool,
}

impl Kernel {
    pub fn amd64() -> Result<Self> {
        let depends = run(Command::new("apt-cache").args(["depends", "linux-image-amd64"]))?;
        let mut words = depends.split_whitespace().skip(1);
        let package = words.find(|word| word.starts_with("linux-image-"));
        let package: &str = package.context("Debian names no kernel")?.to_owned().leak();
        Self::under(&Package::debian(vec![package].leak(), &[]).unpack()?)
    }

    /// The kernel among the packages that were unpacked at `root`.
    pub fn under(root: &Path) -> Result<Self> {
        let release = fs::read_dir(root.join("boot"))?.find_map(|entry| {
            let name = entry.ok()?.file_name();
            Some(name.to_str()?.strip_prefix("vmlinuz-")?.to_owned())
        });
        let kernel = Self {
            release: release.with_context(|| format!("no kernel under {}", root.display()))?,
            root: root.to_owned(),
            kmod: KMOD.get()?,
        };
        // Installing the package would have made the index.
        let modules = kernel.root.join("lib/modules").join(&kernel.release);
        if !modules.join("modules.dep.bin").exists() {
            let mut depmod = kernel.kmod_as("depmod");
            run(depmod.arg("-b").arg(&kernel.root).arg(&kernel.release))?;
        }
        Ok(kernel)
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// The files of these modules and of all that they need, in the order to load them.
    pub fn module_files(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let plan = run(self
            .kmod_as("modprobe")
            .args(["--show-depends", "--all", "--set-version", &self.release])
            .arg("--dirname")
            .arg(&self.root)
            .args(modules))?;
        let mut files = Vec::new();
        for file in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let file = PathBuf::from(file.trim_end());
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }

    fn kmod_as(&self, name: &str) -> Command {
        let mut command = self.kmod.command("kmod");
        command.arg0(name);
        command
    }
}
