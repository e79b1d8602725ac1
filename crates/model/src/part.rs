//! The groups of resources that a DEL removes.

use netfilter::Purpose;

/// A group of resources that is removed as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// It ends with the namespace, so it is never recorded.
    Loopback,
    Leases,
    /// The links, with their addresses, routes and rules.
    Interface,
    Overrides,
    RateLimits,
    PolicyRouting,
    Forwarding,
    Ports,
    FinalResult,
}

impl Part {
    /// Whether its plugin gives the container its addresses, on which the rest of a chain builds.
    pub fn gives_addresses(self) -> bool {
        matches!(self, Self::Leases | Self::Interface)
    }

    /// What later plugins do to an interface, whoever made it. They end with its namespace.
    pub const ADJUSTMENTS: [Self; 3] = [Self::Overrides, Self::RateLimits, Self::PolicyRouting];

    pub fn is_an_adjustment(self) -> bool {
        Self::ADJUSTMENTS.contains(&self)
    }

    /// Whether a list may have its plugin more than once.
    pub fn adds_up(self) -> bool {
        self.is_an_adjustment() || matches!(self, Self::Forwarding | Self::Ports)
    }

    /// All that an attachment's record can hold, in the order in which they are built.
    pub const HELD: [Self; 8] = [
        Self::Leases,
        Self::Interface,
        Self::Overrides,
        Self::RateLimits,
        Self::PolicyRouting,
        Self::Forwarding,
        Self::Ports,
        Self::FinalResult,
    ];

    /// This part, and those that would be left hanging without it.
    pub fn with_dependents(self) -> Vec<Self> {
        match self {
            Self::Interface => Self::HELD.into(),
            Self::Leases => vec![Self::Leases, Self::Forwarding, Self::Ports],
            _ => vec![self],
        }
    }

    /// The kinds of rule that belong to it.
    pub fn purposes(self) -> &'static [Purpose] {
        match self {
            Self::Interface => &[Purpose::Masquerade, Purpose::SourceFilter],
            Self::Forwarding => &[Purpose::Forward],
            Self::Ports => &[Purpose::Ports],
            _ => &[],
        }
    }
}
