//! The one question that we put to Docker: where is an allocation's pause container now?

use std::env;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use socket2::{Domain, SockAddr, Socket, Type};

/// Short, since `watch` heals nothing else meanwhile.
const PATIENCE: Duration = Duration::from_millis(500);
const REPLY_LIMIT: usize = 1 << 20;

/// Docker's local API, for one round of questions.
pub struct Docker {
    /// `None` if Docker is on another machine, or has already failed to answer.
    socket: Option<PathBuf>,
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
            failure: None,
        }
    }

    /// The path of the network namespace of the allocation's pause container, if that is running.
    pub fn namespace_of(&mut self, allocation: &str) -> Option<String> {
        // It came from a caller, and goes into a request.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        let socket = self
            .socket
            .as_ref()
            .filter(|_| allocation.chars().all(is_plain))?;
        let request = format!(
            "GET /containers/nomad_init_{allocation}/json HTTP/1.0\r\nHost: docker\r\n\r\n"
        );
        let answer = match exchange(socket, &request) {
            Err(error) if is_not_running(&error) => Ok(None),
            reply => reply
                .map_err(Into::into)
                .and_then(|reply| namespace_in(&reply)),
        };
        answer.unwrap_or_else(|error| {
            let socket = self.socket.take().unwrap_or_default();
            self.failure = Some(error.context(format!("cannot ask Docker at {socket:?}")));
            None
        })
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

fn namespace_in(reply: &str) -> Result<Option<String>> {
    let (head, body) = reply
        .split_once("\r\n\r\n")
        .context("its reply is not HTTP")?;
    match head.split_whitespace().nth(1).unwrap_or_default() {
        "200" => {}
        "404" => return Ok(None),
        status => bail!("it answered with the status {status}"),
    }
    let container: Value = serde_json::from_str(body).context("its reply is not JSON")?;
    ensure!(container.is_object(), "its reply describes no container");
    let is_running = container.pointer("/State/Running") == Some(&Value::Bool(true));
    let path = container
        .pointer("/NetworkSettings/SandboxKey")
        .and_then(Value::as_str);
    Ok(path
        .filter(|path| is_running && !path.is_empty())
        .map(String::from))
}
