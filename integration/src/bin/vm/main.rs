//! Runs tests on Debian's kernel under QEMU: `make test-vm`.
//!
//! That kernel filters VLANs on bridges, which not every kernel does, and is old enough to
//! send the plugins down their fallbacks. The guest has no network card. It sees this
//! machine's files, and its writes stay in its own memory.
//!
//! `vm` runs the usual selection, and `vm <test binary> [filter]...` another.

mod guest;
mod kernel;
mod qemu;
mod suite;

use std::env;

use anyhow::{Result, ensure};
use holdfast_integration::tools;
use tempfile::TempDir;

use kernel::Kernel;
use suite::Suite;

/// Test binaries, each with its filters. Emulation is too slow for everything.
const SELECTION: &[(&str, &[&str])] = &[("compat", &["vlan::"])];

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let suites = match arguments.split_first() {
        Some((name, filters)) => vec![Suite::build(name, filters)?],
        None => {
            let build = |(name, filters): &(&str, &[&str])| Suite::build(name, filters);
            SELECTION.iter().map(build).collect::<Result<_>>()?
        }
    };
    let kernel = Kernel::unpack()?;
    let scratch = TempDir::with_prefix_in("vm-", tools::workspace().join("target"))?;
    let initramfs = guest::initramfs(scratch.path(), &kernel, &suites)?;

    println!("Booting Linux {}", kernel.release);
    let passed = qemu::prints(&kernel.image(), &initramfs, guest::PASSED)?;
    ensure!(passed, "tests failed on Linux {}", kernel.release);
    Ok(())
}

/// Runs a command that must succeed, and returns what it printed.
fn run(command: &mut std::process::Command) -> Result<String> {
    let output = command.stderr(std::process::Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
