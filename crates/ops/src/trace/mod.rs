//! Following single packets through a namespace's firewall, by the kernel's own reports.
//!
//! A [`Tracer`] has a table that asks for those reports. The table belongs to its socket, so the
//! kernel removes it however the process ends. It has a chain at each end of each hook. These
//! [`Checkpoint`]s show how far a packet came also where nothing reports, as in iptables-legacy.

mod describe;
mod event;
mod rules;

use std::net::SocketAddr;

use crate::probe::Token;
use kernel::netlink::{Socket, Subscription};
use kernel::{Family, Mac, Transport};

use netfilter::nft::{self, Batch, Position, Rule, Table};
use netfilter::{Error, Result};

pub use describe::{Action, Description, Syntax, describe};
pub use event::{Checkpoint, Edge, Event, Hook, Outcome, Packet, Place, Site};
pub use rules::Fence;

pub struct Tracer {
    _owner: Socket,
    reports: Subscription,
    table: Table,
    events: Vec<Event>,
    has_gaps: bool,
}

/// Another program may be tracing all of a busy host's packets.
const MOST_EVENTS: usize = 100_000;

impl Tracer {
    /// Traces a probe and its answer in the namespace that this thread is in, and keeps the probe
    /// within `fence`.
    pub fn of_probe(family: Family, token: Token, fence: &Fence) -> Result<Self> {
        Self::start(family, |checkpoint| {
            rules::for_probe(checkpoint, token, fence)
        })
    }

    /// Traces new clients of a local port, and the answers from `server`. It stops no packet.
    pub fn of_clients(transport: Transport, port: SocketAddr, server: SocketAddr) -> Result<Self> {
        Self::start(Family::of(server.ip()), |checkpoint| {
            rules::for_clients(checkpoint, transport, port, server)
        })
    }

    fn start(family: Family, rules_at: impl Fn(Checkpoint) -> Vec<Rule>) -> Result<Self> {
        let reports = Subscription::netfilter(libc::NFNLGRP_NFTRACE.cast_unsigned())?;
        let name = format!("holdfast_why_{}", Mac::random()).replace(':', "");
        let table = Table::Ip(family, name.leak());
        let mut batch = Batch::default();
        batch.add_owned_table(table);
        for checkpoint in Checkpoint::all() {
            let hook = nft::Hook::filter(checkpoint.hook as i32, checkpoint.edge.priority());
            let chain = checkpoint.chain();
            batch.add_chain(table, &chain, Some(hook));
            for rule in rules_at(checkpoint) {
                batch.add_rule(table, &chain, &rule, Position::Last);
            }
        }
        let owner = Socket::netfilter()?;
        match batch.commit(&owner) {
            Err(Error::Unsupported(cause)) => return Err(Error::NoTracing(cause)),
            Err(Error::Kernel(cause)) if cause.is(&[libc::EINVAL]) => {
                return Err(Error::NoTracing(cause));
            }
            outcome => outcome?,
        };
        Ok(Self {
            _owner: owner,
            reports,
            table,
            events: Vec::new(),
            has_gaps: false,
        })
    }

    /// All that has been reported so far, about any traced packet.
    pub fn events(&mut self) -> Result<&[Event]> {
        self.reports.drain(|payload| match payload {
            Some(payload) if self.events.len() < MOST_EVENTS => {
                self.events.extend(Event::read(payload, self.table.name()));
            }
            _ => self.has_gaps = true,
        })?;
        Ok(&self.events)
    }

    /// Whether some reports were lost, so that a packet's silence proves nothing.
    pub fn has_gaps(&self) -> bool {
        self.has_gaps
    }
}
