//! The one question that we put to Docker: where is an allocation's pause container now?

use std::collections::HashSet;
use std::env;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use socket2::{Domain, SockAddr, Socket, Type};

/// Short, since `watch` heals nothing else meanwhile.
const PATIENCE: Duration = Duration::from_millis(500);
const REPLY_LIMIT: usize = 16 << 20;

/// After so many questions about one container each, one list says which others are worth asking about.
const SINGLE_QUESTIONS: usize = 4;
const PAUSE_PREFIX: &str = "nomad_init_";

/// Docker's local API, for one round of questions.
pub struct Docker {
    /// `None` if Docker is on another machine, or has already failed to answer.
    socket: Option<PathBuf>,
    asked: usize,
    /// The allocations whose pause containers run, once they have been listed.
    running: Option<HashSet<String>>,
    pub failure: Option<anyhow::Error>,
}

impl Docker {
    pub fn local() -> Self {
        let socket = match env::var("DOCKER_HOST") {
            Ok(address) if !address.is_empty() => address.strip_prefix("unix://").map(Into::into),
            _ => Some("/var/run/docker.sock".into()),
        };
        Self {
            socket,
            asked: 0,
            running: None,
            failure: None,
        }
    }

    /// The path of the network namespace of the allocation's pause container, if that is running.
    pub fn namespace_of(&mut self, allocation: &str) -> Option<String> {
        // It came from a caller, and goes into a request.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        if !allocation.chars().all(is_plain) {
            return None;
        }
        if self.asked == SINGLE_QUESTIONS {
            // The filter is {"name":["nomad_init_"]}.
            let path =
                format!("/containers/json?filters=%7B%22name%22%3A%5B%22{PAUSE_PREFIX}%22%5D%7D");
            self.running = self.ask(&path, allocations_in);
        }
        if self
            .running
            .as_ref()
            .is_some_and(|running| !running.contains(allocation))
        {
            return None;
        }
        self.ask(
            &format!("/containers/{PAUSE_PREFIX}{allocation}/json"),
            namespace_in,
        )?
    }

    fn ask<T>(&mut self, path: &str, read: fn(&Value) -> Result<T>) -> Option<T> {
        self.asked += 1;
        let socket = self.socket.take()?;
        let answer = match exchange(
            &socket,
            &format!("GET {path} HTTP/1.0\r\nHost: docker\r\n\r\n"),
        ) {
            Err(error) if is_not_running(&error) => return None,
            Err(error) => Err(error.into()),
            Ok(reply) => body_of(&reply).and_then(|body| body.as_ref().map(read).transpose()),
        };
        match answer {
            Ok(answer) => {
                self.socket = Some(socket);
                answer
            }
            Err(error) => {
                self.failure = Some(error.context(format!("cannot ask Docker at {socket:?}")));
                None
            }
        }
    }
}

fn is_not_running(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused
    )
}

/// In HTTP/1.0 a reply has no chunks, and ends with the connection.
fn exchange(path: &Path, request: &str) -> io::Result<String> {
    let end = Instant::now() + PATIENCE;
    let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // Set first, it also bounds the wait for a listener whose queue is full.
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(&SockAddr::unix(path)?)?;
    socket.write_all(request.as_bytes())?;
    let (mut reply, mut piece) = (Vec::new(), [0; 8192]);
    while Instant::now() < end {
        match socket.read(&mut piece) {
            Ok(0) => return Ok(String::from_utf8_lossy(&reply).into_owned()),
            Ok(_) if reply.len() > REPLY_LIMIT => {
                return Err(io::Error::other("its reply is too long"));
            }
            Ok(length) => reply.extend(piece.iter().take(length)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) => return Err(error),
        }
    }
    Err(ErrorKind::TimedOut.into())
}

/// `None` if there is no such thing.
fn body_of(reply: &str) -> Result<Option<Value>> {
    let (head, body) = reply
        .split_once("\r\n\r\n")
        .context("its reply is not HTTP")?;
    match head.split_whitespace().nth(1).unwrap_or_default() {
        "200" => {}
        "404" => return Ok(None),
        status => bail!("it answered with the status {status}"),
    }
    serde_json::from_str(body)
        .map(Some)
        .context("its reply is not JSON")
}

fn allocations_in(list: &Value) -> Result<HashSet<String>> {
    let containers = list.as_array().context("its reply is no list")?;
    let names = containers
        .iter()
        .filter_map(|one| one.get("Names")?.as_array())
        .flatten();
    let allocation = |name: &Value| {
        Some(
            name.as_str()?
                .strip_prefix('/')?
                .strip_prefix(PAUSE_PREFIX)?
                .into(),
        )
    };
    Ok(names.filter_map(allocation).collect())
}

fn namespace_in(container: &Value) -> Result<Option<String>> {
    ensure!(container.is_object(), "its reply describes no container");
    let is_running = container.pointer("/State/Running") == Some(&Value::Bool(true));
    let path = container
        .pointer("/NetworkSettings/SandboxKey")
        .and_then(Value::as_str);
    Ok(path
        .filter(|path| is_running && !path.is_empty())
        .map(String::from))
}
