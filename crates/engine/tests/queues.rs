//! The limit on a wait for a lock is on one holder's turn, not on the whole queue.

use std::thread;
use std::time::Duration;

use ipam::LeaseDirectory;
use journal::Locks;

const LIMIT: Duration = Duration::from_secs(2);

/// Each turn takes a tenth of the limit, and all of them twice the limit.
fn take_turns<Guard>(lock: impl Fn() -> Guard + Sync) {
    deadline::set_limit(Some(LIMIT));
    thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| {
                let _held = lock();
                thread::sleep(LIMIT / 10);
            });
        }
    });
}

#[test]
fn everyone_in_a_long_queue_gets_a_numbered_lock() {
    let directory = tempfile::tempdir().unwrap();
    let locks = Locks::new(&directory.path().join("run"), directory.path());
    take_turns(|| locks.acquire(7, || "seven".into()).unwrap());
}

#[test]
fn everyone_in_a_long_queue_gets_a_lease_directory() {
    let directory = tempfile::tempdir().unwrap();
    let leases = LeaseDirectory::new(&directory.path().join("nomad"));
    take_turns(|| leases.lock().unwrap());
}
