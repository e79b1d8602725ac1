//! A UDP client that never pauses, and so never gets a new entry in conntrack by itself.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Result, ensure};
use holdfast_integration::{HOST_V4, Host};

use crate::ports::{self, Allowed, Claim};

pub struct Steady(Vec<UdpSocket>);

impl Steady {
    pub fn start(host: &Host) -> Self {
        let connect = |to| {
            let socket = host
                .outside()
                .enter(|| UdpSocket::bind("0.0.0.0:0"))
                .unwrap();
            socket.connect(to).unwrap();
            socket
        };
        Self(
            ports::endpoints()
                .filter(|to| to.ip() == HOST_V4)
                .map(connect)
                .collect(),
        )
    }

    pub fn send(&self) {
        // The refusal of an earlier datagram fails this one.
        self.0.iter().for_each(|socket| drop(socket.send(b"\n")));
    }

    /// Each flow leads where a new one would.
    pub fn audit(&self, claims: &[Claim]) -> Result<()> {
        for socket in &self.0 {
            let to = socket.peer_addr()?;
            let allowed = Allowed::holders(claims, to);
            let patience = Duration::from_millis(if allowed.nowhere { 100 } else { 3000 });
            // An answer from before the quiet may still have been on its way.
            let answers = (0..2)
                .map(|_| ask(socket, patience))
                .find(|one| allowed.admits(one.as_deref()));
            ensure!(
                answers.is_some(),
                "the steady flow to {to} got {:?}, against {allowed:?}",
                ask(socket, patience)
            );
        }
        Ok(())
    }
}

/// The name of the server that answers.
fn ask(socket: &UdpSocket, patience: Duration) -> Option<String> {
    let mut answer = [0; 256];
    socket.set_nonblocking(true).unwrap();
    while !socket
        .recv(&mut answer)
        .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    {}
    socket.set_nonblocking(false).unwrap();
    socket.set_read_timeout(Some(patience)).unwrap();
    let length = socket
        .send(b"\n")
        .and_then(|_| socket.recv(&mut answer))
        .ok()?;
    String::from_utf8_lossy(&answer[..length])
        .split(' ')
        .next()
        .map(String::from)
}
