//! What `macvlan`, `ipvlan` and `vlan` have in common: an interface that is stacked on a parent link.

use cni::{Args, CniResult, Code, Config, Dns, LinkName, Result};
use kernel::{Family, Link, Mac, Stacking};
use model::{Attribute, Edit, Facts, Hold, Ipam, Need, Side, Stacked, Standalone};

use crate::interface::{self, before_up};

pub struct StackedKeys {
    /// `None` for the link of the default route.
    pub master: Option<String>,
    master_side: Side,
    stacking: Stacking,
    mtu: Option<u32>,
    pub mac: Option<Mac>,
    pub broadcast_queue: Option<u32>,
    /// The result has these, and never IPAM's.
    dns: Dns,
    pub ipam: Ipam,
}

impl StackedKeys {
    pub fn read(config: &Config, args: Option<&Args>, stacking: Stacking) -> Result<Self> {
        let is_inside = config.get("linkInContainer").flag()?;
        Ok(Self {
            master: config.get("master").text()?.map(String::from),
            master_side: if is_inside {
                Side::Container
            } else {
                Side::Host
            },
            stacking,
            mtu: interface::read_mtu(&config.get("mtu"))?,
            mac: None,
            broadcast_queue: None,
            dns: Dns::read(&config.get("dns"))?,
            ipam: interface::read_ipam(config, args)?,
        })
    }

    pub fn plan(
        &self,
        facts: &Facts,
        master: Option<&str>,
        granted: Option<&CniResult>,
    ) -> Result<Vec<Edit>> {
        let stacked = Stacked {
            parent: self.parent(facts, master)?,
            parent_side: self.master_side,
            stacking: self.stacking,
            broadcast_queue: self.broadcast_queue,
        };
        let mut mac = None;
        if self.stacking.has_own_mac() {
            mac = Some(self.mac.map_or_else(|| facts.container_mac(), Ok)?);
        }
        let has_addresses =
            !matches!(self.ipam, Ipam::None) || granted.is_some_and(|one| !one.ips.is_empty());
        let announces = has_addresses && !matches!(self.stacking, Stacking::Vlan(_));
        let attributes = [
            mac.map(|mac| Attribute::Mac(mac, Hold::AtFirst)),
            self.mtu.map(|mtu| Attribute::Mtu(mtu, Hold::AtFirst)),
            announces.then(|| before_up(Family::V4, "arp_notify", true)),
            announces.then(|| before_up(Family::V6, "ndisc_notify", true)),
        ];
        Ok(interface::standalone(
            Standalone::Stacked(stacked),
            attributes,
            granted,
        ))
    }

    fn parent(&self, facts: &Facts, master: Option<&str>) -> Result<LinkName> {
        let refuse = |why: String| Code::INVALID_CONFIG.because(why);
        let place = match self.master_side {
            Side::Host => "on the host",
            Side::Container => "in the container",
        };
        let Link { name, mtu, .. } = match master {
            Some(name) => (facts.host.link_called(self.master_side, name)?)
                .ok_or_else(|| refuse(format!("master is {name:?}: expected a link {place}")))?,
            None => facts.host.usual_parent(self.master_side)?.ok_or_else(|| {
                refuse(format!(
                    "master is missing, and there is no default route {place}"
                ))
            })?,
        };
        if let Some(wanted) = self.mtu.filter(|&wanted| wanted > mtu) {
            return Err(refuse(format!(
                "mtu is {wanted}: expected at most {mtu}, which is the MTU of {name}"
            )));
        }
        LinkName::new(&name)
            .ok_or_else(|| refuse(format!("master is {name:?}: expected {}", LinkName::RULE)))
    }

    pub fn result(&self, facts: &Facts) -> Result<CniResult> {
        interface::standalone_result(facts, Some(&self.dns))
    }

    pub fn needs(&self) -> Vec<Need> {
        match (&self.master, self.master_side) {
            (Some(name), Side::Host) => vec![Need::Parent(name.clone())],
            _ => Vec::new(),
        }
    }
}
