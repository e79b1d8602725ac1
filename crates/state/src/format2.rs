//! Format 2, which this release writes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use cni::LinkName;
use ipnetwork::IpNetwork;
use journal::Members;
use kernel::Mac;
use model::Record;
use netfilter::ChainName;
use serde::{Deserialize, Serialize};
use serde_json::value::to_raw_value;

use crate::common::*;
use crate::convert::Convert;

/// Each plugin's edits are a member of their own, so that a later plugin does not write them again.
const STEP_PREFIX: &str = "plugin.";

/// The members besides those.
const FIXED: [&str; 11] = [
    "id",
    "placement",
    "dead_since",
    "partial",
    "claimed",
    "displaced",
    "chains",
    "deferred",
    "rebuild",
    "own_mac",
    "search_path",
];

/// Whether a member of this name has a meaning.
pub(crate) fn defines(name: &str) -> bool {
    name.starts_with(STEP_PREFIX) || FIXED.contains(&name)
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Step {
    /// Its place in the chain.
    place: usize,
    edits: Vec<Edit>,
}

/// Reads a record, and leaves the members that it does not know.
pub(crate) fn take(members: &mut Members) -> serde_json::Result<Record> {
    let plugins = members
        .keys()
        .filter_map(|name| name.strip_prefix(STEP_PREFIX));
    let mut steps = Vec::new();
    for plugin in plugins.map(String::from).collect::<Vec<_>>() {
        let Step { place, edits } = crate::take(members, &format!("{STEP_PREFIX}{plugin}"))?;
        let edits = edits.convert();
        steps.push((place, model::Step { plugin, edits }));
    }
    steps.sort_by_key(|&(place, _)| place);
    let displaced: Option<Vec<Displacement>> = crate::take(members, "displaced")?;
    let chains: Option<Vec<Chain>> = crate::take(members, "chains")?;
    Ok(Record {
        id: crate::take::<AttachmentId>(members, "id")?.convert(),
        placement: crate::take::<Placement>(members, "placement")?.convert(),
        dead_since: crate::take::<Option<Stamp>>(members, "dead_since")?.convert(),
        is_partial: crate::take::<Option<bool>>(members, "partial")?.unwrap_or_default(),
        steps: steps.into_iter().map(|(_, step)| step).collect(),
        claimed: crate::take::<Option<ClaimTimes>>(members, "claimed")?.convert(),
        displaced: displaced.unwrap_or_default().convert(),
        chains: chains.unwrap_or_default().convert(),
        is_deferred: crate::take::<Option<bool>>(members, "deferred")?.unwrap_or_default(),
        rebuild: crate::take::<Option<Rebuild>>(members, "rebuild")?.convert(),
        own_mac: crate::take::<Option<OwnMac>>(members, "own_mac")?.convert(),
        search_path: crate::take(members, "search_path")?,
    })
}

/// A member that is `null` is not written.
pub(crate) fn members(record: Record) -> serde_json::Result<Members> {
    fn raw<Disk: Serialize>(
        value: impl Convert<Disk>,
    ) -> serde_json::Result<Box<serde_json::value::RawValue>> {
        to_raw_value(&value.convert())
    }
    fn unless_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
        (!items.is_empty()).then_some(items)
    }
    let Record {
        id,
        placement,
        dead_since,
        is_partial,
        steps,
        claimed,
        displaced,
        chains,
        is_deferred,
        rebuild,
        own_mac,
        search_path,
    } = record;
    let fixed = [
        ("id", raw::<AttachmentId>(id)?),
        ("placement", raw::<Placement>(placement)?),
        ("dead_since", raw::<Option<Stamp>>(dead_since)?),
        ("partial", to_raw_value(&is_partial.then_some(true))?),
        ("claimed", raw::<Option<ClaimTimes>>(claimed)?),
        (
            "displaced",
            raw::<Option<Vec<Displacement>>>(unless_empty(displaced))?,
        ),
        ("chains", raw::<Option<Vec<Chain>>>(unless_empty(chains))?),
        ("deferred", to_raw_value(&is_deferred.then_some(true))?),
        ("rebuild", raw::<Option<Rebuild>>(rebuild)?),
        ("own_mac", raw::<Option<OwnMac>>(own_mac)?),
        ("search_path", to_raw_value(&search_path)?),
    ];
    let mut members = Members::from(fixed.map(|(name, value)| (name.into(), value)));
    for (place, model::Step { plugin, edits }) in steps.into_iter().enumerate() {
        let edits = edits.convert();
        let step = to_raw_value(&Step { place, edits })?;
        members.insert(format!("{STEP_PREFIX}{plugin}"), step);
    }
    Ok(members)
}

disk_struct!(Placement = model::Placement {
    origin: Origin,
    added: Stamp,
    sandbox: String,
    cookie: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    foreign_veth: Option<u32>,
    workload: BTreeMap<String, String>,
});

disk_struct!(Rebuild = model::Rebuild {
    is_in_place: bool,
    replayed: usize,
    failure: Option<String>,
});

disk_struct!(
    OwnMac = model::OwnMac {
        mac: Mac,
        machine: String,
    }
);

disk_struct!(Origin = model::Origin {
    boot_id: String,
    host: Option<u64>,
    tag: Tag,
});

disk_enum!(Tag = model::Tag { Nowhere, OnHost, InNamespace(id: i32) });

disk_struct!(
    ClaimTimes = model::ClaimTimes {
        first: Stamp,
        latest: Stamp,
    }
);

disk_enum!(Edit = model::Edit {
    Lease(leases: Leases),
    ExternalIpam(plugin: Invocation),
    Granted(granted: CniResult),
    Make(link: LinkId, kind: LinkKind),
    Set(link: LinkId, attribute: Attribute),
    Address(link: LinkId, address: Address),
    Route(link: LinkId, route: LinkRoute),
    Unroute(link: LinkId, route: LinkRoute),
    IpForwarding(family: Family),
    Masquerade(backend: Backend),
    KeepSource(subnets: Vec<IpNetwork>),
    FilterSourceMac,
    Override(overrides: Overrides),
    Limit(limits: RateLimits),
    RouteBySource(routing: SourceRouting),
    Forward(forwarding: Forwarding),
    Publish(ports: PortMappings),
    Finish(result: FinalResult),
});

disk_enum!(LinkId = model::LinkId {
    Shared(name: LinkName),
    PeerOf(name: LinkName),
    HostEnd,
    Container,
    Loopback,
});

disk_enum!(LinkKind = model::LinkKind {
    Bridge { mac: Mac, mtu: Option<u32> },
    Veth { name: String, mac: Option<Mac>, peer: LinkId },
    Stacked(stacked: Stacked),
});

disk_struct!(Stacked = model::Stacked {
    parent: LinkName,
    parent_side: Side,
    stacking: Stacking,
    broadcast_queue: Option<u32>,
});

disk_enum!(Side = model::Side { Host, Container });
disk_enum!(Stacking = kernel::Stacking { Macvlan(mode: MacvlanMode), Ipvlan(mode: IpvlanMode) });
disk_enum!(
    MacvlanMode = kernel::MacvlanMode {
        Private,
        Vepa,
        Bridge,
        Passthru
    }
);
disk_enum!(IpvlanMode = kernel::IpvlanMode { L2, L3, L3s });

disk_struct!(LinkRoute = kernel::Route {
    #[serde(rename = "dst")]
    destination: IpNetwork,
    #[serde(rename = "gw", skip_serializing_if = "Option::is_none")]
    gateway: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    advmss: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scope: Option<u8>,
    #[serde(rename = "src", skip_serializing_if = "Option::is_none")]
    source: Option<IpAddr>,
});

disk_struct!(Overrides = model::Overrides {
    settings: Vec<LinkSetting>,
    replaced: Vec<LinkSetting>,
    backup_directory: PathBuf,
    sysctls: Vec<Sysctl>,
});

disk_enum!(LinkSetting = model::LinkSetting {
    Mac(mac: Mac),
    Promiscuous(on: bool),
    Mtu(mtu: u32),
    AllMulticast(on: bool),
    QueueLength(length: u32),
});

disk_struct!(Sysctl = model::Sysctl {
    path: String,
    value: String,
    replaced: Option<String>,
});

disk_struct!(RateLimits = model::RateLimits {
    ingress: Option<TokenBucket>,
    egress: Option<EgressLimit>,
});

disk_struct!(
    EgressLimit = model::EgressLimit {
        bucket: TokenBucket,
        ifb: String,
        mac: Mac,
    }
);

disk_struct!(
    TokenBucket = kernel::TokenBucket {
        bytes_per_second: u64,
        buffer: u32,
        limit: u32,
    }
);

disk_struct!(SourceRouting = model::SourceRouting {
    rules: Vec<RoutingRule>,
    routes: Vec<LinkRoute>,
    moved: Vec<LinkRoute>,
});

disk_struct!(RoutingRule = kernel::RoutingRule {
    source: Option<IpAddr>,
    table: u32,
});

disk_enum!(Attribute = model::Attribute {
    Up,
    Mac(mac: Mac, hold: Hold),
    Mtu(mtu: u32, hold: Hold),
    Promiscuous,
    FiltersVlans,
    PortOf(port: BridgePort),
    IgnoresRouters,
    BeforeUp(sysctl: LinkSysctl),
    Exclusive(exclusive: Exclusive),
});

disk_enum!(Hold = model::Hold { Always, AtFirst });
disk_enum!(Family = kernel::Family { V4, V6 });

disk_struct!(BridgePort = model::BridgePort {
    bridge: LinkName,
    flags: PortFlags,
    vlans: Option<Vlans>,
});

disk_struct!(Vlans = model::Vlans {
    native: Option<u16>,
    trunk: Vec<(u16, u16)>,
    allows_others: bool,
});

disk_struct!(
    LinkSysctl = model::LinkSysctl {
        family: Family,
        name: String,
        on: bool,
    }
);

disk_struct!(Exclusive = model::Exclusive {
    spared: Vec<IpNetwork>,
    replaces: bool,
});

disk_struct!(
    Address = model::Address {
        network: IpNetwork,
        detects_duplicates: bool,
    }
);

disk_struct!(Forwarding = netfilter::Forwarding {
    addresses: Vec<IpAddr>,
    zone: Option<String>,
    admin_chain: ChainName,
    passages: Vec<Passage>,
    bridge: Option<LinkName>,
    policy: IngressPolicy,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    admits_published: bool,
});

disk_struct!(Passage = netfilter::Passage {
    flavour: Flavour,
    admin_accepts: Vec<IpNetwork>,
});

disk_struct!(Chain = model::Chain {
    input: Option<CniResult>,
    calls: Vec<Call>,
    former: Option<CniResult>,
});

disk_struct!(Call = model::Call {
    configured: Invocation,
    sent: Option<Invocation>,
    result: Option<CniResult>,
    in_process: bool,
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_member_that_is_written_is_defined() {
        let id = cni::AttachmentId::new("net", "web", "eth0").unwrap();
        let written = members(Record::new(id)).unwrap();
        let mut fixed = FIXED;
        fixed.sort_unstable();
        assert_eq!(Vec::from_iter(written.keys()), fixed);
    }
}
