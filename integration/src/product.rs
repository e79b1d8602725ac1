//! Holdfast's own binaries, built fresh for the running test.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::tools::workspace;

pub const PLUGINS: [&str; 19] = [
    "bandwidth",
    "bridge",
    "checkpoint",
    "dhcp",
    "dummy",
    "firewall",
    "host-device",
    "host-local",
    "ipvlan",
    "loopback",
    "macvlan",
    "portmap",
    "ptp",
    "sbr",
    "static",
    "tap",
    "tuning",
    "vlan",
    "vrf",
];

/// The profile in which the product is built for programs that are not optimised themselves.
pub(crate) const TESTED_PROFILE: &str = "tested";

/// The directory of the plugins and the command: `HOLDFAST_BIN`, or else what one `cargo build` gives.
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

/// This machine's processor, as Debian and OCI name it.
pub fn architecture() -> &'static str {
    match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// The archive of the image, as `make dist` would make it of [`directory`]. One process has it made once.
pub fn image() -> &'static Path {
    static IMAGE: LazyLock<PathBuf> = LazyLock::new(|| {
        let archive = workspace().join("target/holdfast-image.tar");
        let draft = archive.with_extension(std::process::id().to_string());
        let status = Command::new(workspace().join("packaging/image.sh"))
            .arg(directory())
            .args([architecture(), env!("CARGO_PKG_VERSION")])
            .stdout(File::create(&draft).expect("a file for the image"))
            .status();
        assert!(status.expect("running image.sh").success());
        fs::rename(draft, &archive).expect("naming the image");
        archive
    });
    &IMAGE
}

/// Cargo builds a package's binaries for its own tests only, so ours would be stale or absent.
fn build() -> Result<PathBuf, String> {
    let mut dir = env::current_exe().expect("the path of this program");
    dir.pop();
    if dir.ends_with("deps") || dir.ends_with("examples") {
        dir.pop();
    }
    if dir.ends_with("debug") {
        dir.set_file_name(TESTED_PROFILE);
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(workspace()).args(["build", "--quiet"]);
    cargo.arg("--profile").args(dir.file_name());
    cargo.args(["--package", "holdfast-plugins", "--package", "holdfast"]);
    let output = cargo.output().map_err(|error| format!("cargo: {error}"))?;
    if output.status.success() {
        Ok(dir)
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into_owned())
    }
}
