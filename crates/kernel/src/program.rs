//! Running another program, for a bounded time.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::{During, Result, sys};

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

/// Runs `command` with `input` to its end. It is killed if it overruns, and
/// if we die, so that it cannot act behind the back of a retry.
pub fn run(command: &mut Command, input: &[u8]) -> Result<Output> {
    supervise(command, input).during(|| format!("run {:?}", command.get_program()))
}

fn supervise(command: &mut Command, input: &[u8]) -> io::Result<Output> {
    // Files in memory cannot fill up as pipes do, and nobody can hold them open against us.
    let scratch = || memfd_create(c"holdfast", MFdFlags::MFD_CLOEXEC).map(File::from);
    let (mut stdin, stdout, stderr) = (scratch()?, scratch()?, scratch()?);
    stdin.write_all(input)?;
    stdin.rewind()?;
    command
        .stdin(stdin)
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .process_group(0);
    sys::die_with_parent(command);

    let mut child = command.spawn()?;
    let group = Pid::from_raw(child.id().cast_signed());
    match deadline::within(deadline::for_programs(), move || child.wait()) {
        Ok(status) => Ok(Output {
            status,
            stdout: contents(stdout)?,
            stderr: contents(stderr)?,
        }),
        Err(error) => match killpg(group, Signal::SIGKILL) {
            Ok(()) | Err(nix::Error::ESRCH) => Err(error),
            Err(errno) => Err(io::Error::new(
                error.kind(),
                format!("{error}, and cannot kill it: {errno}"),
            )),
        },
    }
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
