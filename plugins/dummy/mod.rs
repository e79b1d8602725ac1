//! Gives a container addresses on a link that leads nowhere.

use cni::{CniResult, Result};
use kernel::Driver;
use model::{Attribute, Definition, Edit, Facts, Hold, Ipam, Part, Plugin, Standalone, Wiring};

use crate::interface;

pub const DEFINITION: Definition = Definition {
    name: "dummy",
    part: Part::Interface,
    read: |config, args| Ok(Box::new(Dummy(interface::require_ipam(config, args)?))),
    hints: |config| interface::hints(config, Some(Wiring::Standalone(Driver::Dummy))),
};

pub const KEYS: &[&str] = &["ipam"];

struct Dummy(Ipam);

impl Plugin for Dummy {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let mac = Attribute::Mac(facts.container_mac()?, Hold::AtFirst);
        Ok(interface::standalone(
            Standalone::Dummy,
            [Some(mac)],
            facts.granted,
        ))
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        interface::standalone_result(facts, None)
    }

    fn ipam(&self) -> &Ipam {
        &self.0
    }
}
