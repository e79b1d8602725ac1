//! From format 1, which had a member for each plugin, to edits.
//!
//! This says what the first release meant by its records. It must not follow later changes to the
//! plugins' plans.

use cni::{CniResult, LinkName, digest};
use ipnetwork::IpNetwork;
use kernel::{Family, PortFlags};
use model::{
    Address, Attribute, BridgePort, Call, Chain, ClaimTimes, Edit, Exclusive, Hold, Leases, LinkId,
    LinkKind, LinkSysctl, Origin, Placement, Record, Stamp, Tag, Vlans,
};
use netfilter::{Forwarding, Passage};

use crate::convert::Convert;
use crate::format1 as old;

pub(crate) fn from_format1(old: old::Record) -> Record {
    let mut record = Record {
        placement: placement(old.placement),
        dead_since: old.dead_since.convert(),
        // That release did not note whether it had lost a journal.
        is_partial: true,
        chains: old.chains.into_iter().flatten().map(chain).collect(),
        ..Record::new(old.id.convert())
    };
    let leases: Option<Leases> = old.leases.convert();
    let leaser = match &old.interface {
        Some(veth) if veth.ipam.is_none() => "bridge",
        _ => "host-local",
    };
    if let Some(veth) = old.interface {
        record.set_edits("bridge", interface(veth, leases.as_ref()));
    }
    if let Some(leases) = leases {
        record.set_leases(leaser, leases);
    }
    let edits = [
        (
            "firewall",
            old.forwarding.map(forwarding).map(Edit::Forward),
        ),
        ("portmap", old.ports.convert().map(Edit::Publish)),
        ("checkpoint", old.checkpoint.convert().map(Edit::Finish)),
    ];
    for (plugin, edit) in edits {
        record.set_edits(plugin, Vec::from_iter(edit));
    }
    if record.has(model::Part::Ports) {
        record.displaced = old.displaced.unwrap_or_default().convert();
        record.claimed = Some(claim_times(&record));
    }
    record
}

/// A repeated ADD took a port without a note of when. Only the loser's record tells, so a loser is
/// dated before any boot.
fn claim_times(record: &Record) -> ClaimTimes {
    let first = record.placement.added;
    let mut latest = first;
    if !record.displaced.is_empty() {
        latest = Stamp {
            boot_number: 0,
            ..first
        };
    }
    ClaimTimes { first, latest }
}

fn placement(old: old::Placement) -> Placement {
    let old::Origin {
        boot_id,
        host,
        witnessed,
    } = old.origin;
    let tag = if witnessed { Tag::OnHost } else { Tag::Nowhere };
    Placement {
        origin: Origin { boot_id, host, tag },
        added: old.added.convert(),
        sandbox: old.sandbox,
        cookie: old.cookie,
        foreign_veth: None,
        workload: old.workload,
    }
}

fn chain(old: old::Chain) -> Chain {
    let call = |old: old::Call| Call {
        configured: old.configured.convert(),
        sent: old.sent.convert(),
        result: old.result.convert(),
        in_process: false,
    };
    Chain {
        input: old.input.convert(),
        calls: old.steps.into_iter().map(call).collect(),
        former: old.former.convert(),
    }
}

fn forwarding(old: old::Forwarding) -> Forwarding {
    let passage = |old: old::Passage| Passage {
        flavour: old.flavour.convert(),
        admin_accepts: old.admin_accepts,
    };
    Forwarding {
        addresses: old.addresses,
        zone: old.zone,
        admin_chain: old.admin_chain,
        passages: old.passages.into_iter().map(passage).collect(),
        bridge: old.bridge,
        policy: old.policy.convert(),
        admits_published: false,
    }
}

fn interface(veth: old::Veth, leases: Option<&Leases>) -> Vec<Edit> {
    let granted = CniResult {
        interfaces: Vec::new(),
        ips: veth.ips.clone().convert(),
        routes: veth.routes.clone().convert(),
        dns: veth.dns.clone().convert(),
    };
    let mut edits = Vec::from_iter(veth.ipam.clone().convert().map(Edit::ExternalIpam));
    if !granted.ips.is_empty() {
        edits.push(Edit::Granted(granted.clone()));
    }
    edits.extend(bridge(&veth));
    edits.extend(gateway(&veth.settings, &granted, leases));
    edits.extend(host_end(&veth));
    edits.extend(container(&veth, &granted));
    edits.extend(veth.masquerade.convert().map(Edit::Masquerade));
    if veth.settings.filter_source_mac {
        edits.push(Edit::FilterSourceMac);
    }
    edits
}

fn set(link: &LinkId, attributes: impl IntoIterator<Item = Option<Attribute>>) -> Vec<Edit> {
    let attributes = attributes.into_iter().flatten();
    attributes.map(|one| Edit::Set(link.clone(), one)).collect()
}

fn before_up(family: Family, name: &str, on: bool) -> Attribute {
    Attribute::BeforeUp(LinkSysctl::new(family, name, on))
}

fn bridge(veth: &old::Veth) -> Vec<Edit> {
    let settings = &veth.settings;
    let link = LinkId::Shared(settings.bridge.clone());
    let kind = LinkKind::Bridge {
        mac: veth.bridge_mac,
        mtu: settings.mtu,
    };
    let attributes = [
        Some(Attribute::IgnoresRouters),
        settings.promiscuous.then_some(Attribute::Promiscuous),
        settings.vlans.is_some().then_some(Attribute::FiltersVlans),
        Some(Attribute::Up),
    ];
    [vec![Edit::Make(link.clone(), kind)], set(&link, attributes)].concat()
}

fn port_of(settings: &old::BridgeSettings) -> BridgePort {
    BridgePort {
        bridge: settings.bridge.clone(),
        flags: settings.port.clone().convert(),
        vlans: settings.vlans.as_ref().map(|vlans| Vlans {
            native: vlans.native,
            trunk: vlans.trunk.clone(),
            allows_others: vlans.keep_default,
        }),
    }
}

fn gateway(
    settings: &old::BridgeSettings,
    granted: &CniResult,
    leases: Option<&Leases>,
) -> Vec<Edit> {
    let gateways: Vec<_> = (granted.ips.iter())
        .filter_map(|ip| IpNetwork::new(ip.gateway?, ip.address.prefix()).ok())
        .collect();
    if !settings.gateway || gateways.is_empty() {
        return Vec::new();
    }
    let vlan = settings.vlans.as_ref().and_then(|vlans| vlans.native);
    let vlan_link = vlan.and_then(|vlan| LinkName::new(&format!("{}.{vlan}", settings.bridge)));
    let link = LinkId::Shared(vlan_link.clone().unwrap_or(settings.bridge.clone()));
    let mut edits = Vec::new();
    if let Some(name) = &vlan_link {
        let mut port = port_of(settings);
        port.flags = PortFlags::default();
        port.vlans.iter_mut().for_each(|vlans| vlans.trunk.clear());
        let kind = LinkKind::Veth {
            name: format!("veth{}", digest(&**name, 8)),
            mac: None,
            peer: link.clone(),
        };
        let peer = LinkId::PeerOf(name.clone());
        edits.push(Edit::Make(peer.clone(), kind));
        edits.extend(set(
            &peer,
            [Attribute::PortOf(port), Attribute::Up].map(Some),
        ));
        let sysctls = ["accept_ra", "accept_dad"].map(|name| before_up(Family::V6, name, false));
        edits.extend(set(&link, sysctls.map(Some)));
        edits.push(Edit::Set(link.clone(), Attribute::Up));
    } else if gateways.iter().any(IpNetwork::is_ipv6) {
        edits.push(Edit::Set(
            link.clone(),
            before_up(Family::V6, "accept_dad", false),
        ));
    }
    let ranges = leases
        .iter()
        .flat_map(|leases| &leases.sets)
        .flat_map(|set| &set.0);
    let exclusive = Exclusive {
        spared: (ranges.filter_map(|one| IpNetwork::new(one.gateway, one.subnet.prefix()).ok()))
            .collect(),
        replaces: settings.force_address,
    };
    edits.push(Edit::Set(link.clone(), Attribute::Exclusive(exclusive)));
    for network in gateways {
        let address = Address {
            network,
            detects_duplicates: false,
        };
        edits.push(Edit::Address(link.clone(), address));
        edits.push(Edit::IpForwarding(Family::of(network.ip())));
    }
    edits
}

fn host_end(veth: &old::Veth) -> Vec<Edit> {
    let kind = LinkKind::Veth {
        name: veth.host_name.clone(),
        mac: Some(veth.host_mac),
        peer: LinkId::Container,
    };
    let attributes = [
        Some(Attribute::PortOf(port_of(&veth.settings))),
        (veth.settings.mtu).map(|mtu| Attribute::Mtu(mtu, Hold::Always)),
        Some(Attribute::IgnoresRouters),
        Some(Attribute::Up),
    ];
    let link = LinkId::HostEnd;
    [vec![Edit::Make(link.clone(), kind)], set(&link, attributes)].concat()
}

fn container(veth: &old::Veth, granted: &CniResult) -> Vec<Edit> {
    let (link, settings) = (LinkId::Container, &veth.settings);
    let hold = if veth.mac_is_final {
        Hold::Always
    } else {
        Hold::AtFirst
    };
    let has_ipam = !granted.ips.is_empty() || veth.ipam.is_some();
    let detects_duplicates = settings.detect_duplicates;
    let attributes = [
        Some(Attribute::Mac(veth.mac, hold)),
        settings.mtu.map(|mtu| Attribute::Mtu(mtu, Hold::AtFirst)),
        has_ipam.then(|| before_up(Family::V4, "arp_notify", true)),
        has_ipam.then(|| before_up(Family::V6, "accept_dad", detects_duplicates)),
        (has_ipam && detects_duplicates).then(|| before_up(Family::V6, "enhanced_dad", true)),
        settings.enabled.then_some(Attribute::Up),
    ];
    let mut edits = set(&link, attributes);
    for ip in &granted.ips {
        let address = Address {
            network: ip.address,
            detects_duplicates,
        };
        edits.push(Edit::Address(link.clone(), address));
    }
    edits.extend((granted.complete_routes()).map(|route| Edit::Route(link.clone(), route)));
    edits
}
