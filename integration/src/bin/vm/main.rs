//! Runs tests on Debian's kernel under QEMU: `make test-vm` and `make test-arm64`.
//!
//! That kernel filters VLANs on bridges, which not every kernel does, and is old enough to
//! send the plugins down their fallbacks. The guest has no network card. It sees this
//! machine's files, and its writes stay in its own memory.
//!
//! `vm [--arm64]` runs the usual selection, and `vm [--arm64] <test binary> [filter]...`
//! another. `HOLDFAST_BIN` names other binaries of the product, built for the guest.

mod guest;
mod kernel;
mod qemu;
mod selection;
mod suite;
mod system;

use std::env;

use anyhow::{Result, ensure};
use holdfast_integration::tools;
use tempfile::TempDir;

use kernel::Kernel;
use suite::Suite;
use system::System;

#[derive(Clone, Copy)]
enum Architecture {
    X86,
    Arm64,
}

fn main() -> Result<()> {
    let mut arguments = env::args().skip(1).peekable();
    let (architecture, selection) = match arguments.next_if_eq("--arm64") {
        Some(_) => (Architecture::Arm64, selection::ARM64),
        None => (Architecture::X86, selection::X86),
    };
    let suites = match arguments.next() {
        Some(name) => Suite::build(architecture, &[(&name, &arguments.collect::<Vec<_>>())])?,
        None => Suite::build(architecture, selection)?,
    };
    let scratch = TempDir::with_prefix_in("vm-", tools::workspace().join("target"))?;
    let (system, machine) = match architecture {
        Architecture::X86 => (System::native(scratch.path())?, qemu::X86),
        Architecture::Arm64 => (System::arm64()?, qemu::ARM64),
    };
    let initramfs = guest::initramfs(scratch.path(), &system, &suites)?;

    let kernel = &system.kernel;
    println!("Booting Linux {}", kernel.release);
    let passed = machine.prints(&kernel.image(), &initramfs, guest::PASSED)?;
    ensure!(passed, "tests failed on Linux {}", kernel.release);
    Ok(())
}

/// Runs a command that must succeed, and returns what it printed.
fn run(command: &mut std::process::Command) -> Result<String> {
    let output = command.stderr(std::process::Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
