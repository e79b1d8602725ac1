//! Running another program, for a bounded time.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::Instant;
use std::{env, fs, thread};

use deadline::Backoff;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::{During, Result, sys};

/// A name as one word of a shell command, for advice that an operator may paste.
pub fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/_.-=".contains(c);
    if word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Finds a program on `PATH`, or where a service's short `PATH` may not reach.
pub fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let fallback = ["/usr/local/sbin", "/usr/sbin", "/sbin"].map(PathBuf::from);
    find_in(
        env::split_paths(&path)
            .filter(|directory| directory.is_absolute())
            .chain(fallback),
        name,
    )
}

pub fn find_in(directories: impl IntoIterator<Item = PathBuf>, name: &str) -> Option<PathBuf> {
    let runnable = |path: &Path| {
        fs::metadata(path)
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    directories
        .into_iter()
        .map(|directory| directory.join(name))
        .find(|path| runnable(path))
}

/// Runs `command` with `input` to its end. It is killed if it overruns or prints more than
/// `output_limit` bytes, and if we die, so that it cannot act behind the back of a retry.
pub fn run(command: &mut Command, input: &[u8], output_limit: usize) -> Result<Output> {
    supervise(command, input, output_limit).during(|| format!("run {:?}", command.get_program()))
}

fn supervise(command: &mut Command, input: &[u8], output_limit: usize) -> io::Result<Output> {
    // SELinux lets a confined program use its caller's pipes, but not its files.
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    sys::die_with_parent(command);
    let mut child = command.spawn()?;
    converse(&mut child, input, output_limit).map_err(|error| {
        match killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL) {
            Ok(()) | Err(nix::Error::ESRCH) => {
                // `watch` must not gather zombies, and no caller may wait for one that cannot die.
                let _ = thread::Builder::new().spawn(move || child.wait());
                error
            }
            Err(errno) => io::Error::new(
                error.kind(),
                format!("{error}, and cannot kill it: {errno}"),
            ),
        }
    })
}

/// Feeds and drains the child's pipes until it exits. A daemon that it has started may keep them
/// open, so their end is not waited for.
fn converse(child: &mut Child, mut input: &[u8], output_limit: usize) -> io::Result<Output> {
    const LOOK_FOR_EXIT_MS: u8 = 20;
    let (limit, start) = (deadline::for_programs(), Instant::now());
    let mut stdin = Pipe::new(child.stdin.take())?;
    let mut outputs = [
        Pipe::new(child.stdout.take())?,
        Pipe::new(child.stderr.take())?,
    ];
    let mut backoff = Backoff::new(limit);
    loop {
        let status = child.try_wait()?;
        outputs
            .iter_mut()
            .try_for_each(|pipe| pipe.drain(output_limit))?;
        if let Some(status) = status {
            let [stdout, stderr] = outputs.map(|pipe| pipe.received);
            return Ok(Output {
                status,
                stdout,
                stderr,
            });
        }
        if start.elapsed() >= limit {
            let waited = format!("gave up after {} s", limit.as_secs());
            return Err(io::Error::new(io::ErrorKind::TimedOut, waited));
        }
        stdin.feed(&mut input)?;
        let readable = outputs
            .iter()
            .filter_map(|pipe| pipe.watch(PollFlags::POLLIN));
        let mut open: Vec<_> = readable.chain(stdin.watch(PollFlags::POLLOUT)).collect();
        if open.is_empty() {
            backoff.pause();
        } else if let Err(errno) = poll(&mut open, LOOK_FOR_EXIT_MS)
            && errno != nix::Error::EINTR
        {
            return Err(errno.into());
        }
    }
}

/// Our end of a pipe to a child. It never blocks, and is closed once it has nothing more to carry.
struct Pipe {
    end: Option<File>,
    received: Vec<u8>,
}

impl Pipe {
    fn new(end: Option<impl Into<OwnedFd>>) -> io::Result<Self> {
        let end = end.map(|end| File::from(end.into()));
        if let Some(end) = &end {
            fcntl(end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        let received = Vec::new();
        Ok(Self { end, received })
    }

    fn watch(&self, events: PollFlags) -> Option<PollFd<'_>> {
        Some(PollFd::new(self.end.as_ref()?.as_fd(), events))
    }

    fn feed(&mut self, input: &mut &[u8]) -> io::Result<()> {
        let Some(end) = &mut self.end else {
            return Ok(());
        };
        match end.write(input) {
            Ok(sent) => *input = input.get(sent..).unwrap_or_default(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // It may refuse its input without reading all of it.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => *input = &[],
            Err(error) => return Err(error),
        }
        if input.is_empty() {
            self.end = None;
        }
        Ok(())
    }

    fn drain(&mut self, limit: usize) -> io::Result<()> {
        let Some(end) = &mut self.end else {
            return Ok(());
        };
        let room = (limit + 1).saturating_sub(self.received.len());
        match end.take(room as u64).read_to_end(&mut self.received) {
            Ok(_) if self.received.len() > limit => {
                let excess = format!("it printed more than the limit of {} MiB", limit >> 20);
                return Err(io::Error::other(excess));
            }
            Ok(_) => self.end = None,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(script: &str, input: &[u8]) -> Output {
        run(Command::new("/bin/sh").args(["-c", script]), input, 1 << 20).unwrap()
    }

    #[test]
    fn input_and_output_may_each_be_larger_than_a_pipe() {
        let input = vec![b'x'; 1 << 20];
        let output = sh("head -c 200000 /dev/zero >&2; cat", &input);
        assert_eq!((output.stdout, output.stderr.len()), (input, 200_000));
    }

    #[test]
    fn a_quoted_name_is_one_word_and_runs_nothing() {
        for name in ["eth0.7", "b$(exit)", "it's", "`a`;b", "*"] {
            let output = sh(&format!("printf '[%s]' {}", quoted(name)), b"");
            assert_eq!(output.stdout, format!("[{name}]").as_bytes());
        }
    }

    #[test]
    fn a_program_may_leave_its_input_unread() {
        assert_eq!(sh("exit 3", &vec![0; 1 << 20]).status.code(), Some(3));
    }

    #[test]
    fn a_daemon_that_keeps_the_pipes_is_not_waited_for() {
        let output = sh("sleep 600 & echo $!", b"");
        let daemon = String::from_utf8(output.stdout)
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        nix::sys::signal::kill(Pid::from_raw(daemon), Signal::SIGKILL).unwrap();
    }
}
