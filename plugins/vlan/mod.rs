//! Gives a container one 802.1Q VLAN of a parent link, all to itself.

#[cfg(test)]
mod tests;

use cni::{Args, CniResult, Config, Result};
use kernel::{Driver, Stacking};
use model::{Definition, Edit, Facts, Ipam, Need, Part, Plugin, Wiring};

use crate::interface;
use crate::stacked::StackedKeys;

pub const DEFINITION: Definition = Definition {
    name: "vlan",
    part: Part::Interface,
    read: |config, args| Ok(Box::new(Vlan::read(config, args)?)),
    hints: |config| interface::hints(config, Some(Wiring::Standalone(Driver::Vlan))),
};

pub const KEYS: &[&str] = &[
    "dns.domain",
    "dns.nameservers",
    "dns.options",
    "dns.search",
    "ipam",
    "linkInContainer",
    "master",
    "mtu",
    "vlanId",
];

struct Vlan(StackedKeys);

impl Vlan {
    fn read(config: &Config, args: Option<&Args>) -> Result<Self> {
        let id = config.get("vlanId").integer(0..=4094)?.unwrap_or_default();
        let keys = StackedKeys::read(config, args, Stacking::Vlan(id))?;
        if keys.master.is_none() {
            return Err(config
                .get("master")
                .invalid("the link that carries the VLAN"));
        }
        interface::require_ipam(config, args)?;
        Ok(Self(keys))
    }
}

impl Plugin for Vlan {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        self.0.plan(facts, self.0.master.as_deref(), facts.granted)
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
