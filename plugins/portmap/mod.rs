//! Publishes a container's ports on the host.

mod config;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use cni::{CniResult, Result};
use ipnetwork::IpNetwork;
use kernel::Family;
use model::{Definition, Edit, Facts, Hints, Need, Part, Plugin};
use netfilter::{PortMappings, Purpose};

use self::config::Portmap;

pub const DEFINITION: Definition = Definition {
    name: "portmap",
    part: Part::Ports,
    read: |config, _| Ok(Box::new(Portmap::read(config)?)),
    hints: Hints::of,
};

pub const KEYS: &[&str] = &[
    "backend",
    "conditionsV4",
    "conditionsV6",
    "externalSetMarkChain",
    "markMasqBit",
    "masqAll",
    "snat",
];

impl Plugin for Portmap {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let targets = targets(facts.require_previous()?, &facts.target.id.ifname);
        if self.mappings.is_empty() || targets.is_empty() {
            return Ok(Vec::new());
        }
        Ok(vec![Edit::Publish(PortMappings {
            backend: facts.host.backend(Purpose::Ports, self.backend)?,
            targets,
            mappings: self.mappings.clone(),
            snat: self.snat,
            mark: self.mark.clone(),
            conditions_v4: self.conditions_v4.clone(),
            conditions_v6: self.conditions_v6.clone(),
        })])
    }

    /// A CHECK that names no ports is about the recorded ones.
    fn revise(&self, facts: &Facts) -> Option<Vec<Edit>> {
        let recorded = facts.spec.ports.first()?;
        let given = PortMappings {
            targets: targets(facts.previous?, &facts.target.id.ifname),
            mappings: self.mappings.clone(),
            ..recorded.clone()
        };
        // Nomad sends the mappings in the same order each time, but nothing says that it must.
        let [old, new] = [recorded, &given].map(|ports| ports.routes().collect::<HashSet<_>>());
        (!new.is_empty() && new != old).then(|| vec![Edit::Publish(given)])
    }

    fn needs(&self) -> Vec<Need> {
        vec![Need::Nat(self.backend)]
    }
}

/// The ports lead to the container's first address of each family.
fn targets(previous: &CniResult, ifname: &str) -> Vec<IpNetwork> {
    let addresses = || previous.ips_of(ifname).map(|ip| ip.address);
    let first = |family: Family| addresses().find(|address| family.has(address.ip()));
    Family::BOTH.into_iter().filter_map(first).collect()
}
