//! Gives a container a tap link, whose frames a program in it reads and writes.

#[cfg(test)]
mod tests;

use cni::{Args, CniResult, Config, Dns, LinkName, Result};
use kernel::{Driver, Family, Mac, TapOptions};
use model::{Attribute, Definition, Edit, Facts, Hold, Ipam, Part, Plugin, Standalone, Wiring};

use crate::interface::{self, before_up};

pub const DEFINITION: Definition = Definition {
    name: "tap",
    part: Part::Interface,
    read: |config, args| Ok(Box::new(Tap::read(config, args)?)),
    hints: |config| interface::hints(config, Some(Wiring::Standalone(Driver::Tap))),
};

pub const KEYS: &[&str] = &[
    "bridge",
    "dns.domain",
    "dns.nameservers",
    "dns.options",
    "dns.search",
    "group",
    "ipam",
    "mac",
    "mtu",
    "multiQueue",
    "owner",
    "selinuxContext",
];

struct Tap {
    options: TapOptions,
    /// In the container.
    bridge: Option<LinkName>,
    mac: Option<Mac>,
    mtu: Option<u32>,
    dns: Dns,
    ipam: Ipam,
}

impl Tap {
    fn read(config: &Config, args: Option<&Args>) -> Result<Self> {
        let ipam = interface::read_ipam(config, args)?;
        if matches!(ipam, Ipam::None) {
            interface::check_without_ipam(config, args)?;
        }
        // The kernel takes the highest ID for none.
        let id = |key| config.get(key).integer(0..=u32::MAX - 1);
        Ok(Self {
            options: TapOptions {
                has_many_queues: config.get("multiQueue").flag()?,
                owner: id("owner")?,
                group: id("group")?,
                selinux_context: config.get("selinuxContext").text()?.map(String::from),
            },
            bridge: config.get("bridge").parsed(LinkName::RULE, LinkName::new)?,
            mac: interface::read_mac(config, args)?,
            mtu: interface::read_mtu(&config.get("mtu"))?,
            dns: Dns::read(&config.get("dns"))?,
            ipam,
        })
    }
}

impl Plugin for Tap {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let mac = self.mac.map_or_else(|| facts.container_mac(), Ok)?;
        let has_addresses = !matches!(self.ipam, Ipam::None);
        let attributes = [
            self.bridge.clone().map(Attribute::Master),
            Some(Attribute::Mac(mac, Hold::AtFirst)),
            self.mtu.map(|mtu| Attribute::Mtu(mtu, Hold::AtFirst)),
            has_addresses.then(|| before_up(Family::V4, "arp_notify", true)),
        ];
        let kind = Standalone::Tap(self.options.clone());
        Ok(interface::standalone(
            kind,
            attributes,
            interface::own_grant(&self.ipam, facts),
        ))
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        interface::standalone_result(facts, Some(&self.dns))
    }

    fn ipam(&self) -> &Ipam {
        &self.ipam
    }
}
