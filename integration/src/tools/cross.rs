//! A toolchain that builds for arm64: conda-forge's Rust and Debian's cross linker.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::unpack::run;
use super::{Package, Tool, search_path, workspace};
use crate::Missing;
use crate::product::{self, TESTED_PROFILE};

/// The oldest Rust that Holdfast supports, so building with it checks `rust-version` too.
const RUST: Package = Package::conda(
    &["rust=1.94", "rust-std-aarch64-unknown-linux-gnu=1.94"],
    &["cargo", "rustc"],
)
.never_from_path();

const LINKER: Package = Package::debian(
    &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"],
    &["aarch64-linux-gnu-gcc"],
);

/// Stands in for `rustup target add` and for installing the linker.
pub struct CrossToolchain {
    rust: Tool,
    linker: Tool,
    path: OsString,
}

impl CrossToolchain {
    pub const TARGET: &str = "aarch64-unknown-linux-gnu";

    pub fn get() -> Result<Self, Missing> {
        let (rust, linker) = (RUST.get()?, LINKER.get()?);
        let programs = rust.programs().chain(linker.programs());
        let dirs = programs.filter_map(|(_, program)| program.parent().map(Path::to_owned));
        let path = env::join_paths(dirs.chain(search_path()))
            .map_err(|error| Missing::new("a PATH for the cross toolchain", error))?;
        Ok(Self { rust, linker, path })
    }

    /// Apart from the native toolchain's, since each would rebuild the other's macros.
    pub fn target_dir() -> PathBuf {
        workspace().join("target/arm64")
    }

    /// Runs `cargo` or `make` in the checkout, with this toolchain and its target directory.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(workspace())
            .env("PATH", &self.path)
            .env("CARGO", self.rust.program("cargo"))
            .env("RUSTC", self.rust.program("rustc"))
            .env("CARGO_TARGET_DIR", Self::target_dir())
            .envs(self.linker.env());
        command
    }

    /// Builds the plugins and the command as `make` does, and returns their directory.
    pub fn product(&self) -> anyhow::Result<PathBuf> {
        // Given a command that runs here, make does not build another.
        let native = product::directory().join("holdfast");
        run(self
            .command("make")
            .args(["build", "ARCH=arm64", &format!("PROFILE={TESTED_PROFILE}")])
            .arg(format!("HOLDFAST={}", native.display())))?;
        Ok(Self::target_dir().join(Self::TARGET).join(TESTED_PROFILE))
    }
}
