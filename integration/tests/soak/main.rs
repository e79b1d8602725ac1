//! Nothing is taken from the living and nothing stays with the dead, whatever happens at once.
//!
//! A seed gives a [`soak`] of a few [`round`]s. In each, several [`runtime`]s work on the same few
//! [`identity`]s, whose [`lists`] have too few addresses, while an [`operator`] reloads the
//! [`firewall`] and runs the command. Then all is quiet, and an [`audit`] sends real packets. The
//! [`owners`] stay through it all. The host reboots once, and the [`ending`] takes every container away.
//!
//! `HOLDFAST_SEED` is the first seed. `HOLDFAST_SOAK_SECONDS` is shared among the tests, each of
//! which runs at least one seed. A seed fixes the choices but not the timing, so a fault may take
//! several runs to come back.

mod audit;
mod ending;
mod firewall;
mod foreign;
mod history;
mod identity;
mod kill;
mod lists;
mod operator;
mod owners;
mod ports;
mod probe;
#[path = "../hosts/random.rs"]
mod random;
mod round;
mod runtime;
mod soak;
mod steady;
mod watch;

use std::env;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use holdfast_integration::{Backend, Host, on_each_backend};

use audit::Tally;
use soak::{Healer, Soak};

const DEFAULT_SECONDS: u64 = 60;

on_each_backend!(repair_heals_everything, watch_alone_heals_everything);

fn repair_heals_everything(host: Host) {
    run_seeds(host, Healer::Repair);
}

fn watch_alone_heals_everything(host: Host) {
    // Or Nomad's CHECK would do the work of `watch`.
    host.set_env("HOLDFAST_REPAIR", "never");
    run_seeds(host, Healer::Watch);
}

fn run_seeds(mut host: Host, healer: Healer) {
    // The tests take turns, so that the seconds add up to the same on any number of cores.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);

    let tests = Healer::ALL.len() * Backend::ALL.len();
    let seconds = number("HOLDFAST_SOAK_SECONDS").unwrap_or(DEFAULT_SECONDS);
    let end = Instant::now() + Duration::from_secs(seconds) / tests as u32;

    host.outside().serve(firewall::FORBIDDEN.1);
    soak::prepare_boot(&host);
    let mut tally = Tally::default();
    for seed in number("HOLDFAST_SEED").unwrap_or(0).. {
        if let Err(fault) = Soak::new(&mut host, healer, seed).run(&mut tally) {
            panic!("seed {seed}: {fault:#}");
        }
        println!("seed {seed} passed; so far {tally:?}");
        if Instant::now() >= end {
            break;
        }
    }
    // A host on which every ADD found its range full would pass too.
    assert!(tally.containers > 0 && tally.held_ports > 0, "{tally:?}");
}

fn number(variable: &str) -> Option<u64> {
    let parsed = env::var(variable).ok()?.parse();
    Some(parsed.unwrap_or_else(|error| panic!("{variable}: {error}")))
}
