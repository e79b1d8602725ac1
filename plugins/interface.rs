//! What the plugins that make an interface have in common.

use cni::json::{Field, parse_mac};
use cni::{Args, CniResult, Config, Dns, Interface, Invocation, Result, Target, Version};
use kernel::{Family, Mac};
use model::{
    Address, Attribute, Edit, Facts, Hints, Hold, Ipam, LinkId, LinkKind, LinkSysctl, Standalone,
    Wiring,
};

use crate::{host_local, static_ipam};

/// Ours run in this process, and any other as a program.
pub fn read_ipam(config: &Config, args: Option<&Args>) -> Result<Ipam> {
    let kind = config.get("ipam").get("type");
    Ok(match kind.text()? {
        None => Ipam::None,
        Some(host_local::NAME) => host_local::read_ipam(config, args)?,
        Some(static_ipam::NAME) => Ipam::Fixed(Box::new(static_ipam::read(config, args)?)),
        Some(_) => Ipam::External(Invocation::new(config, &kind, &config.document)?),
    })
}

/// For a plugin that cannot do without.
pub fn require_ipam(config: &Config, args: Option<&Args>) -> Result<Ipam> {
    match read_ipam(config, args)? {
        Ipam::None => Err(config.get("ipam").get("type").invalid("an IPAM plugin")),
        ipam => Ok(ipam),
    }
}

/// The checks that an IPAM plugin would have made, for an interface that gets no address.
pub fn check_without_ipam(config: &Config, args: Option<&Args>) -> Result<()> {
    match args {
        Some(_) if config.version < Version::LISTS => Err(config
            .get("cniVersion")
            .invalid("0.3.0 or later, for a result without an address")),
        Some(args) => args.refuse_unknown(&[]),
        None => Ok(()),
    }
}

pub fn hints(config: &Config, wiring: Option<Wiring>) -> Hints {
    let mut hints = Hints {
        wiring,
        ..Hints::of(config)
    };
    let kind = config.get("ipam").get("type");
    match kind.text() {
        Ok(Some(host_local::NAME)) => hints.lease_directory = ipam::lease_directory(config).ok(),
        Ok(Some(static_ipam::NAME) | None) | Err(_) => {}
        Ok(Some(_)) => hints.external_ipam = Invocation::new(config, &kind, &config.document).ok(),
    }
    hints
}

/// Zero leaves it to the kernel.
pub fn read_mtu(field: &Field) -> Result<Option<u32>> {
    match field.integer(0..=65535)? {
        Some(1..68) => Err(field.invalid("at least 68")),
        mtu => Ok(mtu.filter(|&mtu| mtu != 0)),
    }
}

/// The MAC that the runtime gives in `CNI_ARGS`.
pub fn mac_in(args: Option<&Args>) -> Result<Option<Mac>> {
    args.map_or(Ok(None), |args| {
        args.parsed("MAC", "a unicast MAC address", parse_mac)
    })
}

/// The capability's wins over that, and that over the key.
pub fn read_mac(config: &Config, args: Option<&Args>) -> Result<Option<Mac>> {
    Ok((config.get("runtimeConfig").get("mac").mac()?)
        .or(mac_in(args)?)
        .or(config.get("mac").mac()?))
}

pub fn set(link: &LinkId, attributes: impl IntoIterator<Item = Option<Attribute>>) -> Vec<Edit> {
    let attributes = attributes.into_iter().flatten();
    attributes.map(|one| Edit::Set(link.clone(), one)).collect()
}

pub fn before_up(family: Family, name: &str, on: bool) -> Attribute {
    Attribute::BeforeUp(LinkSysctl::new(family, name, on))
}

/// Makes the container's veth pair. `first` is set on the host's end before it comes up.
pub fn veth(facts: &Facts, first: Option<Attribute>, mtu: Option<u32>) -> Result<Vec<Edit>> {
    let (name, mac) = facts.host.host_end()?;
    let kind = LinkKind::Veth {
        name,
        mac: Some(mac),
        peer: LinkId::Container,
    };
    let attributes = [
        first,
        mtu.map(|mtu| Attribute::Mtu(mtu, Hold::Always)),
        Some(Attribute::IgnoresRouters),
        Some(Attribute::Up),
    ];
    let mut edits = vec![Edit::Make(LinkId::HostEnd, kind)];
    edits.extend(set(&LinkId::HostEnd, attributes));
    Ok(edits)
}

pub fn addresses(granted: &CniResult, detects_duplicates: bool) -> impl Iterator<Item = Edit> {
    granted.ips.iter().map(move |ip| {
        let address = Address {
            network: ip.address,
            detects_duplicates,
        };
        Edit::Address(LinkId::Container, address)
    })
}

pub fn routes(granted: &CniResult) -> impl Iterator<Item = Edit> {
    (granted.complete_routes()).map(|route| Edit::Route(LinkId::Container, route))
}

/// Makes an interface that has no end on the host, with what IPAM has granted.
pub fn standalone(
    kind: Standalone,
    attributes: impl IntoIterator<Item = Option<Attribute>>,
    granted: Option<&CniResult>,
) -> Vec<Edit> {
    let (link, granted) = (LinkId::Container, granted_to(0, granted));
    let mut edits = vec![Edit::Make(link.clone(), LinkKind::Standalone(kind))];
    edits.extend(set(
        &link,
        attributes.into_iter().chain([Some(Attribute::Up)]),
    ));
    // Other hosts may share the wire, and have the address.
    edits.extend(addresses(&granted, true));
    edits.extend(routes(&granted));
    if !granted.ips.is_empty() {
        edits.push(Edit::Granted(granted));
    }
    edits
}

/// The result for such an interface. With `dns`, IPAM's name servers are left out.
pub fn standalone_result(facts: &Facts, dns: Option<&Dns>) -> Result<CniResult> {
    let mut inside = in_container(facts.target, facts.spec.container_mac());
    if inside.mac.is_none() {
        // Some kinds have their parent's, or their hardware's.
        inside.mac = facts
            .host
            .link(&LinkId::Container)?
            .and_then(|link| link.hardware_address());
    }
    let granted = facts.spec.granted.clone().unwrap_or_default();
    Ok(CniResult {
        interfaces: vec![inside],
        dns: dns.cloned().unwrap_or(granted.dns),
        ..granted
    })
}

/// What the plugin's own IPAM has granted. Without one, any addresses in a result are a later plugin's.
pub fn own_grant<'a>(ipam: &Ipam, facts: &Facts<'a>) -> Option<&'a CniResult> {
    facts.granted.filter(|_| !matches!(ipam, Ipam::None))
}

/// What IPAM granted, for the interface that has the place `index` in the result.
pub fn granted_to(index: usize, granted: Option<&CniResult>) -> CniResult {
    let mut result = granted.cloned().unwrap_or_default();
    result.interfaces.clear();
    for ip in &mut result.ips {
        ip.interface = Some(index);
    }
    result
}

pub fn on_host(name: &str, mac: Option<Mac>) -> Interface {
    Interface {
        name: name.into(),
        mac: mac.map(String::from),
        ..Interface::default()
    }
}

pub fn in_container(target: &Target, mac: Option<Mac>) -> Interface {
    Interface {
        sandbox: Some(target.sandbox.clone()),
        ..on_host(&target.id.ifname, mac)
    }
}

/// The two ends of the container's veth, as a result lists them.
pub fn veth_ends(facts: &Facts) -> [Interface; 2] {
    let (name, mac) = facts.spec.host_end().unzip();
    [
        on_host(name.unwrap_or_default(), mac),
        in_container(facts.target, facts.spec.container_mac()),
    ]
}
