use cni::json::Field;
use cni::{Args, Config, Dns, LinkName, Result};
use kernel::{Mac, PortFlags};
use model::{Hints, Ipam, Vlans, Wiring};

use crate::interface;
use crate::masquerade::Masquerade;

const HIGHEST_VLAN: u16 = 4094;

pub struct Bridge {
    pub name: LinkName,
    pub mtu: Option<u32>,
    pub promiscuous: bool,
    pub port: PortFlags,
    pub vlans: Option<Vlans>,
    /// The link on which the host is the container's gateway, if it is.
    pub gateway: Option<LinkName>,
    pub default_route: bool,
    /// Whether the gateway's address may push another off its link.
    pub force_address: bool,
    pub masquerade: Option<Masquerade>,
    pub filters_source_mac: bool,
    pub detects_duplicates: bool,
    /// Whether the container's end is brought up.
    pub enabled: bool,
    pub mac: Option<Mac>,
    /// Replaces IPAM's, unless it is empty.
    pub dns: Dns,
    pub ipam: Ipam,
}

impl Bridge {
    pub fn read(config: &Config, args: Option<&Args>) -> Result<Self> {
        let flag = |key| config.get(key).flag();
        let name = read_bridge(config)?;
        let vlans = read_vlans(config)?;
        let ipam = interface::read_ipam(config, args)?;
        let default_route = flag("isDefaultGateway")?;
        let mut gateway = None;
        if flag("isGateway")? || default_route {
            gateway = Some(gateway_link(config, &name, vlans.as_ref())?);
        }
        let bridge = Self {
            name,
            mtu: interface::read_mtu(&config.get("mtu"))?,
            promiscuous: flag("promiscMode")?,
            port: PortFlags {
                hairpin: flag("hairpinMode")?,
                isolated: flag("portIsolation")?,
            },
            vlans,
            gateway,
            default_route,
            force_address: flag("forceAddress")?,
            masquerade: match (Masquerade::read(config)?, &ipam) {
                (_, Ipam::None) => None,
                (masquerade, _) => masquerade,
            },
            filters_source_mac: flag("macspoofchk")?,
            detects_duplicates: flag("enabledad")?,
            enabled: !flag("disableContainerInterface")?,
            mac: read_mac(config, args)?,
            dns: Dns::read(&config.get("dns"))?,
            ipam,
        };
        bridge.validate(config, args)?;
        Ok(bridge)
    }

    fn validate(&self, config: &Config, args: Option<&Args>) -> Result<()> {
        let refuse = |key, expected| Err(config.get(key).invalid(expected));
        if self.promiscuous && self.port.hairpin {
            return refuse("hairpinMode", "false when promiscMode is set");
        }
        match &self.ipam {
            Ipam::None => interface::check_without_ipam(config, args),
            _ if !self.enabled => refuse("disableContainerInterface", "false when ipam is set"),
            _ => Ok(()),
        }
    }
}

pub fn hints(config: &Config) -> Hints {
    interface::hints(config, read_bridge(config).ok().map(Wiring::Bridge))
}

/// A VLAN's gateway is on a link of its own.
fn gateway_link(config: &Config, bridge: &LinkName, vlans: Option<&Vlans>) -> Result<LinkName> {
    let Some(vlan) = vlans.and_then(|vlans| vlans.native) else {
        return Ok(bridge.clone());
    };
    let name = format!("{bridge}.{vlan}");
    LinkName::new(&name).ok_or_else(|| {
        let expected =
            format!("a shorter name, so that the VLAN's gateway {name:?} fits in 15 bytes");
        config.get("bridge").invalid(expected)
    })
}

fn read_bridge(config: &Config) -> Result<LinkName> {
    let field = config.get("bridge");
    field
        .parsed(LinkName::RULE, LinkName::new)?
        .or(LinkName::new("cni0"))
        .ok_or_else(|| field.invalid(LinkName::RULE))
}

fn read_vlans(config: &Config) -> Result<Option<Vlans>> {
    let native = config
        .get("vlan")
        .integer(0..=HIGHEST_VLAN)?
        .filter(|&id| id != 0);
    let mut trunk = config
        .get("vlanTrunk")
        .each(|item| read_trunk(&item))?
        .concat();
    trunk.sort_unstable();
    // Merged, so that a long list of overlapping spans stays within 4,094 VLANs.
    trunk.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        kept.1 = if overlaps { kept.1.max(next.1) } else { kept.1 };
        overlaps
    });
    let allows_others = config.get("preserveDefaultVlan").flag()?;
    Ok((native.is_some() || !trunk.is_empty()).then_some(Vlans {
        native,
        trunk,
        allows_others,
    }))
}

fn read_trunk(item: &Field) -> Result<Vec<(u16, u16)>> {
    let id = |key| item.get(key).integer(1..=HIGHEST_VLAN);
    let span = match (id("minID")?, id("maxID")?) {
        (None, None) => None,
        (Some(first), Some(last)) if first <= last => Some((first, last)),
        (Some(first), _) => {
            return Err(item.get("maxID").invalid(format_args!(
                "a VLAN from minID, {first}, to {HIGHEST_VLAN}"
            )));
        }
        (None, Some(_)) => return Err(item.get("minID").invalid("a VLAN, since maxID is set")),
    };
    Ok(span
        .into_iter()
        .chain(id("id")?.map(|id| (id, id)))
        .collect())
}

fn read_mac(config: &Config, args: Option<&Args>) -> Result<Option<Mac>> {
    let from_environment = interface::mac_in(args)?;
    let from_args = config.get("args").get("cni").get("mac").mac()?;
    Ok(config
        .get("runtimeConfig")
        .get("mac")
        .mac()?
        .or(from_args)
        .or(from_environment))
}
