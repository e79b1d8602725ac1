//! Waiting for a condition rather than for a time.

use std::time::{Duration, Instant};

const DEADLINE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Polls until there is a value, and panics if that takes half a minute.
#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(1), LONGEST_PAUSE));
    }
}

/// Polls until the condition holds, and panics if that takes half a minute.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}
