//! Bounded waits. A plugin that hangs stalls its runtime, so every wait ends.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

/// In seconds. Zero leaves each kind of wait its own.
static LIMIT: AtomicU64 = AtomicU64::new(0);

/// How many times the limit a call may wait in a queue that moves.
const LIMITS_IN_A_QUEUE: u32 = 10;

/// Sets both limits for the whole process, or with `None` returns to the usual ones.
pub fn set_limit(limit: Option<Duration>) {
    LIMIT.store(limit.unwrap_or_default().as_secs(), Ordering::Relaxed);
}

/// How long to wait for a lock.
pub fn for_locks() -> Duration {
    configured_or(30)
}

/// How long another program may run.
pub fn for_programs() -> Duration {
    configured_or(60)
}

fn configured_or(usual: u64) -> Duration {
    Duration::from_secs(match LIMIT.load(Ordering::Relaxed) {
        0 => usual,
        seconds => seconds,
    })
}

/// Runs a blocking call and gives up on it after `limit`, with
/// [`io::ErrorKind::TimedOut`]. A result that comes later is dropped.
pub fn within<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let end = Instant::now() + limit;
    until(|| end, call)
}

/// Runs `take`, which blocks until it has a lock in the file at `path`. A crowd is no stuck
/// holder, so the limit starts anew whenever another waiter gets its turn.
pub fn queue_for_lock<T: Send + 'static>(
    path: &Path,
    take: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let last_turn = || path.metadata().and_then(|file| file.modified()).ok();
    let (start, limit) = (Instant::now(), for_locks());
    let (mut seen, mut moved) = (last_turn(), start);
    let end = || {
        let turn = last_turn();
        if turn != seen {
            (seen, moved) = (turn, Instant::now());
        }
        (moved + limit).min(start + limit * LIMITS_IN_A_QUEUE)
    };
    let lock = until(end, take)?;
    // Where this fails, as on a read-only disk, the others only give up sooner.
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
    Ok(lock)
}

/// As [`within`], with an end that may move. It is asked for every second.
fn until<T: Send + 'static>(
    mut end: impl FnMut() -> Instant,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let start = Instant::now();
    let (running, ended) = mpsc::channel::<()>();
    let worker = thread::Builder::new().spawn(move || {
        let _running = running;
        call()
    })?;
    while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
        if end() <= Instant::now() {
            let waited = format!("gave up after {} s", start.elapsed().as_secs());
            return Err(io::Error::new(io::ErrorKind::TimedOut, waited));
        }
    }
    worker
        .join()
        .unwrap_or_else(|_| Err(io::Error::other("the waiting thread died")))
}

/// Paces the attempts at something that may take a while.
pub struct Backoff {
    end: Instant,
    pause: Duration,
}

impl Backoff {
    pub fn new(limit: Duration) -> Self {
        Self {
            end: Instant::now() + limit,
            pause: Duration::from_micros(100),
        }
    }

    /// Sleeps before the next attempt. Returns false once the time is up.
    pub fn pause(&mut self) -> bool {
        let left = self.end.saturating_duration_since(Instant::now());
        // The clock's low digits keep two processes from retrying in step.
        let jitter = self.pause * (left.subsec_micros() % 8) / 16;
        thread::sleep(left.min(self.pause + jitter));
        self.pause = (self.pause * 3 / 2).min(Duration::from_millis(25));
        !left.is_zero()
    }
}

/// Asks `ready` until it says yes. Returns false if `limit` passes first.
pub fn poll<E>(limit: Duration, mut ready: impl FnMut() -> Result<bool, E>) -> Result<bool, E> {
    let mut backoff = Backoff::new(limit);
    while !ready()? {
        if !backoff.pause() {
            return Ok(false);
        }
    }
    Ok(true)
}
