//! A question over the network, and who may answer it.

use std::net::{IpAddr, SocketAddr};
use std::thread;

use anyhow::{Result, ensure};
use holdfast_integration::{HOST_V4, HOST_V6, Node, Protocol};

use crate::ports::Allowed;

pub struct Probe<'a> {
    pub from: &'a Node,
    /// Set where only a socket that is bound to this address has a route.
    pub source: Option<IpAddr>,
    pub to: SocketAddr,
    pub allowed: Allowed,
    pub must_be_masqueraded: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// Enough for a loaded machine, wherever an answer must come.
    Full,
    Brief,
}

/// Sends them over TCP and UDP, all at once, since each that leads nowhere may wait in silence.
pub fn all(probes: &[Probe], patience: Patience) -> Result<()> {
    let faults: Vec<_> = thread::scope(|scope| {
        let send = |probe: &Probe| {
            (Protocol::BOTH.iter()).try_for_each(|&protocol| probe.send(protocol, patience))
        };
        let start = |probe| scope.spawn(move || send(probe));
        let threads: Vec<_> = probes.iter().map(start).collect();
        let outcomes = threads.into_iter().map(|thread| thread.join().unwrap());
        let faults = outcomes.filter_map(Result::err);
        faults.map(|fault| fault.to_string()).collect()
    });
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

impl Probe<'_> {
    /// A fault counts only if it shows twice. Over a long run, a source port is now and then used
    /// again while conntrack remembers where its last flow went.
    pub fn send(&self, protocol: Protocol, patience: Patience) -> Result<()> {
        let once = || self.send_once(protocol, patience);
        once().or_else(|_| once())
    }

    fn send_once(&self, protocol: Protocol, patience: Patience) -> Result<()> {
        let Self {
            from, to, allowed, ..
        } = self;
        let answer = if let Some(source) = self.source {
            from.ask_from(source, protocol, *to)
        } else if allowed.nowhere || patience == Patience::Brief {
            from.ask_briefly(protocol, *to)
        } else {
            from.ask(protocol, *to)
        };
        let question = format!("{protocol:?} from {} to {to}", from.name());
        let server = answer.as_ref().ok().map(|answer| answer.server.as_str());
        ensure!(
            allowed.admits(server),
            "{question} got {answer:?}, against {allowed:?}"
        );
        if self.must_be_masqueraded {
            let peer = answer?.peer;
            ensure!(
                [HOST_V4, HOST_V6].contains(&peer),
                "{question} was not masqueraded"
            );
        }
        Ok(())
    }
}
