//! Gives the addresses that its keys or the runtime name. It keeps nothing, so it needs no engine.

#[cfg(test)]
mod tests;

use std::net::IpAddr;

use cni::json::{Field, parse_address, parse_cidr};
use cni::{Answer, Args, CniResult, Code, Config, Dns, IpConfig, Result, Target, Verbs, Version};
use ipnetwork::IpNetwork;
use kernel::Family;
use model::{Definition, Hints, Ipam, Part};
use settings::Settings;

use crate::host_local::IpamOnly;

pub const NAME: &str = "static";

pub const DEFINITION: Definition = Definition {
    name: NAME,
    part: Part::Leases,
    read: |config, args| {
        Ok(Box::new(IpamOnly(Ipam::Fixed(Box::new(read(
            config, args,
        )?)))))
    },
    hints: Hints::of,
};

pub const KEYS: &[&str] = &[
    "addresses.address",
    "addresses.gateway",
    "dns.domain",
    "dns.nameservers",
    "dns.options",
    "dns.search",
    "routes.advmss",
    "routes.dst",
    "routes.gw",
    "routes.mtu",
    "routes.priority",
    "routes.scope",
    "routes.table",
];

/// The program, for foreign interface plugins. Ours call [`read`].
pub struct Static;

impl Verbs for Static {
    fn name(&self) -> &str {
        NAME
    }

    fn add(&self, config: &Config, target: &Target, answer: Answer) -> Result<()> {
        let settings = Settings::load(crate::VOCABULARY);
        (settings.problem_of(&config.network).cloned()).map_or(Ok(()), Err)?;
        answer(&(settings.overrides).read(NAME, config, |config| read(config, Some(&target.args)))?)
    }

    fn check(&self, config: &Config, target: &Target) -> Result<()> {
        // The file's addresses may have changed since ADD, so there is nothing to hold them to.
        if Settings::load(crate::VOCABULARY)
            .overrides
            .apply(NAME, config)
            .is_some()
        {
            return config.require_previous().map(drop);
        }
        let wanted = read(config, Some(&target.args))?;
        let previous = config.require_previous()?;
        for ip in &wanted.ips {
            let address = ip.address.ip();
            if let Some(gateway) = ip.gateway
                && let Some(given) = previous.ips.iter().find(|one| one.address.ip() == address)
                && given.gateway != ip.gateway
            {
                return Err(Code::OTHER.because(format_args!(
                    "prevResult does not give {address} the gateway {gateway}"
                )));
            }
        }
        Ok(())
    }

    fn del(&self, _: &Config, _: &Target) -> Result<()> {
        Ok(())
    }

    fn gc(&self, _: &Config) -> Result<()> {
        Ok(())
    }

    fn status(&self, config: &Config) -> Result<()> {
        let overrides = Settings::load(crate::VOCABULARY).overrides;
        overrides.read_leniently(NAME, config, |config| read(config, None).map(drop))
    }
}

/// The runtime's lists each take the place of all else, and `CNI_ARGS` adds to the keys.
pub fn read(config: &Config, args: Option<&Args>) -> Result<CniResult> {
    let ipam = config.get("ipam");
    if !ipam.is_set() {
        return Err(ipam.invalid("an object"));
    }
    let listed = |field: Field| field.each(|item| Ok(ip(item.cidr()?, None)));
    let from_capability = listed(config.get("runtimeConfig").get("ips"))?;
    let from_args = listed(config.get("args").get("cni").get("ips"))?;
    let from_environment = args.map(from_environment).transpose()?;
    let mut lists = [from_capability, from_args].into_iter();
    let ips = match lists.find(|list| !list.is_empty()) {
        Some(list) => list,
        None => {
            let mut ips = ipam.get("addresses").each(|item| {
                Ok(ip(
                    item.get("address").cidr()?,
                    item.get("gateway").address()?,
                ))
            })?;
            ips.extend(from_environment.into_iter().flatten());
            ips
        }
    };
    let count = |family: Family| ips.iter().filter(|ip| family.has(ip.address.ip())).count();
    if config.version < Version::LISTS && Family::BOTH.into_iter().any(|one| count(one) > 1) {
        let expected = "0.3.0 or later, for more than one address of a family";
        return Err(config.get("cniVersion").invalid(expected));
    }
    Ok(CniResult {
        interfaces: Vec::new(),
        ips,
        routes: cni::read_routes(&ipam.get("routes"))?,
        dns: Dns::read(&ipam.get("dns"))?,
    })
}

fn ip(address: IpNetwork, gateway: Option<IpAddr>) -> IpConfig {
    IpConfig {
        address,
        gateway,
        interface: None,
    }
}

/// Each address gets the last gateway that is in its subnet.
fn from_environment(args: &Args) -> Result<Vec<IpConfig>> {
    fn list<T>(text: &str, parse: fn(&str) -> Option<T>) -> Option<Vec<T>> {
        text.split(',').map(|item| parse(item.trim())).collect()
    }
    args.refuse_unknown(&["GATEWAY".into()])?;
    let addresses = args.parsed("IP", "CIDR notation, such as 10.1.0.2/24", |text| {
        list(text, parse_cidr)
    })?;
    let gateways = args.parsed("GATEWAY", "IP addresses", |text| list(text, parse_address))?;
    let gateways = gateways.unwrap_or_default();
    let with_gateway = |address: IpNetwork| {
        let gateway = gateways.iter().rfind(|&&one| address.contains(one));
        ip(address, gateway.copied())
    };
    Ok(addresses.into_iter().flatten().map(with_gateway).collect())
}
