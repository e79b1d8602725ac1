//! Puts a container on a parent link's network, with a MAC of its own.

#[cfg(test)]
mod tests;

use cni::{Args, CniResult, Config, Result};
use kernel::{Driver, MacvlanMode, Stacking};
use model::{Definition, Edit, Facts, Ipam, Need, Part, Plugin, Wiring};

use crate::interface;
use crate::stacked::StackedKeys;

pub const DEFINITION: Definition = Definition {
    name: "macvlan",
    part: Part::Interface,
    read: |config, args| Ok(Box::new(Macvlan::read(config, args)?)),
    hints: |config| interface::hints(config, Some(Wiring::Standalone(Driver::Macvlan))),
};

pub const KEYS: &[&str] = &[
    "bcqueuelen",
    "dns.domain",
    "dns.nameservers",
    "dns.options",
    "dns.search",
    "ipam",
    "linkInContainer",
    "mac",
    "master",
    "mode",
    "mtu",
];

struct Macvlan(StackedKeys);

impl Macvlan {
    fn read(config: &Config, args: Option<&Args>) -> Result<Self> {
        let mode = config.get("mode").choice(&MacvlanMode::NAMES)?;
        let stacking = Stacking::Macvlan(mode.unwrap_or(MacvlanMode::Bridge));
        let mut keys = StackedKeys::read(config, args, stacking)?;
        if matches!(keys.ipam, Ipam::None) {
            interface::check_without_ipam(config, args)?;
        }
        keys.mac = interface::read_mac(config, args)?;
        keys.broadcast_queue = config.get("bcqueuelen").positive()?;
        Ok(Self(keys))
    }
}

impl Plugin for Macvlan {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let granted = interface::own_grant(&self.0.ipam, facts);
        self.0.plan(facts, self.0.master.as_deref(), granted)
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
