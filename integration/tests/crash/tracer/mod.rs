//! Runs an unmodified plugin, and stops it and its descendants before each system call that
//! matters. A seccomp filter picks the calls, so all others run at full speed.

mod netlink;
mod syscall;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ExitStatus, Output};
use std::{env, thread};

use holdfast_integration::Call;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

pub use netlink::DumpSpoiler;
pub use syscall::Syscall;

/// What becomes of a system call that is about to be made.
pub enum Verdict {
    Run,
    /// Runs it, and shows the observer what it returned.
    RunAndReport,
    /// Sends SIGKILL to the plugin and all that it started. The call is never made.
    Kill,
}

/// The thread that makes a call stays stopped for as long as its observer takes.
pub trait Observer {
    /// Calls to stop at, besides those that may change something.
    const ALSO_WATCHES: &[i64] = &[];

    fn before(&mut self, syscall: &Syscall) -> Verdict;

    fn after(&mut self, _syscall: &Syscall) {}
}

impl<F: FnMut(&Syscall) -> Verdict> Observer for F {
    fn before(&mut self, syscall: &Syscall) -> Verdict {
        self(syscall)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syncs {
    Honoured,
    /// Every sync reports success and does nothing, as if the product made none.
    Ignored,
}

/// Runs a plugin until it and all of its descendants have ended. Call it from inside the host.
#[expect(clippy::zombie_processes, reason = "`Tree` reaps it")]
pub fn trace<O: Observer>(call: &Call, syncs: Syncs, observer: &mut O) -> Output {
    let mut child = spawn(call, syncs, O::ALSO_WATCHES);
    let plugin = Pid::from_raw(child.id().cast_signed());
    let mut stdin = child.stdin.take().unwrap();
    let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
    thread::scope(|scope| {
        scope.spawn(move || drop(stdin.write_all(&call.stdin)));
        let stdout = scope.spawn(|| read_all(stdout));
        let stderr = scope.spawn(|| read_all(stderr));
        Output {
            status: Tree::adopt(plugin).follow(observer),
            stdout: stdout.join().unwrap(),
            stderr: stderr.join().unwrap(),
        }
    })
}

fn read_all(mut pipe: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    pipe.read_to_end(&mut bytes).unwrap();
    bytes
}

#[allow(unsafe_code)]
fn spawn(call: &Call, syncs: Syncs, also_watched: &[i64]) -> Child {
    let watched = syscall::watched().chain(also_watched.iter().copied());
    let mut filters = vec![filter(watched, SeccompAction::Trace(0))];
    if syncs == Syncs::Ignored {
        filters.push(filter(syscall::SYNCS, SeccompAction::Errno(0)));
    }
    let submit = move || {
        ptrace::traceme()?;
        let mut filters = filters.iter();
        let applied = filters.try_for_each(|filter| seccompiler::apply_filter(filter));
        applied.map_err(|_| io::Error::last_os_error())
    };
    let mut command = call.command();
    // SAFETY: `submit` only makes system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(submit) };
    command.spawn().expect("starting a traced plugin")
}

fn filter(numbers: impl IntoIterator<Item = i64>, action: SeccompAction) -> BpfProgram {
    let rules = numbers.into_iter().map(|n| (n, Vec::new())).collect();
    let architecture = env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, architecture);
    filter.unwrap().try_into().unwrap()
}

/// A plugin's threads, and those of its descendants.
struct Tree {
    plugin: Pid,
    /// Not yet reaped, so none of these IDs can belong to anything else.
    threads: BTreeSet<Pid>,
    /// Each thread's latest call among those that are watched.
    latest: BTreeMap<Pid, Syscall>,
    is_doomed: bool,
}

impl Tree {
    /// Tests run side by side, so each thread waits for its own tracees only.
    const OWN: WaitPidFlag = WaitPidFlag::__WALL.union(WaitPidFlag::__WNOTHREAD);

    fn adopt(plugin: Pid) -> Self {
        let at_exec = waitpid(plugin, Some(Self::OWN));
        assert_eq!(at_exec, Ok(WaitStatus::Stopped(plugin, Signal::SIGTRAP)));
        let options = Options::PTRACE_O_EXITKILL
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEEXEC
            | Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_TRACESECCOMP
            | Options::PTRACE_O_TRACESYSGOOD
            | Options::PTRACE_O_TRACEVFORK;
        ptrace::setoptions(plugin, options).unwrap();
        resumed(ptrace::cont(plugin, None));
        Self {
            plugin,
            threads: BTreeSet::from([plugin]),
            latest: BTreeMap::new(),
            is_doomed: false,
        }
    }

    fn follow(mut self, observer: &mut impl Observer) -> ExitStatus {
        let mut status = None;
        loop {
            let (thread, raw_status) = match waitpid(None, Some(Self::OWN)) {
                Err(Errno::ECHILD) => return status.expect("the plugin's exit"),
                Err(Errno::EINTR) => continue,
                Ok(WaitStatus::Exited(thread, code)) => (thread, code << 8),
                Ok(WaitStatus::Signaled(thread, signal, _)) => (thread, signal as i32),
                stop => {
                    self.attend(stop.unwrap(), observer);
                    continue;
                }
            };
            self.threads.remove(&thread);
            if thread == self.plugin {
                status = Some(ExitStatus::from_raw(raw_status));
            }
        }
    }

    fn attend(&mut self, stop: WaitStatus, observer: &mut impl Observer) {
        let thread = stop.pid().unwrap();
        let is_new = self.threads.insert(thread);
        if self.is_doomed {
            return resumed(kill(thread, Signal::SIGKILL));
        }
        let mut pending = None;
        match stop {
            WaitStatus::PtraceEvent(_, _, libc::PTRACE_EVENT_SECCOMP) => {
                if let Some(syscall) = self.new_call_of(thread) {
                    match observer.before(&syscall) {
                        Verdict::Run => {}
                        Verdict::RunAndReport => return resumed(ptrace::syscall(thread, None)),
                        Verdict::Kill => return self.kill_all(),
                    }
                }
            }
            WaitStatus::PtraceSyscall(_) => observer.after(&self.latest[&thread]),
            // The kernel greets each new tracee with a SIGSTOP that is meant for us.
            WaitStatus::Stopped(_, signal) if !is_new => pending = Some(signal),
            _ => {}
        }
        resumed(ptrace::cont(thread, pending));
    }

    /// None if the observer has seen it already.
    fn new_call_of(&mut self, thread: Pid) -> Option<Syscall> {
        let syscall = Syscall::of(thread)?;
        let last = self.latest.insert(thread, syscall.clone());
        let is_new = last.is_none_or(|last| !syscall.restarts(&last));
        is_new.then_some(syscall)
    }

    fn kill_all(&mut self) {
        self.is_doomed = true;
        for &thread in &self.threads {
            resumed(kill(thread, Signal::SIGKILL));
        }
    }
}

impl Drop for Tree {
    /// After an observer's panic, stopped tracees would hold their pipes open for ever.
    fn drop(&mut self) {
        self.kill_all();
        while let Ok(status) = waitpid(None, Some(Self::OWN)) {
            if let WaitStatus::Stopped(newcomer, _) = status {
                resumed(kill(newcomer, Signal::SIGKILL));
            }
        }
    }
}

/// A stopped thread can die at any time, as when another one ends their process.
fn resumed(outcome: nix::Result<()>) {
    assert!(matches!(outcome, Ok(()) | Err(Errno::ESRCH)), "{outcome:?}");
}
