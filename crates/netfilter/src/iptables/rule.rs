//! A rule of iptables as what it does.

use std::net::{IpAddr, SocketAddr};

use ipnetwork::IpNetwork;
use kernel::Family;

use crate::{HostPort, Protocol};

pub(super) const MULTIPORT_LIMIT: usize = 15;

/// What a rule can ask of a packet, in the order in which `iptables-save` prints it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Test {
    Source(IpNetwork),
    Destination(IpNetwork),
    Input(String),
    Output(String),
    Protocol(Protocol),
    Port(u16),
    /// At most [`MULTIPORT_LIMIT`].
    Ports(Vec<u16>),
    /// The packet is of an established flow, or related to one.
    Established,
    /// Its flow's destination has been changed by DNAT.
    Redirected,
    FromHost,
    ToHost,
    /// The packet's mark has all of these bits.
    Mark(u32),
    /// Conditions as they were configured, or a match that none of our rules has.
    Other(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Match {
    pub test: Test,
    pub negated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    None,
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
    Masquerade,
    Dnat(SocketAddr),
    /// Sets these bits of the packet's mark.
    Mark(u32),
    /// One that none of our rules has, with its options.
    Other(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub chain: String,
    /// Sorted, so that rules which do the same are equal.
    matches: Vec<Match>,
    pub comment: String,
    pub target: Target,
}

impl Rule {
    pub fn new(chain: &str) -> Self {
        Self {
            chain: chain.into(),
            matches: Vec::new(),
            comment: String::new(),
            target: Target::None,
        }
    }

    pub(super) fn with(mut self, test: Test, negated: bool) -> Self {
        let test = match test {
            // iptables leaves out what matches everything.
            Test::Source(network) | Test::Destination(network)
                if network.prefix() == 0 && !negated =>
            {
                return self;
            }
            Test::Source(network) => Test::Source(kernel::subnet_of(network)),
            Test::Destination(network) => Test::Destination(kernel::subnet_of(network)),
            other => other,
        };
        self.matches.push(Match { test, negated });
        self.matches.sort_unstable();
        self
    }

    pub fn when(self, test: Test) -> Self {
        self.with(test, false)
    }

    pub fn unless(self, test: Test) -> Self {
        self.with(test, true)
    }

    pub fn commented(self, comment: impl Into<String>) -> Self {
        Self {
            comment: comment.into(),
            ..self
        }
    }

    pub fn then(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Whether it drops or rejects.
    pub(super) fn refuses(&self) -> bool {
        match &self.target {
            Target::Drop => true,
            Target::Jump(name) => name == "REJECT",
            Target::Other(words) => words.get(1).is_some_and(|name| name == "REJECT"),
            _ => false,
        }
    }

    pub fn jump(self, chain: &str) -> Self {
        self.then(Target::Jump(chain.into()))
    }

    /// Those that iptables has built in, and those that need a module. The reference's comment
    /// lies between the two, and `iptables -C` minds the order.
    pub(super) fn basic_and_extended_matches(&self) -> (&[Match], &[Match]) {
        let is_basic = |one: &Match| one.test < Test::Port(0);
        self.matches
            .split_at(self.matches.partition_point(is_basic))
    }

    /// The tests that a packet must pass, leaving out those that it must fail.
    pub fn tests(&self) -> impl Iterator<Item = &Test> {
        let positive = self.matches.iter().filter(|one| !one.negated);
        positive.map(|one| &one.test)
    }

    /// The chain that it jumps to.
    pub fn jumps_to(&self) -> Option<&str> {
        match &self.target {
            Target::Jump(chain) => Some(chain),
            _ => None,
        }
    }

    pub fn protocol(&self) -> Option<Protocol> {
        self.tests().find_map(|test| match test {
            Test::Protocol(protocol) => Some(*protocol),
            _ => None,
        })
    }

    /// The container that the rule is about: where a DNAT leads, or else a single address that it
    /// matches.
    pub fn subject(&self) -> Option<IpAddr> {
        if let Target::Dnat(to) = self.target {
            return Some(to.ip());
        }
        self.tests().find_map(|test| match *test {
            Test::Source(network) | Test::Destination(network) => {
                (network == network.ip().into()).then_some(network.ip())
            }
            _ => None,
        })
    }

    /// The host port that the rule matches.
    pub fn host_port(&self, family: Family) -> Option<HostPort> {
        let (mut address, mut port) = (family.everything().ip(), None);
        for test in self.tests() {
            match test {
                Test::Destination(network) => address = network.ip(),
                Test::Port(number) => port = Some(*number),
                _ => {}
            }
        }
        Some(HostPort {
            protocol: self.protocol()?,
            port: port?,
            address,
        })
    }

    /// The ports that a jump lets in, each as a wildcard.
    pub fn listed_ports(&self, family: Family) -> impl Iterator<Item = HostPort> {
        let lists = self.tests().filter_map(|test| match test {
            Test::Ports(ports) => Some(ports),
            _ => None,
        });
        lists.flatten().filter_map(move |&port| {
            Some(HostPort {
                protocol: self.protocol()?,
                port,
                address: family.everything().ip(),
            })
        })
    }

    /// Whether both do the same. Releases of the reference differ in their comments.
    pub fn acts_like(&self, other: &Self) -> bool {
        self.target == other.target && self.matches == other.matches
    }

    pub fn is_unconditional(&self) -> bool {
        self.matches.is_empty()
    }

    pub fn has_conditions(&self) -> bool {
        self.tests().any(|test| matches!(test, Test::Other(_)))
    }

    /// Whether `listed` could be this rule, after iptables has reworded its conditions.
    pub fn may_be_listed_as(&self, listed: &Self) -> bool {
        if !self.has_conditions() {
            return self == listed;
        }
        let mut ours = self
            .matches
            .iter()
            .filter(|one| !matches!(one.test, Test::Other(_)));
        (&self.chain, &self.comment, &self.target)
            == (&listed.chain, &listed.comment, &listed.target)
            && ours.all(|one| listed.matches.contains(one))
    }
}
