//! Test binaries, built on this machine to run in the guest.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use holdfast_integration::tools::{self, CrossToolchain};
use serde_json::Value;

use crate::{Architecture, run};

pub struct Suite {
    pub program: PathBuf,
    pub filters: Vec<String>,
}

impl Suite {
    /// Builds the named test binaries, each to be run with its filters.
    pub fn build(
        architecture: Architecture,
        selection: &[(&str, &[impl ToString])],
    ) -> Result<Vec<Self>> {
        let messages = run(cargo_test(architecture)?
            .args(["--quiet", "--no-run", "--package", env!("CARGO_PKG_NAME")])
            .args(selection.iter().flat_map(|(name, _)| ["--test", name]))
            .arg("--message-format=json-render-diagnostics"))?;
        let suite = |(name, filters): &(&str, &[_])| {
            let program = messages.lines().find_map(|line| executable(line, name));
            Ok(Self {
                program: program.with_context(|| format!("cargo built no test named {name}"))?,
                filters: filters.iter().map(ToString::to_string).collect(),
            })
        };
        selection.iter().map(suite).collect()
    }
}

fn cargo_test(architecture: Architecture) -> Result<Command> {
    let mut cargo;
    match architecture {
        Architecture::X86 => {
            cargo = Command::new(env!("CARGO"));
            cargo.current_dir(tools::workspace()).arg("test");
        }
        Architecture::Arm64 => {
            cargo = CrossToolchain::get()?.command("cargo");
            cargo.args(["test", "--target", CrossToolchain::TARGET]);
        }
    }
    Ok(cargo)
}

/// The program that one of cargo's messages announces, if it is the target `name`.
fn executable(message: &str, name: &str) -> Option<PathBuf> {
    let message: Value = serde_json::from_str(message).ok()?;
    let executable = message["executable"].as_str()?;
    (message["target"]["name"] == name).then(|| executable.into())
}
