//! The runtimes, and what a throwaway host lacks to run them.

mod cgroup;
pub mod consul;
pub mod containerd;
pub mod docker;
pub mod job;
pub mod kubernetes;
pub mod machine;
pub mod nomad;
pub mod podman;
mod relay;
pub mod system;
pub mod workload;

use std::time::{Duration, Instant};

use anyhow::Result;

/// Runtimes back off for many seconds at a time, and more so on a loaded machine.
const DEADLINE: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_millis(200);

/// Tries until an attempt succeeds, and panics with the last error at the deadline.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if start.elapsed() > DEADLINE => {
                panic!("gave up waiting for {what}: {error:#}")
            }
            Err(_) => std::thread::sleep(PAUSE),
        }
    }
}
