//! Limits on a container's traffic, at the host's end of its veth.

use kernel::{Link, Mac, Redirect, RootQueue, TokenBucket};

use crate::Problem;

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
    /// The redirect comes last, once the ifb link is ready for it.
    pub(crate) fn problems(&self, queues: &Queues) -> Vec<Problem> {
        let mut problems = Vec::new();
        if let Some((wanted, actual)) = self.ingress.zip(queues.host_end.as_ref()) {
            problems.extend(limit(Direction::Ingress, wanted, actual));
        }
        let Some(egress) = &self.egress else {
            return problems;
        };
        let Some((ifb, queue)) = &queues.ifb else {
            problems.push(Problem::IfbMissing(egress.ifb.clone()));
            return problems;
        };
        if !ifb.up {
            problems.push(Problem::IfbDown(ifb.name.clone()));
        }
        problems.extend(limit(Direction::Egress, egress.bucket, queue));
        if !queues.redirects.iter().any(|one| one.target == ifb.index) {
            problems.push(Problem::RedirectMissing(ifb.name.clone()));
        }
        let dead_ends = queues.redirects.iter().filter(|one| one.target == 0);
        problems.extend(dead_ends.copied().map(Problem::DeadRedirect));
        problems
    }
}

fn limit(direction: Direction, wanted: TokenBucket, actual: &RootQueue) -> Option<Problem> {
    let is_met = matches!(*actual, RootQueue::Bucket(actual) if wanted.is_met_by(actual));
    (!is_met).then(|| Problem::Limit {
        direction,
        actual: actual.clone(),
        wanted,
    })
}
