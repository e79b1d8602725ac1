//! Limits the rate of what a container receives and sends, at the host's end of its veth.

#[cfg(test)]
mod tests;

use cni::json::Field;
use cni::{CniResult, Code, Config, Result};
use kernel::TokenBucket;
use model::{Definition, Edit, EgressLimit, Facts, Hints, LinkId, Part, Plugin, RateLimits};

use crate::interface;

pub const DEFINITION: Definition = Definition {
    name: "bandwidth",
    part: Part::RateLimits,
    read: |config, _| Ok(Box::new(Bandwidth::read(config)?)),
    hints: Hints::of,
};

pub const KEYS: &[&str] = &["egressBurst", "egressRate", "ingressBurst", "ingressRate"];

const INGRESS: [&str; 2] = ["ingressRate", "ingressBurst"];
const EGRESS: [&str; 2] = ["egressRate", "egressBurst"];
/// The kernel counts a burst's bytes in 32 bits.
const LARGEST_BURST: u64 = u32::MAX as u64 * 8 - 1;

struct Bandwidth {
    ingress: Option<TokenBucket>,
    egress: Option<TokenBucket>,
}

impl Bandwidth {
    /// Any limit among its keys hides all of the runtime's.
    fn read(config: &Config) -> Result<Self> {
        let has_own = (INGRESS.iter().chain(&EGRESS)).any(|key| config.root().has(key));
        let limits = if has_own {
            config.root()
        } else {
            config.get("runtimeConfig").get("bandwidth")
        };
        Ok(Self {
            ingress: read_limit(&limits, INGRESS)?,
            egress: read_limit(&limits, EGRESS)?,
        })
    }
}

/// Both are in bits, and zero is no limit.
fn read_limit(limits: &Field, keys: [&str; 2]) -> Result<Option<TokenBucket>> {
    let [rate, burst] = keys.map(|key| limits.get(key));
    let too_small = |field: &Field, other: &Field| {
        field.invalid(format_args!("at least 8, to go with {}", other.path()))
    };
    match (
        rate.integer(0..=u64::MAX >> 1)?.unwrap_or_default(),
        burst.integer(0..=LARGEST_BURST)?.unwrap_or_default(),
    ) {
        (0, 0) => Ok(None),
        (..8, _) => Err(too_small(&rate, &burst)),
        (_, ..8) => Err(too_small(&burst, &rate)),
        (rate, burst) => Ok(Some(TokenBucket::new(rate / 8, (burst / 8) as u32))),
    }
}

impl Plugin for Bandwidth {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        if self.ingress.or(self.egress).is_some() {
            facts.require_previous()?;
            if facts.host.link(&LinkId::HostEnd)?.is_none() {
                return Err(Code::OTHER.because(format_args!(
                    "cannot limit the rate of {}: it is no veth with an end on the host",
                    facts.target.id.ifname
                )));
            }
        }
        let mut limits = RateLimits {
            ingress: self.ingress,
            egress: None,
        };
        if let Some(bucket) = self.egress {
            let (ifb, mac) = facts.host.ifb()?;
            limits.egress = Some(EgressLimit { bucket, ifb, mac });
        }
        let has_any = limits != RateLimits::default();
        Ok(Vec::from_iter(has_any.then_some(Edit::Limit(limits))))
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        let mut result = facts.previous.cloned().unwrap_or_default();
        let limits = facts.spec.rate_limits.as_ref();
        if let (Some(_), Some(egress)) = (self.egress, limits.and_then(|one| one.egress.as_ref())) {
            let ifb = interface::on_host(&egress.ifb, Some(egress.mac));
            result.interfaces.push(ifb);
        }
        Ok(result)
    }
}
