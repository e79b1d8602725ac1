//! The `ipam` section of a configuration, with what the runtime adds to it.

use std::net::IpAddr;
use std::path::{self, PathBuf};

use cni::json::{Field, parse_address, parse_cidr};
use cni::{Args, CniResult, Code, Config, Dns, IpConfig, Result, Version};

use crate::{Range, RangeSet, resolv_conf};

const DEFAULT_DATA_DIRECTORY: &str = "/var/lib/cni/networks";
const RANGE_LIMIT: usize = 1024;
/// Each address is a name on the container's link, and the kernel bounds their total size.
const SET_LIMIT: usize = 64;
const ADDRESS_RULE: &str = "an IP address, with or without a prefix length";

/// What one attachment asks of host-local.
#[derive(Clone, Debug)]
pub struct Request {
    pub directory: PathBuf,
    /// One address comes from each.
    pub sets: Vec<RangeSet>,
    /// Addresses that the caller insists on, at most one in each set.
    pub asked: Vec<IpAddr>,
    /// Names the workload, so that it can inherit its dead predecessor's addresses.
    pub sticky: Option<String>,
    sticky_keys: Vec<String>,
    /// The result, still without addresses.
    template: CniResult,
    resolv_conf: Option<PathBuf>,
}

/// Where a network's leases are. DEL needs no more than this.
pub fn lease_directory(config: &Config) -> Result<PathBuf> {
    let field = config.get("ipam").get("dataDir");
    // The journal outlives the working directory.
    let directory = field.parsed("a path", |text| {
        path::absolute(text).ok().filter(|_| !text.contains('\0'))
    })?;
    Ok(directory
        .unwrap_or(DEFAULT_DATA_DIRECTORY.into())
        .join(&config.network))
}

impl Request {
    /// For ADD and CHECK, which need a range.
    pub fn read(config: &Config, args: &Args) -> Result<Self> {
        let mut request = Self::read_settings(config)?;
        if request.sets.is_empty() {
            return Err(config
                .get("ipam")
                .get("ranges")
                .invalid("at least one range; no IP ranges specified"));
        }
        args.refuse_unknown(&request.sticky_keys)?;
        let values: Option<Vec<_>> = request
            .sticky_keys
            .iter()
            .map(|key| Some(format!("{key}={}", args.get(key)?)))
            .collect();
        request.sticky = values
            .filter(|values| !values.is_empty())
            .map(|values| values.join(";"));
        request.read_asked(config, args)?;
        Ok(request)
    }

    /// For STATUS, which lacks the ranges that come from the runtime.
    pub fn read_settings(config: &Config) -> Result<Self> {
        let ipam = config.get("ipam");
        Ok(Self {
            directory: lease_directory(config)?,
            sets: read_sets(config)?,
            asked: Vec::new(),
            sticky: None,
            sticky_keys: ipam.get("stickyBy").texts()?,
            template: CniResult {
                routes: cni::read_routes(&ipam.get("routes"))?,
                ..CniResult::default()
            },
            resolv_conf: ipam.get("resolvConf").text()?.map(PathBuf::from),
        })
    }

    fn read_asked(&mut self, config: &Config, args: &Args) -> Result<()> {
        let parse = |text: &str| parse_address(text).or_else(|| Some(parse_cidr(text)?.ip()));
        let mut asked = Vec::from_iter(
            args.parsed("IP", ADDRESS_RULE, parse)?
                .map(|ip| (ip, "IP in CNI_ARGS".to_owned())),
        );
        for list in [
            config.get("args").get("cni").get("ips"),
            config.get("runtimeConfig").get("ips"),
        ] {
            let items = list.each(|item| {
                Ok(item
                    .parsed(ADDRESS_RULE, parse)?
                    .map(|ip| (ip, item.path().to_owned())))
            })?;
            asked.extend(items.into_iter().flatten());
        }
        for (address, source) in asked {
            let refuse = |why: &str| {
                Err(Code::INVALID_CONFIG
                    .because(format_args!("{source} asks for {address}, which {why}")))
            };
            match self.sets.iter().find(|set| set.offers(address)) {
                None if self.sets.iter().any(|set| set.is_gateway(address)) => {
                    return refuse("is the subnet's gateway");
                }
                None => return refuse("is in none of the ranges"),
                Some(_) if self.asked.contains(&address) => {}
                Some(set) if self.asked.iter().any(|&other| set.offers(other)) => {
                    return refuse("is the second address asked of one range set");
                }
                Some(_) => self.asked.push(address),
            }
        }
        Ok(())
    }

    /// The name servers of `resolvConf`, if that is set.
    pub fn dns(&self) -> Result<Dns> {
        self.resolv_conf
            .as_deref()
            .map_or(Ok(Dns::default()), resolv_conf::read)
    }

    /// The addresses and routes of a container that holds `addresses`.
    pub fn result(&self, addresses: &[IpAddr]) -> CniResult {
        let grant =
            |&address| -> Option<IpConfig> { self.sets.iter().find_map(|set| set.grant(address)) };
        CniResult {
            ips: addresses.iter().filter_map(grant).collect(),
            ..self.template.clone()
        }
    }
}

fn read_sets(config: &Config) -> Result<Vec<RangeSet>> {
    let ipam = config.get("ipam");
    let mut seen: Vec<Range> = Vec::new();
    let mut read_range = |field: &Field| {
        let range = Range::read(field)?;
        if let Some(other) = seen.iter().find(|other| other.overlaps(&range)) {
            return Err(field
                .get("subnet")
                .invalid(format_args!("a range that does not overlap {other}")));
        }
        if seen.len() == RANGE_LIMIT {
            return Err(field.invalid(format_args!(
                "no more than the limit of {RANGE_LIMIT} ranges"
            )));
        }
        seen.push(range);
        Ok(range)
    };
    let mut sets = config
        .get("runtimeConfig")
        .get("ipRanges")
        .each(|set| read_set(&set, &mut read_range))?;
    if ipam.get("subnet").is_set() {
        sets.push(RangeSet(vec![read_range(&ipam)?]));
    }
    sets.extend(
        ipam.get("ranges")
            .each(|set| read_set(&set, &mut read_range))?,
    );

    let v4 = sets
        .iter()
        .filter(|set| set.0.iter().any(|range| range.subnet.is_ipv4()))
        .count();
    if config.version < Version::LISTS && (v4 > 1 || sets.len() - v4 > 1) {
        return Err(config
            .get("cniVersion")
            .invalid("0.3.0 or later, for more than one address of a family"));
    }
    if sets.len() > SET_LIMIT {
        return Err(ipam.get("ranges").invalid(format_args!(
            "no more than the limit of {SET_LIMIT} range sets"
        )));
    }
    Ok(sets)
}

fn read_set(set: &Field, read_range: &mut impl FnMut(&Field) -> Result<Range>) -> Result<RangeSet> {
    let ranges = set.each(|range| read_range(&range))?;
    match ranges.first() {
        None => Err(set.invalid("at least one range")),
        Some(first)
            if ranges
                .iter()
                .any(|range| range.subnet.is_ipv4() != first.subnet.is_ipv4()) =>
        {
            Err(set.invalid("ranges of one address family"))
        }
        Some(_) => Ok(RangeSet(ranges)),
    }
}
