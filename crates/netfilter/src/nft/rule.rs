//! A rule as what it does. Programs encode one rule in different ways, so this is the form in
//! which rules are written down and compared.

use std::net::{IpAddr, SocketAddr};

use ipnetwork::IpNetwork;
use kernel::{Family, address_from, octets};

use super::Set;

/// Something that a rule can read from a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Source(Family),
    Destination(Family),
    Protocol,
    DestinationPort,
    /// Any bytes from the transport header on. A rule that is read back never has this.
    Transport {
        offset: u8,
        length: u8,
    },
    SourceMac,
    InputIndex,
    InputType,
    InputName,
    OutputName,
    OutputIndex,
    Mark,
    /// Local, unicast and so on, by the routing table.
    SourceType,
    DestinationType,
    FlowState,
    FlowStatus,
    FlowLabels,
}

impl Field {
    /// In bytes.
    pub fn length(self) -> usize {
        match self {
            Self::Source(family) | Self::Destination(family) => family.pick(4, 16),
            Self::Protocol => 1,
            Self::DestinationPort | Self::InputType => 2,
            Self::Transport { length, .. } => length.into(),
            Self::SourceMac => 6,
            Self::InputName | Self::OutputName | Self::FlowLabels => 16,
            Self::InputIndex
            | Self::OutputIndex
            | Self::Mark
            | Self::SourceType
            | Self::DestinationType
            | Self::FlowState
            | Self::FlowStatus => 4,
        }
    }
}

/// Whether some bits of a field have a value. Both are as long as the field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Match {
    pub field: Field,
    pub mask: Vec<u8>,
    pub value: Vec<u8>,
    pub negated: bool,
}

impl Match {
    /// A short value, such as a link's name, is padded with zeros.
    pub fn equal(field: Field, value: &[u8]) -> Self {
        let mut value = value.to_vec();
        value.resize(field.length(), 0);
        Self {
            field,
            mask: vec![0xff; field.length()],
            value,
            negated: false,
        }
    }

    pub fn within(field: Field, subnet: IpNetwork) -> Self {
        Self {
            mask: octets(subnet.mask()),
            ..Self::equal(field, &octets(subnet.network()))
        }
    }

    pub fn has_any(field: Field, bits: &[u8]) -> Self {
        Self {
            mask: bits.into(),
            ..!Self::equal(field, &[])
        }
    }

    /// `field` is the type of the source or of the destination.
    pub fn is_local(field: Field) -> Self {
        Self::equal(field, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    pub fn is_exact(&self) -> bool {
        self.mask.iter().all(|&byte| byte == 0xff)
    }

    /// The subnet that an address is compared with.
    pub fn subnet(&self) -> Option<IpNetwork> {
        IpNetwork::with_netmask(address_from(&self.value)?, address_from(&self.mask)?).ok()
    }
}

impl std::ops::Not for Match {
    type Output = Self;

    fn not(self) -> Self {
        Self {
            negated: !self.negated,
            ..self
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// A match or a target of iptables, which nftables runs for iptables-nft.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extension {
    pub name: String,
    pub revision: u32,
    /// Its C structure.
    pub info: Vec<u8>,
}

/// What one phrase of the `nft` language does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Match(Match),
    Lookup {
        key: Vec<Field>,
        set: String,
        negated: bool,
    },
    /// Gives the verdict that a map has for the key.
    Dispatch {
        key: Vec<Field>,
        map: String,
    },
    /// Sends the flow to the address and the port that two maps have for the key.
    Dnat {
        family: Family,
        key: Vec<Field>,
        addresses: String,
        ports: String,
    },
    DnatTo(IpAddr, u16),
    Masquerade,
    LabelFlow(Vec<u8>),
    /// Sets these bits of the packet's mark.
    SetMark(u32),
    /// Lets this many packets a second go on to the next step.
    Limit(u32),
    /// Has the kernel report each rule that the packet meets from here on.
    Trace,
    ExtensionMatch(Extension),
    ExtensionTarget(Extension),
    /// It changes nothing, and is left out of a rule that is read back.
    Count,
    Verdict(Verdict),
    /// An expression, by its name, that none of our rules has.
    Other(String),
}

#[derive(Clone, Debug, Default)]
pub struct Rule {
    /// For whoever reads the ruleset. It has no part in what the rule does.
    pub comment: String,
    pub steps: Vec<Step>,
}

impl Rule {
    pub fn new(comment: impl Into<String>) -> Self {
        Self {
            comment: comment.into(),
            steps: Vec::new(),
        }
    }

    pub fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    pub fn when(self, test: Match) -> Self {
        self.then(Step::Match(test))
    }

    pub fn if_listed(self, key: &[Field], set: Set) -> Self {
        self.then(Step::Lookup {
            key: key.into(),
            set: set.name.into(),
            negated: false,
        })
    }

    pub fn unless_listed(self, key: &[Field], set: Set) -> Self {
        self.then(Step::Lookup {
            key: key.into(),
            set: set.name.into(),
            negated: true,
        })
    }

    pub fn dispatch(self, key: &[Field], map: Set) -> Self {
        self.then(Step::Dispatch {
            key: key.into(),
            map: map.name.into(),
        })
    }

    pub fn verdict(self, verdict: Verdict) -> Self {
        self.then(Step::Verdict(verdict))
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(Verdict::Jump(chain.into()))
    }

    /// The chain that it jumps or goes to.
    pub fn target(&self) -> Option<&str> {
        match self.steps.last()? {
            Step::Verdict(Verdict::Jump(chain) | Verdict::Goto(chain)) => Some(chain),
            _ => None,
        }
    }

    /// The value that the rule requires a field to have.
    pub fn requires(&self, field: Field) -> Option<&[u8]> {
        self.steps.iter().find_map(|step| match step {
            Step::Match(test) if test.field == field && test.is_exact() && !test.negated => {
                Some(test.value.as_slice())
            }
            _ => None,
        })
    }

    /// The one address that it sends flows to.
    pub fn dnat_address(&self) -> Option<IpAddr> {
        self.dnat_target().map(|target| target.ip())
    }

    pub fn dnat_target(&self) -> Option<SocketAddr> {
        self.steps.iter().find_map(|step| match *step {
            Step::DnatTo(address, port) => Some((address, port).into()),
            _ => None,
        })
    }
}
