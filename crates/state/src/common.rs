//! The types that all formats have in common. They have been released, and never change.

use std::net::IpAddr;
use std::path::PathBuf;

use ipnetwork::IpNetwork;
use netfilter::ChainName;
use serde::{Deserialize, Serialize};

use crate::convert::Convert;

disk_struct!(
    AttachmentId = cni::AttachmentId {
        network: String,
        container: String,
        ifname: String,
    }
);

disk_struct!(
    Stamp = model::Stamp {
        boot_number: u64,
        uptime_ms: u64,
        unix_seconds: u64,
    }
);

disk_struct!(Leases = model::Leases {
    directory: PathBuf,
    sets: Vec<RangeSet>,
    addresses: Vec<IpAddr>,
    sticky: Option<String>,
});

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RangeSet(pub Vec<Range>);

impl Convert<ipam::RangeSet> for RangeSet {
    fn convert(self) -> ipam::RangeSet {
        ipam::RangeSet(self.0.convert())
    }
}

impl Convert<RangeSet> for ipam::RangeSet {
    fn convert(self) -> RangeSet {
        RangeSet(self.0.convert())
    }
}

disk_struct!(
    Range = ipam::Range {
        subnet: IpNetwork,
        start: IpAddr,
        end: IpAddr,
        gateway: IpAddr,
    }
);

/// As in a CNI result, which has no word for a route's source.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Route {
    #[serde(rename = "dst")]
    pub destination: IpNetwork,
    #[serde(rename = "gw", skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advmss: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<u8>,
}

impl Convert<kernel::Route> for Route {
    fn convert(self) -> kernel::Route {
        kernel::Route {
            destination: self.destination,
            gateway: self.gateway,
            mtu: self.mtu,
            advmss: self.advmss,
            priority: self.priority,
            table: self.table,
            scope: self.scope,
            source: None,
        }
    }
}

impl Convert<Route> for kernel::Route {
    fn convert(self) -> Route {
        Route {
            destination: self.destination,
            gateway: self.gateway,
            mtu: self.mtu,
            advmss: self.advmss,
            priority: self.priority,
            table: self.table,
            scope: self.scope,
        }
    }
}

disk_struct!(
    PortFlags = kernel::PortFlags {
        hairpin: bool,
        isolated: bool,
    }
);

disk_struct!(CniResult = cni::CniResult {
    interfaces: Vec<Interface>,
    ips: Vec<IpConfig>,
    routes: Vec<Route>,
    dns: Dns,
});

disk_struct!(Interface = cni::Interface {
    name: String,
    mac: Option<String>,
    mtu: Option<u32>,
    sandbox: Option<String>,
    socket_path: Option<String>,
    pci_id: Option<String>,
});

disk_struct!(IpConfig = cni::IpConfig {
    address: IpNetwork,
    gateway: Option<IpAddr>,
    interface: Option<usize>,
});

disk_struct!(Dns = cni::Dns {
    nameservers: Vec<String>,
    domain: Option<String>,
    search: Vec<String>,
    options: Vec<String>,
});

disk_struct!(FinalResult = model::FinalResult {
    result: CniResult,
    addresses: Vec<IpAddr>,
    repair: bool,
});

disk_struct!(
    Invocation = cni::Invocation {
        plugin: String,
        search_path: String,
        args: String,
        input: String,
    }
);

disk_enum!(Backend = netfilter::Backend { Nftables, Iptables(flavour: Flavour) });
disk_enum!(Flavour = netfilter::Flavour { Nft, Legacy });
disk_enum!(Protocol = netfilter::Protocol { Sctp, Tcp, Udp });
disk_enum!(
    Snat = netfilter::Snat {
        Never,
        Hairpin,
        Always
    }
);
disk_enum!(MasqueradeMark = netfilter::MasqueradeMark { Bit(bit: u8), Chain(chain: ChainName) });

disk_enum!(
    IngressPolicy = netfilter::IngressPolicy {
        Open,
        #[serde(rename = "same-bridge")]
        SameBridge,
        Isolated,
    }
);

disk_struct!(PortMappings = netfilter::PortMappings {
    backend: Backend,
    targets: Vec<IpNetwork>,
    mappings: Vec<Mapping>,
    snat: Snat,
    mark: MasqueradeMark,
    conditions_v4: Vec<String>,
    conditions_v6: Vec<String>,
});

disk_struct!(Mapping = netfilter::Mapping {
    protocol: Protocol,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_ip: Option<IpAddr>,
    host_port: u16,
    container_port: u16,
});

disk_struct!(Displacement = model::Displacement {
    by: String,
    ports: Vec<HostPort>,
});

disk_struct!(
    HostPort = netfilter::HostPort {
        protocol: Protocol,
        port: u16,
        address: IpAddr,
    }
);
