//! A rule of a chain: where it is kept, and what it is about.

use std::net::IpAddr;

use cni::Key;
use kernel::Family;

use super::{Rule, Target, Test};
use crate::nft::ListedRule;
use crate::{HostPort, Owner, Protocol};

/// Where a rule is kept, and so how to delete it.
#[derive(Clone, PartialEq)]
pub(super) enum Site {
    /// Not in the kernel yet.
    New,
    Handle(u64),
    /// The line of `iptables-save`.
    Line(String),
}

#[derive(Clone)]
pub(super) struct Entry {
    pub rule: Rule,
    pub site: Site,
}

impl Entry {
    pub fn listed(chain: &str, listed: ListedRule, family: Family) -> Self {
        Self {
            rule: Rule::from_steps(chain, listed.rule, family),
            site: Site::Handle(listed.handle),
        }
    }

    pub fn handle(&self) -> Option<u64> {
        match self.site {
            Site::Handle(handle) => Some(handle),
            Site::New | Site::Line(_) => None,
        }
    }
}

/// Something that a rule is about.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// Its [`Rule::subject`].
    Address(IpAddr),
    JumpTo(String),
    /// A jump lists this port, or a goto has it.
    Port(Protocol, u16),
    /// A jump lists none, as in the oldest releases of portmap.
    AnyPort,
    /// Its comment starts with the key of one of this container's interfaces on one network.
    Container(String),
}

impl Topic {
    pub fn container(key: &Key) -> Self {
        Self::Container(key.reference_digest().into())
    }

    /// Those of the jumps that may let in one of `ports`, on any address.
    pub fn ports<'p>(ports: impl IntoIterator<Item = &'p HostPort>) -> Vec<Self> {
        let listed = (ports.into_iter()).map(|port| Self::Port(port.protocol, port.port));
        listed.chain([Self::AnyPort]).collect()
    }

    /// One that every rule which acts like `rule` is about.
    pub(super) fn of_action(rule: &Rule) -> Option<Self> {
        let jump = rule.jumps_to().map(|chain| Self::JumpTo(chain.into()));
        jump.or(rule.subject().map(Self::Address))
    }

    pub(super) fn all_of(rule: &Rule) -> Vec<Self> {
        let mut topics = Vec::from_iter(rule.subject().map(Self::Address));
        topics.extend(Owner::named_in(&rule.comment).as_ref().map(Self::container));
        if let Some(chain) = rule.jumps_to() {
            topics.push(Self::JumpTo(chain.into()));
            let ports = rule.tests().find_map(|test| match test {
                Test::Ports(ports) => Some(ports),
                _ => None,
            });
            match rule.protocol().zip(ports) {
                Some((protocol, ports)) => {
                    topics.extend(ports.iter().map(|&port| Self::Port(protocol, port)));
                }
                None => topics.push(Self::AnyPort),
            }
        }
        if let (Target::Goto(_), Some(protocol)) = (&rule.target, rule.protocol()) {
            topics.extend(rule.tests().filter_map(|test| match *test {
                Test::Port(port) => Some(Self::Port(protocol, port)),
                _ => None,
            }));
        }
        topics
    }
}
