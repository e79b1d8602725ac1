//! Real packets: servers that say who they are and whom they see, and their clients.

mod client;
mod sctp;
mod server;

use std::net::IpAddr;
use std::time::Duration;

pub use client::Connection;
pub(crate) use server::Server;

/// How long a packet that should arrive may take on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long to listen for a packet that should not arrive.
const SILENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The name of the node that answered.
    pub server: String,
    /// The client's address as that node saw it.
    pub peer: IpAddr,
}

impl Answer {
    fn to_line(&self) -> String {
        format!("{} {}\n", self.server, self.peer)
    }

    fn from_line(line: &[u8]) -> std::io::Result<Self> {
        let line = String::from_utf8_lossy(line);
        let parse = || {
            let (server, peer) = line.trim_end().rsplit_once(' ')?;
            let (server, peer) = (server.to_owned(), peer.parse().ok()?);
            Some(Self { server, peer })
        };
        parse().ok_or_else(|| std::io::Error::other(format!("not an answer: {line:?}")))
    }
}
