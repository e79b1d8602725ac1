//! Which boot this is, and how far into it we are.

use std::fs;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use crate::{During, Result};

pub fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let text = fs::read_to_string(PATH).during(|| format!("read {PATH}"))?;
    Ok(text
        .chars()
        .filter(|&c| c.is_ascii_alphanumeric() || c == '-')
        .collect())
}

/// The time since boot. Unlike the wall clock, it never jumps.
pub fn uptime() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_BOOTTIME)
        .during(|| "read the uptime".into())?
        .into())
}
