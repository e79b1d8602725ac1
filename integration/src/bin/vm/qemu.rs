//! Debian's QEMU, unpacked.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use holdfast_integration::tools::Package;

/// The tag under which the guest finds this machine's files, read-only.
pub const SHARE: &str = "machine";

/// An emulated computer.
pub struct Machine {
    qemu: Package,
    program: &'static str,
    options: &'static [&'static str],
    console: &'static str,
}

pub const X86: Machine = Machine {
    qemu: Package::debian(
        &[
            "qemu-system-x86",
            "qemu-system-common",
            "qemu-system-data",
            "seabios",
        ],
        &["qemu-system-x86_64"],
    )
    .never_from_path(),
    program: "qemu-system-x86_64",
    options: &[],
    console: "ttyS0",
};

/// A Raspberry Pi 4's processor, which has nothing beyond the first arm64 instruction set.
pub const ARM64: Machine = Machine {
    qemu: Package::debian(
        &["qemu-system-arm", "qemu-system-common"],
        &["qemu-system-aarch64"],
    )
    .never_from_path(),
    program: "qemu-system-aarch64",
    options: &["-machine", "virt", "-cpu", "cortex-a72"],
    console: "ttyAMA0",
};

/// With `norandmaps`, code that was translated for one run of a program serves the next.
const COMMAND_LINE: &str = "quiet loglevel=3 panic=-1 mitigations=off cryptomgr.notests norandmaps";

/// A guest that prints nothing for this long has hung.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

impl Machine {
    /// Boots a guest, relays its console until it stops, and tells whether it printed `wanted`.
    pub fn prints(&self, kernel: &Path, initramfs: &Path, wanted: &str) -> Result<bool> {
        relay(self.boot(kernel, initramfs)?, wanted)
    }

    fn boot(&self, kernel: &Path, initramfs: &Path) -> Result<Child> {
        let root = self.qemu.unpack()?;
        let modules = root.join(format!("usr/lib/{}-linux-gnu/qemu", env::consts::ARCH));
        let share = format!(
            "local,path=/,mount_tag={SHARE},security_model=none,readonly=on,multidevs=remap"
        );
        let command_line = format!("console={} {COMMAND_LINE}", self.console);
        let mut command = self.qemu.get()?.command(self.program);
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(root.join(firmware));
        }
        command
            .env("QEMU_MODULE_DIR", modules)
            .args(self.options)
            .args(["-accel", "tcg", "-m", "2048", "-smp", "2", "-no-reboot"])
            .args(["-nodefaults", "-nic", "none", "-display", "none"])
            .args(["-serial", "stdio", "-virtfs", &share])
            .args(["-append", &command_line, "-kernel"])
            .arg(kernel)
            .arg("-initrd")
            .arg(initramfs)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("starting QEMU")
    }
}

fn relay(mut guest: Child, wanted: &str) -> Result<bool> {
    let console = BufReader::new(guest.stdout.take().context("QEMU has no output")?);
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || console.split(b'\n').try_for_each(|line| sender.send(line)));
    let mut printed = false;
    loop {
        match lines.recv_timeout(LONGEST_SILENCE) {
            Ok(line) => {
                let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
                println!("{line}");
                printed |= line == wanted;
            }
            Err(RecvTimeoutError::Disconnected) => {
                guest.wait()?;
                return Ok(printed);
            }
            Err(RecvTimeoutError::Timeout) => {
                guest.kill()?;
                guest.wait()?;
                bail!("the guest has hung");
            }
        }
    }
}
