//! `dhcp daemon`

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cni::{CniResult, Code, Error, Invocation, Result, Target};
use kernel::MountNamespace;
use listenfd::ListenFd;
use nix::sys::signal::{SigSet, Signal};

use crate::flags::USAGE;
use crate::keeper::Keeper;
use crate::rpc::{Method, Request, Server};
use crate::{Flags, Leases};

/// What the daemon needs to know of the host, which it asks once it sees the host's files.
pub struct Host {
    pub state_directory: PathBuf,
    /// The ADDs with this IPAM plugin that may still stand, newest first, each with its result.
    pub calls: Vec<(Invocation, Target, CniResult)>,
}

pub fn run(
    arguments: impl Iterator<Item = String>,
    look_at_host: fn() -> Result<Host>,
) -> ExitCode {
    let outcome = match Flags::read(arguments) {
        Ok(Some(flags)) => serve(flags, look_at_host),
        Ok(None) => writeln!(io::stdout(), "{USAGE}").map_err(failed_to("print the usage")),
        Err(mistake) => {
            cni::warn(format_args!("{mistake}\n{USAGE}"));
            return ExitCode::from(2);
        }
    };
    outcome
        .map_err(cni::warn)
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn failed_to(action: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Error {
    move |error| Code::IO_FAILURE.because(format_args!("cannot {action}: {error}"))
}

fn below(prefix: &Path, path: &Path) -> PathBuf {
    prefix.join(path.strip_prefix("/").unwrap_or(path))
}

/// Until a signal comes. The leases stay as they are, for the next daemon.
fn serve(flags: Flags, look_at_host: fn() -> Result<Host>) -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals
        .thread_block()
        .map_err(io::Error::from)
        .map_err(failed_to("block signals"))?;
    let mut own_files = Vec::from_iter(flags.pid_file.clone());
    let passed = ListenFd::from_env().take_unix_listener(0);
    let listener = match passed.map_err(failed_to("take systemd's socket"))? {
        Some(listener) => listener,
        None => {
            let path = below(&flags.host_prefix, &flags.socket);
            own_files.push(path.clone());
            listen(&path).map_err(failed_to(format!("listen at {path:?}")))?
        }
    };
    if let Some(path) = &flags.pid_file {
        fs::write(path, process::id().to_string()).map_err(failed_to(format!("write {path:?}")))?;
    }
    // This thread stays among the files that it has made.
    let work = move || {
        let Err(error) = accept(&listener, flags, look_at_host);
        cni::warn(error);
        process::exit(1)
    };
    thread::Builder::new()
        .spawn(work)
        .map_err(failed_to("start a thread"))?;
    signals
        .wait()
        .map_err(io::Error::from)
        .map_err(failed_to("wait for a signal"))?;
    own_files.iter().try_for_each(|path| {
        journal::if_present(fs::remove_file(path))
            .map(drop)
            .map_err(failed_to(format!("remove {path:?}")))
    })
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    if UnixStream::connect(path).is_ok() {
        return Err(io::Error::other("another daemon does: stop it first"));
    }
    // A daemon that is killed leaves its socket.
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path.parent().unwrap_or(path))?;
    UnixListener::bind(path)
}

/// The reference's DaemonSets mount the host's `/proc`, and not its journals. Through that the daemon joins the
/// host's mounts. Returns where the host's files then are.
fn join_host(prefix: &Path) -> PathBuf {
    let join = || MountNamespace::open(&prefix.join("proc/1/ns/mnt"))?.enter();
    if prefix != Path::new("/")
        && let Err(error) = join()
    {
        cni::warn(format_args!(
            "{error}: the leases outlast this daemon only if the journals' directory is mounted below {prefix:?}"
        ));
        return prefix.into();
    }
    "/".into()
}

fn accept(
    listener: &UnixListener,
    flags: Flags,
    look_at_host: fn() -> Result<Host>,
) -> Result<std::convert::Infallible> {
    let (prefix, host) = (join_host(&flags.host_prefix), look_at_host()?);
    let journals = Leases::below(&below(&prefix, &host.state_directory));
    let keeper = Keeper::start(flags, prefix, journals)?;
    for (call, target, result) in &host.calls {
        keeper
            .take_over(call, target, result)
            .unwrap_or_else(cni::warn);
    }
    loop {
        let keeper = keeper.clone();
        let serving = listener.accept().and_then(|(stream, _)| {
            let converse = move || {
                converse(&keeper, stream)
                    .map_err(failed_to("serve a call"))
                    .unwrap_or_else(cni::warn)
            };
            thread::Builder::new().spawn(converse)
        });
        // As when it has run out of descriptors. The leases have to be renewed regardless.
        if let Err(error) = serving {
            cni::warn(failed_to("take a call")(error));
            thread::sleep(Duration::from_secs(1));
        }
    }
}

fn converse(keeper: &Arc<Keeper>, stream: UnixStream) -> io::Result<()> {
    let mut server = Server::greet(stream)?;
    while let Some(request) = server.next_request()? {
        let outcome = answer(keeper, &request, &|| server.is_awaited());
        server.answer(&request, outcome)?;
    }
    Ok(())
}

fn answer(
    keeper: &Arc<Keeper>,
    request: &Request,
    is_wanted: &dyn Fn() -> bool,
) -> Result<Option<CniResult>> {
    let (config, target) = request.call()?;
    let key = target.id.key();
    match request.method {
        Some(Method::Allocate) => {
            let call = Invocation {
                args: target.args.0.clone(),
                ..Invocation::new(&config, &config.get("ipam").get("type"), &config.document)?
            };
            return keeper
                .allocate(&call, &target, config.previous()?.as_ref(), is_wanted)
                .map(Some);
        }
        Some(Method::Release) => keeper.release(&key),
        Some(Method::HandBack) => {
            if let Some(lease) = keeper.lease(&key) {
                keeper.keep(crate::survey::without_lifetime(lease, &keeper.prefix)?)?;
            }
        }
        None => return Err(Code::OTHER.because("the DHCP daemon has no such method")),
    }
    Ok(None)
}
