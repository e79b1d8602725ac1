//! Holdfast's own binaries, built fresh for the running test.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::tools::workspace;

pub const PLUGINS: [&str; 13] = [
    "bandwidth",
    "bridge",
    "checkpoint",
    "firewall",
    "host-local",
    "ipvlan",
    "loopback",
    "macvlan",
    "portmap",
    "ptp",
    "sbr",
    "static",
    "tuning",
];

const PACKAGES: [(&str, &str); 2] = [
    ("holdfast-plugins", "plugins"),
    ("holdfast", "crates/holdfast"),
];

/// The directory of the plugins and the command: `HOLDFAST_BIN`, or else this
/// profile's, after one `cargo build`.
pub fn directory() -> &'static Path {
    static DIRECTORY: LazyLock<Result<PathBuf, String>> =
        LazyLock::new(|| match env::var_os("HOLDFAST_BIN") {
            Some(dir) => Path::new(&dir)
                .canonicalize()
                .map_err(|error| format!("HOLDFAST_BIN: {error}")),
            None => build(),
        });
    DIRECTORY.as_ref().unwrap_or_else(|why| panic!("{why}"))
}

/// Cargo builds a package's binaries for its own tests only, so ours would be stale or absent.
fn build() -> Result<PathBuf, String> {
    let mut dir = env::current_exe().expect("the path of this program");
    dir.pop();
    if dir.ends_with("deps") || dir.ends_with("examples") {
        dir.pop();
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(workspace()).args(["build", "--quiet"]);
    if let Some(profile) = dir.file_name().filter(|name| *name != "debug") {
        cargo.arg("--profile").arg(profile);
    }
    for (package, source) in PACKAGES {
        if workspace().join(source).join("Cargo.toml").exists() {
            cargo.args(["--package", package]);
        }
    }
    let output = cargo.output().map_err(|error| format!("cargo: {error}"))?;
    if output.status.success() {
        Ok(dir)
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into_owned())
    }
}
