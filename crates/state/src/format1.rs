//! Format 1, which the first release wrote. It is only ever read, and never changes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use cni::LinkName;
use ipnetwork::IpNetwork;
use journal::Members;
use kernel::Mac;
use netfilter::ChainName;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::common::*;
use crate::take;

pub(crate) struct Record {
    pub id: AttachmentId,
    pub placement: Placement,
    pub dead_since: Option<Stamp>,
    pub leases: Option<Leases>,
    pub interface: Option<Veth>,
    pub forwarding: Option<Forwarding>,
    pub ports: Option<PortMappings>,
    pub displaced: Option<Vec<Displacement>>,
    pub checkpoint: Option<FinalResult>,
    pub chains: Option<Vec<Chain>>,
}

impl Record {
    /// Leaves the members that it does not know.
    pub fn take(members: &mut Members) -> serde_json::Result<Self> {
        Ok(Self {
            id: take(members, "id")?,
            placement: take(members, "placement")?,
            dead_since: take(members, "dead_since")?,
            leases: take(members, "leases")?,
            interface: take(members, "interface")?,
            forwarding: take(members, "forwarding")?,
            ports: take(members, "ports")?,
            displaced: take(members, "displaced")?,
            checkpoint: take(members, "checkpoint")?,
            chains: take(members, "chains")?,
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Placement {
    pub origin: Origin,
    pub added: Stamp,
    pub sandbox: String,
    pub cookie: Option<u64>,
    pub workload: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Origin {
    pub boot_id: String,
    pub host: Option<u64>,
    /// Whether a link on the host has the attachment's tag.
    pub witnessed: bool,
}

/// What `bridge` set up.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Veth {
    pub settings: BridgeSettings,
    pub masquerade: Option<Backend>,
    pub bridge_mac: Mac,
    pub host_name: String,
    pub host_mac: Mac,
    pub mac: Mac,
    pub mac_is_final: bool,
    pub ips: Vec<IpConfig>,
    /// As the result listed them: some leave their gateway to be understood.
    pub routes: Vec<Route>,
    pub dns: Dns,
    pub ipam: Option<Invocation>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BridgeSettings {
    pub bridge: LinkName,
    pub mtu: Option<u32>,
    pub promiscuous: bool,
    pub port: PortFlags,
    pub vlans: Option<Vlans>,
    pub gateway: bool,
    pub force_address: bool,
    pub filter_source_mac: bool,
    pub detect_duplicates: bool,
    pub enabled: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Vlans {
    pub native: Option<u16>,
    pub trunk: Vec<(u16, u16)>,
    pub keep_default: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Forwarding {
    pub addresses: Vec<IpAddr>,
    pub zone: Option<String>,
    pub admin_chain: ChainName,
    pub passages: Vec<Passage>,
    pub bridge: Option<LinkName>,
    pub policy: IngressPolicy,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Passage {
    pub flavour: Flavour,
    /// Packets are no longer marked, and the old rule is known by its comment.
    #[serde(rename = "mark_bit")]
    _mark_bit: Option<IgnoredAny>,
    pub admin_accepts: Vec<IpNetwork>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Chain {
    pub input: Option<CniResult>,
    pub steps: Vec<Call>,
    pub former: Option<CniResult>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Call {
    pub configured: Invocation,
    pub sent: Option<Invocation>,
    pub result: Option<CniResult>,
}
