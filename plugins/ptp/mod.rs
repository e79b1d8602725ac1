//! Connects a container to the host with a veth pair of its own, over which all is routed.

#[cfg(test)]
mod tests;

use cni::{Args, CniResult, Code, Config, Dns, IpConfig, Result};
use kernel::{Family, Route, subnet_of};
use model::{
    Address, Attribute, Definition, Edit, Facts, Hold, Ipam, LinkId, Need, Part, Plugin, Wiring,
};

use crate::interface::{self, before_up, set};
use crate::masquerade::Masquerade;

pub const DEFINITION: Definition = Definition {
    name: "ptp",
    part: Part::Interface,
    read: |config, args| Ok(Box::new(Ptp::read(config, args)?)),
    hints: |config| interface::hints(config, Some(Wiring::Routed)),
};

pub const KEYS: &[&str] = &[
    "dns.domain",
    "dns.nameservers",
    "dns.options",
    "dns.search",
    "ipam",
    "ipMasq",
    "ipMasqBackend",
    "ipMasqExclude",
    "mtu",
];

/// The result lists the host's end, and then the container's.
const CONTAINER_INDEX: usize = 1;

struct Ptp {
    mtu: Option<u32>,
    masquerade: Option<Masquerade>,
    /// Replaces IPAM's, even if its lists are empty.
    dns: Option<Dns>,
    ipam: Ipam,
}

impl Ptp {
    fn read(config: &Config, args: Option<&Args>) -> Result<Self> {
        let ipam = interface::require_ipam(config, args)?;
        let dns = config.get("dns");
        let keys = ["nameservers", "domain", "search", "options"];
        let has_dns = keys.iter().any(|key| dns.get(key).is_set());
        Ok(Self {
            mtu: interface::read_mtu(&config.get("mtu"))?,
            masquerade: Masquerade::read(config)?,
            dns: has_dns.then_some(Dns::read(&dns)?),
            ipam,
        })
    }
}

impl Plugin for Ptp {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let mut granted = interface::granted_to(CONTAINER_INDEX, facts.granted);
        if let Some(dns) = &self.dns {
            granted.dns.clone_from(dns);
        }
        // Nobody else is on the link, and detection would keep the first packets waiting.
        let no_detection = || Some(before_up(Family::V6, "accept_dad", false));
        let mut edits = interface::veth(facts, no_detection(), self.mtu)?;
        let attributes = [
            Some(Attribute::Mac(facts.container_mac()?, Hold::AtFirst)),
            self.mtu.map(|mtu| Attribute::Mtu(mtu, Hold::AtFirst)),
            no_detection(),
            Some(Attribute::Up),
        ];
        edits.extend(set(&LinkId::Container, attributes));
        edits.extend(interface::addresses(&granted, false));
        for ip in &granted.ips {
            edits.extend(routed(ip)?);
        }
        edits.extend(interface::routes(&granted));
        edits.extend(granted.ips.iter().flat_map(subnet_through_gateway));
        if let Some(masquerade) = &self.masquerade {
            edits.extend(masquerade.plan(facts)?);
        }
        if !granted.ips.is_empty() {
            edits.push(Edit::Granted(granted));
        }
        Ok(edits)
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        Ok(CniResult {
            interfaces: interface::veth_ends(facts).into(),
            ..facts.spec.granted.clone().unwrap_or_default()
        })
    }

    fn ipam(&self) -> &Ipam {
        &self.ipam
    }

    fn needs(&self) -> Vec<Need> {
        Vec::from_iter(self.masquerade.as_ref().map(Masquerade::need))
    }
}

/// The host's end is the gateway, and the container's only neighbour.
fn routed(ip: &IpConfig) -> Result<Vec<Edit>> {
    let own = ip.address.ip();
    let gateway = ip.gateway.ok_or_else(|| {
        Code::INVALID_CONFIG.because(format_args!(
            "ipam gives the address {} no gateway: expected one, for the host's end",
            ip.address
        ))
    })?;
    let address = Address {
        network: gateway.into(),
        detects_duplicates: false,
    };
    let to_container = Route::to_neighbour(own, Route::SCOPE_HOST);
    let to_gateway = Route {
        source: Some(own),
        ..Route::to_neighbour(gateway, Route::SCOPE_LINK)
    };
    Ok(vec![
        Edit::IpForwarding(Family::of(own)),
        Edit::Address(LinkId::HostEnd, address),
        Edit::Route(LinkId::HostEnd, to_container),
        Edit::Route(LinkId::Container, to_gateway),
    ])
}

/// This comes after IPAM's routes, whose gateways the kernel's own route to the subnet may reach.
fn subnet_through_gateway(ip: &IpConfig) -> Vec<Edit> {
    let (own, subnet) = (ip.address.ip(), subnet_of(ip.address));
    if subnet == own.into() {
        return Vec::new();
    }
    let through_gateway = Route {
        source: Some(own),
        ..Route::to(subnet, ip.gateway)
    };
    vec![
        Edit::Route(LinkId::Container, through_gateway),
        Edit::Unroute(LinkId::Container, Route::to(subnet, None)),
    ]
}
