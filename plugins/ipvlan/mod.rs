//! Puts a container on a parent link's network, behind that link's MAC.
//!
//! An earlier plugin in the list may supply the parent, and the addresses too.

#[cfg(test)]
mod tests;

use cni::{Args, CniResult, Code, Config, Result};
use kernel::{Driver, IpvlanMode, Stacking};
use model::{Definition, Edit, Facts, Ipam, Need, Part, Plugin, Wiring};

use crate::interface;
use crate::stacked::StackedKeys;

pub const DEFINITION: Definition = Definition {
    name: "ipvlan",
    part: Part::Interface,
    read: |config, args| Ok(Box::new(Ipvlan::read(config, args)?)),
    hints: |config| interface::hints(config, Some(Wiring::Standalone(Driver::Ipvlan))),
};

pub const KEYS: &[&str] = &[
    "dns.domain",
    "dns.nameservers",
    "dns.options",
    "dns.search",
    "ipam",
    "linkInContainer",
    "master",
    "mode",
    "mtu",
];

struct Ipvlan(StackedKeys);

impl Ipvlan {
    fn read(config: &Config, args: Option<&Args>) -> Result<Self> {
        let mode = config.get("mode").choice(&IpvlanMode::NAMES)?;
        let stacking = Stacking::Ipvlan(mode.unwrap_or(IpvlanMode::L2));
        config.previous()?;
        StackedKeys::read(config, args, stacking).map(Self)
    }

    fn master<'a>(&'a self, facts: &Facts<'a>) -> Result<Option<&'a str>> {
        // At CHECK the result is the whole list's, and names our own interface instead.
        let is_earlier = |result: &&CniResult| result.inside(&facts.target.id.ifname).is_none();
        match (&self.0.master, facts.previous.filter(is_earlier)) {
            (Some(master), _) => Ok(Some(master)),
            (None, None) => Ok(None),
            (None, Some(previous)) => match previous.interfaces.as_slice() {
                [only] if !only.name.is_empty() => Ok(Some(&only.name)),
                _ => Err(Code::INVALID_CONFIG
                    .because("master is missing, and prevResult does not name just one interface")),
            },
        }
    }
}

impl Plugin for Ipvlan {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let mut granted = facts.granted;
        if matches!(self.0.ipam, Ipam::None) {
            granted = granted.or(facts.previous);
            if granted.is_none_or(|granted| granted.ips.is_empty()) {
                return Err(Code::INVALID_CONFIG
                    .because("ipam.type is missing, and no earlier plugin has given an address"));
            }
        }
        self.0.plan(facts, self.master(facts)?, granted)
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        self.0.result(facts)
    }

    fn ipam(&self) -> &Ipam {
        &self.0.ipam
    }

    fn needs(&self) -> Vec<Need> {
        self.0.needs()
    }
}
