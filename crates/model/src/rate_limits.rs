//! Limits on a container's traffic, at the host's end of its veth.

use kernel::{Link, Mac, Redirect, RootQueue, TokenBucket};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RateLimits {
    /// On what the container receives.
    pub ingress: Option<TokenBucket>,
    pub egress: Option<EgressLimit>,
}

/// On what it sends, which is redirected through an ifb link on the host.
#[derive(Clone, Debug, PartialEq)]
pub struct EgressLimit {
    pub bucket: TokenBucket,
    pub ifb: String,
    pub mac: Mac,
}

/// As the container sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Ingress,
    Egress,
}

/// What was seen of the limits, as far as any are wanted.
#[derive(Clone, Debug, Default)]
pub struct Queues {
    pub host_end: Option<RootQueue>,
    pub redirects: Vec<Redirect>,
    pub ifb: Option<(Link, RootQueue)>,
}

impl RateLimits {
    /// Takes in those of a later entry of the list.
    pub(crate) fn add(&mut self, later: Self) {
        self.ingress = later.ingress.or(self.ingress);
        self.egress = later.egress.or(self.egress.take());
    }
}
