//! The things that are observed, compared and changed one at a time.

use kernel::Family;
use netfilter::Purpose;

use crate::{LinkId, Part};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Leases,
    Link(LinkId),
    Addresses(LinkId),
    Routes(LinkId),
    IpForwarding(Family),
    Overrides,
    RateLimits,
    PolicyRouting,
    Rules(Purpose),
    /// The alternative names by which the kernel shows that the attachment lives.
    Tag,
    /// That the container is where the chain left it, and has the result's addresses.
    FinalResult,
    /// What another plugin has made.
    Delegate,
}

impl Resource {
    pub fn link(&self) -> Option<&LinkId> {
        match self {
            Self::Link(link) | Self::Addresses(link) | Self::Routes(link) => Some(link),
            _ => None,
        }
    }

    pub fn part(&self) -> Part {
        match self {
            Self::Leases => Part::Leases,
            Self::Overrides => Part::Overrides,
            Self::RateLimits => Part::RateLimits,
            Self::PolicyRouting => Part::PolicyRouting,
            Self::Rules(Purpose::Forward) => Part::Forwarding,
            Self::Rules(Purpose::Ports) => Part::Ports,
            Self::FinalResult | Self::Delegate => Part::FinalResult,
            _ => Part::Interface,
        }
    }
}
