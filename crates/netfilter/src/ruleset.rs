//! From what is wanted to the rules that give it. Nothing here touches the host.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use cni::AttachmentId;
use ipnetwork::IpNetwork;
use kernel::{Family, Mac};

use crate::iptables::Tool;
use crate::{Backend, Forwarding, HostPort, PortMappings, Purpose, iptables, nft};

/// One attachment's rules of one purpose, with the shared ones that they rely on.
pub struct Ruleset {
    pub(crate) purpose: Purpose,
    pub(crate) nft: Vec<nft::Share>,
    pub(crate) iptables: Vec<iptables::Share>,
    pub(crate) ports: Vec<HostPort>,
}

/// The items of each family that has any.
fn by_family<T: Copy>(
    items: &[T],
    address: fn(T) -> IpAddr,
) -> impl Iterator<Item = (Family, Vec<T>)> {
    let of = move |family: Family| {
        items
            .iter()
            .copied()
            .filter(|&item| family.has(address(item)))
            .collect::<Vec<_>>()
    };
    Family::BOTH
        .map(|family| (family, of(family)))
        .into_iter()
        .filter(|(_, items)| !items.is_empty())
}

impl Ruleset {
    fn empty(purpose: Purpose) -> Self {
        Self {
            purpose,
            nft: Vec::new(),
            iptables: Vec::new(),
            ports: Vec::new(),
        }
    }

    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    /// Masquerades what each address sends beyond its subnet and the `excluded` ones.
    pub fn masquerade(
        id: &AttachmentId,
        backend: Backend,
        addresses: &[IpNetwork],
        excluded: &[IpNetwork],
    ) -> Self {
        let mut rules = Self::empty(Purpose::Masquerade);
        for (family, addresses) in by_family(addresses, |address| address.ip()) {
            let excluded = excluded.iter().filter(|subnet| family.has(subnet.ip()));
            let excluded = Vec::from_iter(excluded.copied());
            match backend {
                Backend::Nftables => {
                    let share = nft::layout::masquerade(family, &addresses, &excluded);
                    rules.nft.push(share);
                }
                Backend::Iptables(flavour) => {
                    rules.iptables.push(iptables::layout::masquerade(
                        Tool { flavour, family },
                        id,
                        &addresses,
                        &excluded,
                    ));
                }
            }
        }
        rules
    }

    /// Publishes every port but those that are `lost` to another attachment.
    pub fn ports(id: &AttachmentId, all: &[PortMappings], lost: &HashSet<HostPort>) -> Self {
        let mut rules = Self::empty(Purpose::Ports);
        let targets = (all.iter()).flat_map(|one| one.targets.iter().map(move |&to| (one, to)));
        for (port_mappings, target) in targets {
            let family = Family::of(target.ip());
            let mut routes: Vec<_> = port_mappings.routes_to(target.ip()).collect();
            let is_published = !routes.is_empty();
            routes.retain(|(port, _)| !lost.contains(port));
            rules.ports.extend(routes.iter().map(|&(port, _)| port));
            match port_mappings.backend {
                Backend::Nftables if !routes.is_empty() => {
                    let share = nft::layout::ports(port_mappings, target, &routes);
                    match rules.nft.iter_mut().find(|one| one.table == share.table) {
                        Some(earlier) => earlier.absorb(share),
                        None => rules.nft.push(share),
                    }
                }
                Backend::Iptables(flavour) if !routes.is_empty() || !is_published => {
                    let tool = Tool { flavour, family };
                    let share = iptables::layout::ports(tool, id, port_mappings, target, &routes);
                    match rules.iptables.iter_mut().find(|one| one.tool == tool) {
                        Some(earlier) => earlier.absorb(share),
                        None => rules.iptables.push(share),
                    }
                }
                _ => {}
            }
        }
        rules
    }

    /// `published` are the same attachment's ports.
    pub fn forward(forwarding: &Forwarding, published: &[PortMappings]) -> Self {
        let admitted = published.iter().filter(|_| forwarding.admits_published);
        let admitted = BTreeSet::from_iter(admitted.flat_map(PortMappings::forwarded_to));
        let mut rules = Self::empty(Purpose::Forward);
        for (family, addresses) in by_family(&forwarding.addresses, |address| address) {
            for passage in &forwarding.passages {
                rules.iptables.push(iptables::layout::forward(
                    family, forwarding, passage, &addresses, &admitted,
                ));
            }
        }
        rules
    }

    /// Drops the frames from a bridge port that do not come from `mac`.
    pub fn source_filter(port: &str, mac: Mac) -> Self {
        Self {
            nft: vec![nft::layout::source_filter(port, mac)],
            ..Self::empty(Purpose::SourceFilter)
        }
    }
}
