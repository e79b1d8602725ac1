//! A thread for work that must not hold up the healing.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{REST_FACTOR, SHORTEST_REST};

const LONGEST_REST: Duration = Duration::from_mins(2);

/// It works on the latest thing that it was sent, and then rests in proportion.
pub struct Worker<T>(Arc<Inbox<T>>);

struct Inbox<T> {
    latest: Mutex<Option<T>>,
    arrival: Condvar,
}

impl<T: Send + 'static> Worker<T> {
    /// `work` may hand a job back, to do it again after the rest.
    pub fn start(
        name: &str,
        mut work: impl FnMut(T) -> Option<T> + Send + 'static,
    ) -> Result<Self> {
        let inbox = Arc::new(Inbox {
            latest: Mutex::new(None),
            arrival: Condvar::new(),
        });
        let worker = Self(inbox.clone());
        spawn(name, move || {
            let mut unfinished = None;
            loop {
                let job = inbox.take_or(unfinished);
                let start = Instant::now();
                unfinished = work(job);
                thread::sleep((start.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST));
            }
        })?;
        Ok(worker)
    }

    /// Never waits for the work.
    pub fn send(&self, job: T) {
        *self.0.latest.lock().unwrap_or_else(PoisonError::into_inner) = Some(job);
        self.0.arrival.notify_one();
    }
}

impl<T> Inbox<T> {
    fn take_or(&self, mut unfinished: Option<T>) -> T {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            if let Some(job) = latest.take().or(unfinished.take()) {
                return job;
            }
            latest = self
                .arrival
                .wait(latest)
                .unwrap_or_else(PoisonError::into_inner);
        }
    }
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>> {
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    spawned.with_context(|| format!("cannot start the {name} thread"))
}
