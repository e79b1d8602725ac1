use attachment::{BackendKind, BridgeRequest, BridgeSettings, Clues, Ipam, Vlans};
use cni::json::{Field, parse_mac};
use cni::{Args, Config, Dns, Invocation, LinkName, Result, Version};
use ipam::Request;
use kernel::{Mac, PortFlags};

const HOST_LOCAL: &str = "host-local";
const HIGHEST_VLAN: u16 = 4094;

/// `args` is `None` for STATUS, which is about no container.
pub fn read(config: &Config, args: Option<&Args>) -> Result<BridgeRequest> {
    let (settings, ipam) = (read_settings(config)?, read_ipam(config, args)?);
    match (&ipam, args) {
        (Ipam::None, Some(_)) if config.version < Version::LISTS => {
            return Err(config
                .get("cniVersion")
                .invalid("0.3.0 or later, for a result without an address"));
        }
        (Ipam::None, Some(args)) => args.refuse_unknown(&[])?,
        (Ipam::None, None) => {}
        _ if !settings.enabled => {
            return Err(config
                .get("disableContainerInterface")
                .invalid("false when ipam is set"));
        }
        _ => {}
    }
    Ok(BridgeRequest {
        mac: read_mac(config, args)?,
        default_route: config.get("isDefaultGateway").flag()?,
        masquerade: config.get("ipMasq").flag()? && !matches!(ipam, Ipam::None),
        masquerade_backend: config.get("ipMasqBackend").choice(&BackendKind::NAMES)?,
        dns: Dns::read(&config.get("dns"))?,
        settings,
        ipam,
    })
}

/// What DEL and GC can use of a configuration. A setting that ADD refused must not fail them.
pub fn clues(config: &Config) -> Clues {
    let mut clues = Clues::from(config);
    clues.bridge = read_bridge(config).ok();
    let kind = config.get("ipam").get("type");
    match kind.text() {
        Ok(Some(HOST_LOCAL)) => clues.lease_directory = ipam::lease_directory(config).ok(),
        Ok(Some(_)) => {
            clues.ipam = Invocation::new(&kind, config.document.clone())
                .ok()
                .filter(|ipam| ipam.locate().is_ok())
        }
        _ => {}
    }
    clues
}

fn read_bridge(config: &Config) -> Result<LinkName> {
    let field = config.get("bridge");
    field
        .parsed(LinkName::RULE, LinkName::new)?
        .or(LinkName::new("cni0"))
        .ok_or_else(|| field.invalid(LinkName::RULE))
}

fn read_settings(config: &Config) -> Result<BridgeSettings> {
    let flag = |key| config.get(key).flag();
    let settings = BridgeSettings {
        bridge: read_bridge(config)?,
        mtu: config
            .get("mtu")
            .integer(0..=65535)?
            .filter(|&mtu| mtu != 0),
        promiscuous: flag("promiscMode")?,
        port: PortFlags {
            hairpin: flag("hairpinMode")?,
            isolated: flag("portIsolation")?,
        },
        vlans: read_vlans(config)?,
        gateway: flag("isGateway")? | flag("isDefaultGateway")?,
        force_address: flag("forceAddress")?,
        filter_source_mac: flag("macspoofchk")?,
        detect_duplicates: flag("enabledad")?,
        enabled: !flag("disableContainerInterface")?,
    };
    if settings.mtu.is_some_and(|mtu| mtu < 68) {
        return Err(config.get("mtu").invalid("at least 68"));
    }
    if settings.promiscuous && settings.port.hairpin {
        return Err(config
            .get("hairpinMode")
            .invalid("false when promiscMode is set"));
    }
    if let Some(name) = settings
        .vlan_gateway()
        .filter(|name| LinkName::new(name).is_none())
    {
        return Err(config.get("bridge").invalid(format_args!(
            "a shorter name, so that the VLAN's gateway {name:?} fits in 15 bytes"
        )));
    }
    Ok(settings)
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
    let keep_default = config.get("preserveDefaultVlan").flag()?;
    Ok((native.is_some() || !trunk.is_empty()).then_some(Vlans {
        native,
        trunk,
        keep_default,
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

fn read_ipam(config: &Config, args: Option<&Args>) -> Result<Ipam> {
    let kind = config.get("ipam").get("type");
    Ok(match (kind.text()?, args) {
        (None, _) => Ipam::None,
        (Some(HOST_LOCAL), Some(args)) => Ipam::Local(Box::new(Request::read(config, args)?)),
        (Some(HOST_LOCAL), None) => Ipam::Local(Box::new(Request::read_settings(config)?)),
        (Some(_), _) => Ipam::Delegated(Invocation::new(&kind, config.document.clone())?),
    })
}

fn read_mac(config: &Config, args: Option<&Args>) -> Result<Option<Mac>> {
    let from_environment = args
        .map(|args| args.parsed("MAC", "a unicast MAC address", parse_mac))
        .transpose()?
        .flatten();
    let from_args = config.get("args").get("cni").get("mac").mac()?;
    Ok(config
        .get("runtimeConfig")
        .get("mac")
        .mac()?
        .or(from_args)
        .or(from_environment))
}
