//! Stands between Nomad and a Consul that is too old for some of its fields, and leaves those out.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use holdfast_integration::{LOCALHOST, Node};
use serde_json::Value;

pub const PORT: u16 = 8501;
const CONSUL: u16 = 8500;

/// It serves until the test ends.
pub fn start(node: &Node) {
    // Threads keep the network namespace of the one that started them.
    node.enter(|| {
        let listener = TcpListener::bind((LOCALHOST, PORT)).unwrap();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                // Either side may be killed at any moment, and Nomad then asks again.
                thread::spawn(move || serve(&client).ok());
            }
        });
    });
}

fn serve(mut client: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let (mut head, mut length) = (String::new(), 0);
    for line in reader.by_ref().lines() {
        let line = line?;
        match line.split_once(": ") {
            Some(("Content-Length", bytes)) => length = bytes.parse().unwrap(),
            Some(("Accept-Encoding", _)) => {}
            _ if line.is_empty() => break,
            _ => head += &(line.replace("HTTP/1.1", "HTTP/1.0") + "\r\n"),
        }
    }
    let mut body = io::read_to_string(reader.take(length))?;
    loop {
        let mut consul = TcpStream::connect((LOCALHOST, CONSUL))?;
        write!(consul, "{head}Content-Length: {}\r\n\r\n{body}", body.len())?;
        let reply = io::read_to_string(consul)?;
        let unknown = reply
            .split_once("unknown field \"")
            .and_then(|(_, rest)| rest.split_once('"'));
        let (Some((field, _)), Ok(mut document)) = (unknown, serde_json::from_str(&body)) else {
            return client.write_all(reply.as_bytes());
        };
        assert!(remove(&mut document, field), "no {field} in {body}");
        body = document.to_string();
    }
}

/// Returns whether it was anywhere.
fn remove(document: &mut Value, field: &str) -> bool {
    let (was_here, inner): (_, Vec<_>) = match document {
        Value::Object(members) => (
            members.remove(field).is_some(),
            members.values_mut().collect(),
        ),
        Value::Array(items) => (false, items.iter_mut().collect()),
        _ => return false,
    };
    inner
        .into_iter()
        .fold(was_here, |found, one| remove(one, field) || found)
}
