//! Traffic that goes on while something is done to the host.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{panic, thread};

use holdfast_integration::*;

/// Leaves the processor to the plugins. The probes take turns, so that one is always sending.
const PAUSE: Duration = Duration::from_millis(5);

/// TCP hides a short gap by sending again, so most rounds use UDP.
const ROUNDS: [Protocol; 4] = [Protocol::Udp, Protocol::Udp, Protocol::Udp, Protocol::Tcp];

/// One thing that must be true at every moment.
pub enum Probe<'a> {
    /// New flows from the node reach the named server.
    Reaches(&'a Node, SocketAddr, &'a str),
    /// The same for the outside, which must see the host's address.
    IsMasqueraded(&'a Node, SocketAddr),
    IsRefused(&'a Node, SocketAddr),
    StaysOpen(&'a Connection),
}

impl Probe<'_> {
    pub fn assert_holds(&self) {
        for protocol in Protocol::BOTH {
            self.assert_holds_over(protocol);
        }
    }

    fn assert_holds_over(&self, protocol: Protocol) {
        let ask = |client: &Node, to: SocketAddr| {
            let answer = client.ask(protocol, to);
            answer
                .unwrap_or_else(|error| panic!("{} to {to}, {protocol:?}: {error}", client.name()))
        };
        match *self {
            Self::Reaches(client, to, server) => assert_eq!(ask(client, to).server, server),
            Self::IsMasqueraded(client, to) => {
                let seen = ask(client, to).peer;
                assert!([HOST_V4, HOST_V6].contains(&seen), "the outside saw {seen}");
            }
            Self::IsRefused(client, to) => {
                // Only TCP is refused without a wait.
                let answer = client.ask_briefly(Protocol::Tcp, to);
                assert!(answer.is_err(), "{} reached {to}", client.name());
            }
            Self::StaysOpen(connection) => {
                connection.ask().expect("an answer on an open connection");
            }
        }
    }

    fn repeat_until(&self, is_done: &AtomicBool) {
        for protocol in ROUNDS.into_iter().cycle() {
            self.assert_holds_over(protocol);
            if is_done.load(Ordering::Relaxed) {
                break;
            }
            thread::sleep(PAUSE);
        }
        self.assert_holds();
    }
}

/// Does `work` while each probe is repeated on a thread of its own, and once more afterwards.
pub fn while_probing<T>(probes: &[Probe], work: impl FnOnce() -> T) -> T {
    // Several tests' probes together would leave their plugins no processor.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for probe in probes {
            scope.spawn(|| probe.repeat_until(&is_done));
            thread::sleep(PAUSE.div_f64(probes.len() as f64));
        }
        // The scope waits for the probes, so they must be stopped even if the work fails.
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(work));
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}
