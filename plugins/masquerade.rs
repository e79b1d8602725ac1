//! The keys `ipMasq`, `ipMasqBackend` and `ipMasqExclude`.

use cni::json::{Field, parse_address, parse_cidr};
use cni::{Config, Result};
use ipnetwork::IpNetwork;
use kernel::subnet_of;
use model::{BackendKind, Edit, Facts, Need};
use netfilter::Purpose;

/// Each is a rule that every new connection of the container passes.
const EXCLUSION_LIMIT: usize = 256;

pub struct Masquerade {
    backend: Option<BackendKind>,
    /// Sorted, so that lists which mean the same share their rules.
    excluded: Vec<IpNetwork>,
}

impl Masquerade {
    /// `None` if it is off.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        let is_on = config.get("ipMasq").flag()?;
        let masquerade = Self {
            backend: config.get("ipMasqBackend").choice(&BackendKind::NAMES)?,
            excluded: read_excluded(&config.get("ipMasqExclude"))?,
        };
        Ok(is_on.then_some(masquerade))
    }

    pub fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let backend = facts.host.backend(Purpose::Masquerade, self.backend)?;
        let mut edits = vec![Edit::Masquerade(backend)];
        if !self.excluded.is_empty() {
            edits.push(Edit::KeepSource(self.excluded.clone()));
        }
        Ok(edits)
    }

    pub fn need(&self) -> Need {
        Need::Nat(self.backend)
    }
}

fn read_excluded(list: &Field) -> Result<Vec<IpNetwork>> {
    const EXPECTED: &str = "an address, or a subnet such as 10.0.0.0/8";
    let parse = |text: &str| parse_cidr(text).or_else(|| parse_address(text).map(Into::into));
    let items = list.each(|item| item.parsed(EXPECTED, parse))?;
    let mut subnets = Vec::from_iter(items.into_iter().flatten().map(subnet_of));
    subnets.sort_unstable();
    subnets.dedup();
    if subnets.len() > EXCLUSION_LIMIT {
        return Err(list.invalid(format_args!(
            "no more than the limit of {EXCLUSION_LIMIT} subnets"
        )));
    }
    Ok(subnets)
}
