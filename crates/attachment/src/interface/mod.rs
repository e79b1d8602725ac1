//! The part that `bridge` sets up: a veth pair from the container to a bridge.

mod addressing;
mod bridge;
mod veth;

use std::net::IpAddr;

use cni::{Dns, Invocation, IpConfig, LinkName};
use kernel::{Family, Link, Mac, PortFlags, Route, Vlan};
use netfilter::{Backend, Purpose, Ruleset};
use serde::{Deserialize, Serialize};

use crate::attachment::Attachment;
use crate::pass::{Aim, Pass};
use crate::rules::{Style, want};
use crate::{Record, Result, localnet};

/// What the configuration says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BridgeSettings {
    pub bridge: LinkName,
    pub mtu: Option<u32>,
    pub promiscuous: bool,
    pub port: PortFlags,
    pub vlans: Option<Vlans>,
    /// Whether the host is the container's gateway.
    pub gateway: bool,
    /// Whether the gateway's address may push another off the bridge.
    pub force_address: bool,
    pub filter_source_mac: bool,
    pub detect_duplicates: bool,
    /// Whether the container's end is brought up.
    pub enabled: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vlans {
    /// The VLAN of untagged frames, and of the gateway.
    pub native: Option<u16>,
    /// Tagged VLANs, each span from its first to its last.
    pub trunk: Vec<(u16, u16)>,
    /// Whether the port also stays in the VLAN that the bridge put it in.
    pub keep_default: bool,
}

/// The settings, and all that was chosen to go with them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub settings: BridgeSettings,
    pub masquerade: Option<Backend>,
    /// For a bridge that has to be made.
    pub bridge_mac: Mac,
    pub host_name: String,
    pub host_mac: Mac,
    pub mac: Mac,
    /// Whether no later plugin, such as `tuning`, can have changed `mac` on purpose.
    pub mac_is_final: bool,
    pub ips: Vec<IpConfig>,
    /// As the result lists them: some leave their gateway to be understood.
    pub routes: Vec<Route>,
    pub dns: Dns,
    /// The IPAM plugin, unless that is host-local.
    pub ipam: Option<Invocation>,
}

impl BridgeSettings {
    /// The link that holds a VLAN's gateway in place of the bridge.
    pub fn vlan_gateway(&self) -> Option<String> {
        let vlan = self.vlans.as_ref()?.native.filter(|_| self.gateway)?;
        Some(format!("{}.{vlan}", self.bridge))
    }

    /// That link, or else the bridge.
    pub fn gateway_link(&self) -> String {
        self.vlan_gateway().unwrap_or(self.bridge.to_string())
    }
}

impl Vlans {
    fn memberships(&self) -> Vec<Vlan> {
        let native = self.native.unwrap_or(1);
        let tagged = self
            .trunk
            .iter()
            .flat_map(|&(first, last)| first..=last)
            .filter(|&id| id != native);
        let mut vlans: Vec<_> = tagged
            .map(|id| Vlan { id, native: false })
            .chain([Vlan {
                id: native,
                native: true,
            }])
            .collect();
        vlans.sort_unstable();
        vlans.dedup();
        vlans
    }
}

impl Interface {
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.ips.iter().map(|ip| ip.address.ip()).collect()
    }

    fn families(&self) -> impl Iterator<Item = Family> {
        Family::BOTH
            .into_iter()
            .filter(|family| self.ips.iter().any(|ip| family.has(ip.address.ip())))
    }

    /// Its rules of one purpose, for a host-side link called `port`.
    pub(crate) fn rules(&self, record: &Record, purpose: Purpose, port: &str) -> Option<Ruleset> {
        let addresses: Vec<_> = self.ips.iter().map(|ip| ip.address).collect();
        match purpose {
            Purpose::Masquerade => self
                .masquerade
                .map(|backend| Ruleset::masquerade(&record.id, backend, &addresses)),
            Purpose::SourceFilter => self
                .settings
                .filter_source_mac
                .then(|| Ruleset::source_filter(port, self.mac)),
            Purpose::Ports | Purpose::Forward => None,
        }
    }
}

impl Attachment<'_> {
    /// The container's end comes up last, once everything that restricts it is in place.
    pub fn reconcile_interface(&self, pass: &mut Pass) -> Result<()> {
        let Some(interface) = &self.record.interface else {
            return Ok(());
        };
        let known = pass.differences.len();
        let bridge = self.reconcile_bridge(pass, interface)?;
        let gateway = match &bridge {
            Some(bridge) => self.reconcile_gateway(pass, interface, bridge)?,
            None => None,
        };
        let port = self.reconcile_port(pass, interface, bridge.as_ref())?;
        let links_changed = pass.differences.len() > known;

        self.reconcile_interface_rules(
            pass,
            gateway.or(bridge).as_ref(),
            port.as_ref(),
            pass.aim == Aim::Repair || !links_changed,
        )?;
        port.map_or(Ok(()), |port| {
            self.reconcile_inside(pass, interface, &port, links_changed)
        })
    }

    /// The rules alone, once the links have been seen to.
    pub fn repair_interface_rules(&self, pass: &mut Pass) -> Result<()> {
        let Some(interface) = &self.record.interface else {
            return Ok(());
        };
        let gateway = self
            .host
            .stack
            .link_named(&interface.settings.gateway_link())?;
        self.reconcile_interface_rules(pass, gateway.as_ref(), self.link()?.as_ref(), true)
    }

    /// `gateway` is the link by which the container reaches the host. `was_running` says that the
    /// container may have sent while its rules were gone.
    fn reconcile_interface_rules(
        &self,
        pass: &mut Pass,
        gateway: Option<&Link>,
        port: Option<&Link>,
        was_running: bool,
    ) -> Result<()> {
        let Some(interface) = &self.record.interface else {
            return Ok(());
        };
        let name = port.map_or(&interface.host_name, |port| &port.name);
        let (style, owner) = (Style::of(pass), self.owner());
        let wanted = [Purpose::Masquerade, Purpose::SourceFilter]
            .map(|purpose| (purpose, interface.rules(&self.record, purpose, name)));
        let known = pass.differences.len();
        self.host.settle(pass, &self.key, None, |plan| {
            for (purpose, rules) in &wanted {
                want(plan, &style, &owner, *purpose, rules.as_ref())?;
            }
            for guard in gateway.into_iter().flat_map(localnet::guards_of) {
                plan.want_guard(&guard, style.inherited)?;
            }
            Ok(())
        })?;
        if was_running
            && pass.mends()
            && pass.differences.len() > known
            && interface.masquerade.is_some()
        {
            pass.stale_flows
                .expect_from(interface.ips.iter().map(|ip| ip.address));
        }
        Ok(())
    }
}
