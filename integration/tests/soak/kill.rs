//! Runs programs, and sends some of them SIGKILL on the way.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Output};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use holdfast_integration::Call;

use crate::random::Random;

/// How long each kind of run last took. Kills are timed by it, so that they land on a machine of
/// any speed.
static DURATIONS: Mutex<BTreeMap<String, Duration>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
pub enum Fate {
    Finishes,
    /// It is killed this many percent of the way through, unless it is quicker than last time.
    KilledAt(u32),
}

impl Fate {
    pub fn killed(random: &mut Random) -> Self {
        Self::KilledAt(random.below(100) as u32)
    }

    pub fn run_plugin(self, call: &Call) -> Output {
        let mut child = call.command().spawn().expect("running a plugin");
        let mut stdin = child.stdin.take().expect("a piped stdin");
        // A plugin that has ended without reading says why in its output.
        let _ = stdin.write_all(&call.stdin);
        drop(stdin);
        let verb = &call.env[std::ffi::OsStr::new("CNI_COMMAND")];
        self.wait_for(format!("{} {}", call.plugin, verb.display()), child)
    }

    pub fn wait_for(self, kind: String, mut child: Child) -> Output {
        let start = Instant::now();
        if let Self::KilledAt(percent) = self {
            let usual = DURATIONS.lock().unwrap().get(&kind).copied();
            thread::sleep(usual.unwrap_or_default() * percent / 100);
            child.kill().expect("killing a child");
        }
        let output = child.wait_with_output().expect("waiting for a child");
        if let Self::Finishes = self {
            DURATIONS.lock().unwrap().insert(kind, start.elapsed());
        }
        output
    }
}

pub fn was_killed(output: &Output) -> bool {
    output.status.signal() == Some(libc::SIGKILL)
}
