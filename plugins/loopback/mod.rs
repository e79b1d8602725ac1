//! Brings up a container's `lo`.

use cni::{CniResult, Code, Interface, IpConfig, Result};
use kernel::Family;
use model::{Definition, Edit, Facts, Hints, LinkId, Part, Plugin};

pub const DEFINITION: Definition = Definition {
    name: "loopback",
    part: Part::Loopback,
    read: |_, _| Ok(Box::new(Loopback)),
    hints: Hints::of,
};

pub const KEYS: &[&str] = &[];

struct Loopback;

impl Plugin for Loopback {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let addresses = facts.host.addresses(&LinkId::Loopback)?;
        if let Some(address) = addresses.iter().find(|one| !one.ip().is_loopback()) {
            return Err(Code::OTHER.because(format_args!(
                "the loopback interface has the non-loopback address {address}: remove it"
            )));
        }
        Ok(vec![Edit::LOOPBACK_UP])
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        if let Some(previous) = facts.previous {
            return Ok(previous.clone());
        }
        let link = facts.host.link(&LinkId::Loopback)?;
        let link = link.ok_or_else(|| {
            Code::OTHER.because("the network namespace has no loopback interface")
        })?;
        let interface = Interface {
            name: link.name,
            mac: Some(link.mac.to_string()),
            sandbox: Some(facts.target.sandbox.clone()),
            ..Interface::default()
        };
        // The kernel has added them as the link came up.
        let addresses = facts.host.addresses(&LinkId::Loopback)?;
        let first = |family: Family| {
            let &address = addresses.iter().find(|one| family.has(one.ip()))?;
            Some(IpConfig {
                address,
                gateway: None,
                interface: Some(0),
            })
        };
        Ok(CniResult {
            interfaces: vec![interface],
            ips: Family::BOTH.into_iter().filter_map(first).collect(),
            ..CniResult::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::Scene;

    #[test]
    fn it_brings_lo_up_unless_that_has_a_foreign_address() {
        let mut scene = Scene::new(&DEFINITION, json!({}));
        scene.host.addresses = vec!["127.0.0.1/8".parse().unwrap()];
        assert_eq!(scene.plan().unwrap(), [Edit::LOOPBACK_UP]);
        scene.host.addresses.push("10.9.9.9/32".parse().unwrap());
        assert!(scene.plan().unwrap_err().message.contains("10.9.9.9"));
    }
}
