//! Ways to run one process of a chain: plainly, against a deadline, or watched for its memory.

use std::fs;
use std::io::{ErrorKind, Write};
use std::process::{Child, Command, Output};
use std::thread;
use std::time::{Duration, Instant};

use holdfast_integration::Call;
use nix::sys::ptrace;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

/// Runs a prepared command on the call's input. It is called inside the host, so the
/// command needs no `pre_exec`, and starts without a copy of this process.
pub trait Runner: FnMut(&Call, Command) -> Output + Send {}

impl<F: FnMut(&Call, Command) -> Output + Send> Runner for F {}

pub fn plainly(call: &Call, mut command: Command) -> Output {
    let mut child = command.spawn().expect("starting a plugin");
    feed(&mut child, call);
    child.wait_with_output().expect("waiting for a plugin")
}

/// Kills the process if it is still running at `deadline`.
pub fn until(deadline: Instant, call: &Call, mut command: Command) -> Output {
    let mut child = command.spawn().expect("starting a plugin");
    feed(&mut child, call);
    while child.try_wait().expect("polling a plugin").is_none() {
        if Instant::now() >= deadline {
            child.kill().expect("stopping a plugin");
        }
        thread::sleep(Duration::from_millis(1));
    }
    child.wait_with_output().expect("waiting for a plugin")
}

/// Also returns the process's peak resident bytes, read as it exits. `wait4` would not do:
/// its figure starts from the size of the parent.
pub fn with_peak_memory(call: &Call, mut command: Command) -> (Output, u64) {
    let mut child = command.spawn().expect("starting a plugin");
    let pid = Pid::from_raw(child.id().cast_signed());
    // It cannot finish before it has its input.
    ptrace::seize(pid, ptrace::Options::PTRACE_O_TRACEEXIT).expect("tracing a plugin");
    feed(&mut child, call);
    while let WaitStatus::Stopped(_, signal) = waitpid(pid, None).expect("a traced plugin") {
        // This fails if another thread has just begun the exit, which the next wait reports.
        let _ = ptrace::cont(pid, signal);
    }
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("a plugin's status");
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = peak.and_then(|peak| peak.split_whitespace().next()?.parse::<u64>().ok());
    ptrace::detach(pid, None).expect("releasing a plugin");
    let output = child.wait_with_output().expect("waiting for a plugin");
    (output, kibibytes.expect("a peak in the status") * 1024)
}

/// Every contender reads all of its input before it prints, so this cannot deadlock.
fn feed(child: &mut Child, call: &Call) {
    let mut stdin = child.stdin.take().expect("a piped stdin");
    if let Err(error) = stdin.write_all(&call.stdin) {
        // VERSION may have been answered without it.
        assert_eq!(error.kind(), ErrorKind::BrokenPipe, "feeding a plugin");
    }
}
