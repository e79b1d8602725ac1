//! The machine as a whole: its boot, its clock and its processors.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::{During, Result};

pub fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let text = fs::read_to_string(PATH).during(|| format!("read {PATH}"))?;
    Ok(text
        .chars()
        .filter(|&c| c.is_ascii_alphanumeric() || c == '-')
        .collect())
}

/// Empty where the system has none.
pub fn id() -> Result<String> {
    const PATH: &str = "/etc/machine-id";
    let text = fs::read_to_string(PATH).unless(&[libc::ENOENT]);
    Ok(text
        .during(|| format!("read {PATH}"))?
        .unwrap_or_default()
        .trim()
        .into())
}

/// Whether the kernel is this release of Linux, such as `[6, 12]`, or a later one.
pub(crate) fn runs_at_least(release: [u32; 2]) -> bool {
    let system = rustix::system::uname();
    let text = system.release().to_string_lossy();
    let numbers = text
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|word| word.parse::<u32>().ok());
    numbers.ge(release)
}

/// The time since boot. Unlike the wall clock, it never jumps.
pub fn uptime() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_BOOTTIME)
        .during(|| "read the uptime".into())?
        .into())
}

/// Whether this process is in the machine's first PID namespace, whose number the kernel fixes.
pub fn sees_every_process() -> bool {
    const PROC_PID_INIT_INO: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid").is_ok_and(|file| file.ino() == PROC_PID_INIT_INO)
}

/// Whether a child that outlives this process is sure to be reaped. In a container, PID 1 may be the
/// runtime, which waits only for its own children.
pub(crate) fn reaps_orphans() -> bool {
    const INITS: [&str; 6] = [
        "systemd",
        "init",
        "tini",
        "docker-init",
        "dumb-init",
        "catatonit",
    ];
    let is_an_init = |name: String| INITS.contains(&name.trim_end());
    (sees_every_process() && std::os::unix::process::parent_id() != 1)
        || fs::read_to_string("/proc/1/comm").is_ok_and(is_an_init) && has_own_procfs()
}

/// Whether `/proc` numbers processes as this one's PID namespace does.
fn has_own_procfs() -> bool {
    fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*std::process::id().to_string())
}

/// Returns once every processor has finished with the packet that it is working on.
pub fn await_packets_under_way() {
    // It waits for an RCU grace period. A kernel with `nohz_full` refuses, and gets time instead.
    if membarrier(MembarrierCommand::Global).is_err() {
        std::thread::sleep(Duration::from_millis(20));
    }
}
