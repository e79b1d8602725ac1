//! What was done and when, for the report of a fault.

use std::fmt::Display;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

pub struct History {
    start: Instant,
    entries: Mutex<Vec<Entry>>,
}

struct Entry {
    start: Duration,
    end: Duration,
    text: String,
}

impl History {
    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            entries: Mutex::default(),
        }
    }

    /// Notes something that the calling thread began at `start`, and has just finished.
    pub fn note(&self, start: Instant, what: impl Display) {
        let thread = thread::current();
        // libtest names a test's own thread by its path, which is long.
        let actor = thread.name().filter(|name| !name.contains("::"));
        self.entries.lock().unwrap().push(Entry {
            start: start - self.start,
            end: self.start.elapsed(),
            text: format!("{:<9} {what}", actor.unwrap_or_default()),
        });
    }

    /// The entries by their start. Each has its end too, to show which overlapped.
    pub fn listing(&self) -> String {
        let mut entries = self.entries.lock().unwrap();
        entries.sort_by_key(|entry| entry.start);
        let line = |Entry { start, end, text }: &Entry| {
            let [start, end] = [start, end].map(Duration::as_secs_f64);
            format!("{start:7.3} {end:7.3} {text}\n")
        };
        entries.iter().map(line).collect()
    }
}
