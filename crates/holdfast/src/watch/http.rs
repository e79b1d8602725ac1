//! Serving `/metrics`. A client gets text that is already there, so it cannot cause any work on the
//! host, and can hold only one of a few threads.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

use super::worker::spawn;
use crate::output::Recurring;

/// One more takes the place of the oldest, so idle clients cannot lock a scraper out.
const CLIENTS: usize = 16;
const HEAD_LIMIT: u64 = 16 << 10;
/// For each read and write.
const PATIENCE: Duration = Duration::from_secs(10);
/// The address may not be up yet, or still be another program's.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Server {
    /// `None` until the first metrics have been gathered.
    page: Arc<Mutex<Option<Arc<str>>>>,
}

struct Client {
    /// Its thread owns it, so it closes as soon as that ends.
    stream: Weak<TcpStream>,
    thread: JoinHandle<()>,
}

impl Client {
    fn dismiss(self) {
        // Either fails only if the client has gone already.
        if let Some(stream) = self.stream.upgrade() {
            let _ = stream.shutdown(Shutdown::Both);
        }
        let _ = self.thread.join();
    }
}

impl Server {
    pub fn start(address: SocketAddr) -> Result<Self> {
        let server = Self::default();
        let serving = server.clone();
        spawn("http", move || serving.serve(address))?;
        Ok(server)
    }

    pub fn publish(&self, text: &str) {
        *self.page.lock().unwrap_or_else(PoisonError::into_inner) = Some(text.into());
    }

    fn serve(&self, address: SocketAddr) {
        let listener = persist(address, || Ok(TcpListener::bind(address)?));
        let mut clients = VecDeque::new();
        loop {
            let client = persist(address, || self.admit(listener.accept()?.0));
            clients.retain(|client: &Client| !client.thread.is_finished());
            clients.push_back(client);
            let excess = clients.len().saturating_sub(CLIENTS);
            clients.drain(..excess).for_each(Client::dismiss);
        }
    }

    fn admit(&self, stream: TcpStream) -> Result<Client> {
        let (stream, server) = (Arc::new(stream), self.clone());
        Ok(Client {
            stream: Arc::downgrade(&stream),
            // A client's failures are its own, and telling of them would let it fill the log.
            thread: spawn("http client", move || drop(server.answer(&stream)))?,
        })
    }

    fn answer(&self, mut stream: &TcpStream) -> io::Result<()> {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let request = request_line(stream)?;
        let page = self
            .page
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        stream.write_all(response(&request, page.as_deref()).as_bytes())
    }
}

/// Tries until it works.
fn persist<T>(address: SocketAddr, mut attempt: impl FnMut() -> Result<T>) -> T {
    let mut failure = Recurring::default();
    loop {
        let outcome = attempt().with_context(|| format!("cannot serve the metrics on {address}"));
        if let Some(value) = failure.report(outcome) {
            return value;
        }
        thread::sleep(RETRY);
    }
}

/// Reads the whole head, since closing with input unread would reset the connection.
fn request_line(stream: impl Read) -> io::Result<String> {
    let mut lines = BufReader::new(stream.take(HEAD_LIMIT)).split(b'\n');
    let mut next = || {
        lines
            .next()
            .unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
    };
    let first = next()?;
    while !next()?.trim_ascii().is_empty() {}
    Ok(String::from_utf8_lossy(&first).into_owned())
}

fn response(request: &str, page: Option<&str>) -> String {
    let mut words = request.split([' ', '?']);
    let (method, path) = (words.next(), words.next());
    let (status, body) = match (method, path, page) {
        (Some("GET" | "HEAD"), Some("/metrics"), Some(page)) => ("200 OK", page),
        (Some("GET" | "HEAD"), Some("/metrics"), None) => (
            "503 Service Unavailable",
            "The metrics have not been gathered yet.\n",
        ),
        (Some("GET" | "HEAD"), ..) => ("404 Not Found", "See /metrics.\n"),
        _ => ("501 Not Implemented", "Use GET.\n"),
    };
    let length = body.len();
    let body = if method == Some("HEAD") { "" } else { body };
    format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {length}\r\nConnection: close\r\n\r\n{body}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_for_the_metrics_gets_them() {
        let answer = |request, page| {
            let response = response(request, page);
            let status = response.split(' ').nth(1).unwrap().to_owned();
            (status, response.ends_with("up 1\n"))
        };
        for (request, status, has_page) in [
            ("GET /metrics HTTP/1.1", "200", true),
            ("GET /metrics?a=b HTTP/1.0", "200", true),
            ("HEAD /metrics HTTP/1.1", "200", false),
            ("GET /metrics/x HTTP/1.1", "404", false),
            ("POST /metrics HTTP/1.1", "501", false),
            ("", "501", false),
        ] {
            assert_eq!(answer(request, Some("up 1\n")), (status.into(), has_page));
        }
        assert_eq!(answer("GET /metrics HTTP/1.1", None).0, "503");
    }

    #[test]
    fn a_head_must_end_and_within_the_limit() {
        let head = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n";
        assert_eq!(request_line(&head[..]).unwrap(), "GET / HTTP/1.1\r");
        assert!(request_line(&head[..20]).is_err());
        assert!(request_line(io::repeat(b'x')).is_err());
    }
}
