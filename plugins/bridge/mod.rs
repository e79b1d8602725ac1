//! Connects a container to a bridge with a veth pair, and gives it addresses.

mod config;
#[cfg(test)]
mod tests;

use cni::{CniResult, Dns, Interface, IpConfig, LinkName, Result, digest};
use ipam::Range;
use ipnetwork::IpNetwork;
use kernel::{Family, MAIN_TABLE, PortFlags, Route};
use model::{
    Address, Attribute, BridgePort, Definition, Difference, Edit, Exclusive, Facts, Hold, Ipam,
    LinkId, LinkKind, NOMAD_ALLOCATION, Need, Part, Plugin, Problem,
};

use self::config::Bridge;
use crate::interface::{self, before_up, set};
use crate::masquerade::Masquerade;

pub const DEFINITION: Definition = Definition {
    name: "bridge",
    part: Part::Interface,
    read: |config, args| Ok(Box::new(Bridge::read(config, args)?)),
    hints: config::hints,
};

pub const KEYS: &[&str] = &[
    "bridge",
    "disableContainerInterface",
    "dns.domain",
    "dns.nameservers",
    "dns.options",
    "dns.search",
    "enabledad",
    "forceAddress",
    "hairpinMode",
    "ipam",
    "ipMasq",
    "ipMasqBackend",
    "ipMasqExclude",
    "isDefaultGateway",
    "isGateway",
    "macspoofchk",
    "mtu",
    "portIsolation",
    "preserveDefaultVlan",
    "promiscMode",
    "vlan",
    "vlanTrunk.id",
    "vlanTrunk.maxID",
    "vlanTrunk.minID",
];

/// Nomad's built-in list, which has no plugin that changes a MAC.
const NOMAD_NETWORK: &str = "nomad";
/// The result lists the bridge, the host's end, and then the container's.
const CONTAINER_INDEX: usize = 2;

impl Plugin for Bridge {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let granted = facts
            .granted
            .map(|granted| self.complete(granted))
            .unwrap_or_default();
        let mut edits = Vec::new();
        if !granted.ips.is_empty() {
            edits.push(Edit::Granted(granted.clone()));
        }
        edits.extend(self.bridge(facts)?);
        edits.extend(self.gateway(&granted));
        let port = Attribute::PortOf(self.port());
        edits.extend(interface::veth(facts, Some(port), self.mtu)?);
        edits.extend(self.container(facts, &granted)?);
        if let Some(masquerade) = &self.masquerade {
            edits.extend(masquerade.plan(facts)?);
        }
        if self.filters_source_mac {
            edits.push(Edit::FilterSourceMac);
        }
        Ok(edits)
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        let spec = facts.spec;
        let shared = |name: &LinkName| -> Result<Interface> {
            let link = facts.host.link(&LinkId::Shared(name.clone()))?;
            Ok(interface::on_host(name, link.map(|link| link.mac)))
        };
        let mut interfaces = vec![shared(&self.name)?];
        interfaces.extend(interface::veth_ends(facts));
        if let Some((gateway, _)) = spec.gateway().filter(|(name, _)| **name != self.name) {
            interfaces.push(shared(gateway)?);
        }
        let granted = spec
            .granted
            .clone()
            .unwrap_or_else(|| self.complete(&CniResult::default()));
        Ok(CniResult {
            interfaces,
            ..granted
        })
    }

    fn remedy(&self, difference: &Difference) -> Option<&'static str> {
        matches!(difference.problem, Problem::AddressInTheWay { .. })
            .then_some("set forceAddress, or remove that address")
    }

    fn ipam(&self) -> &Ipam {
        &self.ipam
    }

    fn needs(&self) -> Vec<Need> {
        let nat = self.masquerade.as_ref().map(Masquerade::need);
        nat.into_iter()
            .chain([Need::PortOn(self.name.clone())])
            .collect()
    }
}

impl Bridge {
    /// What IPAM granted, with the gateways, default routes and name servers that the keys add.
    fn complete(&self, granted: &CniResult) -> CniResult {
        let mut result = interface::granted_to(CONTAINER_INDEX, Some(granted));
        for ip in &mut result.ips {
            if self.gateway.is_some() {
                ip.gateway.get_or_insert(Range::first_host(ip.address));
            }
        }
        if self.dns != Dns::default() {
            result.dns = self.dns.clone();
        }
        if self.default_route {
            Family::BOTH
                .into_iter()
                .for_each(|family| add_default_route(&mut result, family));
        }
        result
    }

    fn bridge(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let link = LinkId::Shared(self.name.clone());
        // Should it have to be made again, its containers still know its MAC.
        let present = facts.host.link(&link)?.map(|bridge| bridge.mac);
        let recorded = match facts.spec.link(&link).and_then(|link| link.kind.as_ref()) {
            Some(&LinkKind::Bridge { mac, .. }) => Some(mac),
            _ => None,
        };
        let mac = present.filter(|mac| mac.is_assignable()).or(recorded);
        let kind = LinkKind::Bridge {
            mac: mac.unwrap_or_else(|| facts.host.random_mac()),
            mtu: self.mtu,
        };
        let attributes = [
            Some(Attribute::IgnoresRouters),
            self.promiscuous.then_some(Attribute::Promiscuous),
            self.vlans.is_some().then_some(Attribute::FiltersVlans),
            Some(Attribute::Up),
        ];
        Ok([vec![Edit::Make(link.clone(), kind)], set(&link, attributes)].concat())
    }

    fn port(&self) -> BridgePort {
        BridgePort {
            bridge: self.name.clone(),
            flags: self.port,
            vlans: self.vlans.clone(),
        }
    }

    fn gateway(&self, granted: &CniResult) -> Vec<Edit> {
        let on_subnet = |ip: &IpConfig| IpNetwork::new(ip.gateway?, ip.address.prefix()).ok();
        let gateways = Vec::from_iter(granted.ips.iter().filter_map(on_subnet));
        let (Some(name), false) = (&self.gateway, gateways.is_empty()) else {
            return Vec::new();
        };
        let link = LinkId::Shared(name.clone());
        let mut edits = Vec::new();
        if *name != self.name {
            edits = self.vlan_gateway(name);
        } else if gateways.iter().any(IpNetwork::is_ipv6) {
            // Its link-local address comes with its first port, and detection would keep packets waiting.
            edits.push(Edit::Set(
                link.clone(),
                before_up(Family::V6, "accept_dad", false),
            ));
        }
        let exclusive = Exclusive {
            spared: self.gateways_of_all_ranges(),
            replaces: self.force_address,
        };
        edits.push(Edit::Set(link.clone(), Attribute::Exclusive(exclusive)));
        for network in gateways {
            let address = Address {
                network,
                detects_duplicates: false,
            };
            edits.push(Edit::Address(link.clone(), address));
            edits.push(Edit::IpForwarding(Family::of(network.ip())));
        }
        edits
    }

    fn gateways_of_all_ranges(&self) -> Vec<IpNetwork> {
        let Ipam::Leases(request) = &self.ipam else {
            return Vec::new();
        };
        let ranges = request.sets.iter().flat_map(|set| &set.0);
        ranges
            .filter_map(|one| IpNetwork::new(one.gateway, one.subnet.prefix()).ok())
            .collect()
    }

    /// A veth pair on the host, with its other end on the bridge.
    fn vlan_gateway(&self, name: &LinkName) -> Vec<Edit> {
        let (link, peer) = (LinkId::Shared(name.clone()), LinkId::PeerOf(name.clone()));
        let mut port = BridgePort {
            flags: PortFlags::default(),
            ..self.port()
        };
        port.vlans.iter_mut().for_each(|vlans| vlans.trunk.clear());
        let kind = LinkKind::Veth {
            name: format!("veth{}", digest(&**name, 8)),
            mac: None,
            peer: link.clone(),
        };
        let [ra, dad] = ["accept_ra", "accept_dad"].map(|name| before_up(Family::V6, name, false));
        [
            vec![Edit::Make(peer.clone(), kind)],
            set(&peer, [Attribute::PortOf(port), Attribute::Up].map(Some)),
            set(&link, [ra, dad, Attribute::Up].map(Some)),
        ]
        .concat()
    }

    fn container(&self, facts: &Facts, granted: &CniResult) -> Result<Vec<Edit>> {
        let (link, target) = (LinkId::Container, facts.target);
        let is_nomads =
            target.id.network == NOMAD_NETWORK && target.args.get(NOMAD_ALLOCATION).is_some();
        let hold = if is_nomads {
            Hold::Always
        } else {
            Hold::AtFirst
        };
        let has_ipam = !matches!(self.ipam, Ipam::None);
        let detects_duplicates = self.detects_duplicates;
        let attributes = [
            Some(Attribute::Mac(
                self.mac.map_or_else(|| facts.container_mac(), Ok)?,
                hold,
            )),
            self.mtu.map(|mtu| Attribute::Mtu(mtu, Hold::AtFirst)),
            has_ipam.then(|| before_up(Family::V4, "arp_notify", true)),
            has_ipam.then(|| before_up(Family::V6, "accept_dad", detects_duplicates)),
            (has_ipam && detects_duplicates).then(|| before_up(Family::V6, "enhanced_dad", true)),
            self.enabled.then_some(Attribute::Up),
        ];
        let mut edits = set(&link, attributes);
        edits.extend(interface::addresses(granted, detects_duplicates));
        edits.extend(interface::routes(granted));
        Ok(edits)
    }
}

fn add_default_route(result: &mut CniResult, family: Family) {
    let Some(ip) = result.ips.iter().find(|ip| family.has(ip.address.ip())) else {
        return;
    };
    let is_default = |route: &&mut Route| {
        route.destination == family.everything() && route.table() == MAIN_TABLE
    };
    match result.routes.iter_mut().find(is_default) {
        Some(route) => route.gateway = route.gateway.or(ip.gateway),
        None => result
            .routes
            .push(Route::to(family.everything(), ip.gateway)),
    }
}
