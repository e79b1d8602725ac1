//! Leases addresses from ranges, for foreign interface plugins. Ours do so themselves.

use cni::{Args, CniResult, Config, Result};
use ipam::Request;
use model::{Definition, Edit, Facts, Hints, Ipam, Part, Plugin};

pub const NAME: &str = "host-local";

pub const DEFINITION: Definition = Definition {
    name: NAME,
    part: Part::Leases,
    read: |config, args| Ok(Box::new(IpamOnly(read_ipam(config, args)?))),
    hints: |config| Hints {
        lease_directory: ipam::lease_directory(config).ok(),
        ..Hints::of(config)
    },
};

pub const KEYS: &[&str] = &[
    "dataDir",
    "gateway",
    "rangeEnd",
    "rangeStart",
    "ranges.gateway",
    "ranges.rangeEnd",
    "ranges.rangeStart",
    "ranges.subnet",
    "resolvConf",
    "routes.advmss",
    "routes.dst",
    "routes.gw",
    "routes.mtu",
    "routes.priority",
    "routes.scope",
    "routes.table",
    "stickyBy",
    "subnet",
];

pub(crate) fn read_ipam(config: &Config, args: Option<&Args>) -> Result<Ipam> {
    let request = match args {
        Some(args) => Request::read(config, args)?,
        None => Request::read_settings(config)?,
    };
    Ok(Ipam::Leases(Box::new(request)))
}

/// A plugin that only gives addresses.
pub(crate) struct IpamOnly(pub Ipam);

impl Plugin for IpamOnly {
    fn plan(&self, _: &Facts) -> Result<Vec<Edit>> {
        Ok(Vec::new())
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        Ok(facts.granted.cloned().unwrap_or_default())
    }

    fn ipam(&self) -> &Ipam {
        &self.0
    }
}
