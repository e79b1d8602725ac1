use std::path::Path;
use std::process::Command;

pub use kernel::program::find;

use crate::{Error, Result};

/// Runs a program that must succeed, and returns what it printed.
pub fn run(program: &Path, arguments: &[&str], input: &str) -> Result<String> {
    // A listing of a large cluster's rules takes some hundred megabytes.
    const OUTPUT_LIMIT: usize = 1 << 30;
    let mut command = Command::new(program);
    let output = kernel::program::run(command.args(arguments), input.as_bytes(), OUTPUT_LIMIT)?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let printed = String::from_utf8_lossy(&output.stderr);
    let message = format!(
        "{} ({})",
        printed
            .split_whitespace()
            .take(100)
            .collect::<Vec<_>>()
            .join(" "),
        output.status
    );
    Err(Error::Program {
        program: program.display().to_string(),
        message,
    })
}

/// For a program that exited with 0 and did not do its work.
pub(crate) fn had_no_effect(program: &Path) -> Error {
    Error::Program {
        program: program.display().to_string(),
        message:
            "it reported success, but the rules did not change: see whether a security policy \
                  or a wrapper keeps it from its input"
                .into(),
    }
}
