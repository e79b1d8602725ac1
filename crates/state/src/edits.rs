//! A step's edits, in formats 2 and 3.

use std::net::IpAddr;
use std::path::PathBuf;

use cni::LinkName;
use ipnetwork::IpNetwork;
use kernel::Mac;
use netfilter::ChainName;

use crate::common::*;
use crate::convert::Convert;
use crate::link_kind::{LinkId, LinkKind};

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
    #[serde(rename = "route_by_source")]
    RouteByPolicy(routing: PolicyRouting),
    Forward(forwarding: Forwarding),
    Publish(ports: PortMappings),
    Finish(result: FinalResult),
});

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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kept_as: Option<String>,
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

disk_struct!(PolicyRouting = model::PolicyRouting {
    rules: Vec<RoutingRule>,
    routes: Vec<LinkRoute>,
    moved: Vec<LinkRoute>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    vrf: Option<Vrf>,
});

disk_struct!(
    Vrf = model::Vrf {
        name: LinkName,
        table: u32
    }
);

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
    Master(name: LinkName),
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
