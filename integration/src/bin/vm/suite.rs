//! Test binaries, built on this machine to run in the guest.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use holdfast_integration::tools;
use serde_json::Value;

use crate::run;

pub struct Suite {
    pub program: PathBuf,
    pub filters: Vec<String>,
}

impl Suite {
    pub fn build(name: &str, filters: &[impl ToString]) -> Result<Self> {
        let messages = run(Command::new(env!("CARGO"))
            .current_dir(tools::workspace())
            .args(["test", "--quiet", "--no-run", "--test", name])
            .args(["--package", env!("CARGO_PKG_NAME")])
            .arg("--message-format=json-render-diagnostics"))?;
        let program = messages.lines().find_map(|line| {
            let message: Value = serde_json::from_str(line).ok()?;
            let executable = message["executable"].as_str()?;
            (message["target"]["name"] == name).then(|| PathBuf::from(executable))
        });
        let program = program.with_context(|| format!("cargo built no test named {name}"))?;

        // A test that was renamed would otherwise drop out of the selection unnoticed.
        let filters: Vec<String> = filters.iter().map(ToString::to_string).collect();
        let tests = run(Command::new(&program).arg("--list"))?;
        for filter in &filters {
            ensure!(tests.contains(filter), "no test of {name} matches {filter}");
        }
        Ok(Self { program, filters })
    }
}
