//! What other software on the host has set up since a container's ADD: routes, sysctls and NAT
//! exemptions.

use std::collections::BTreeSet;

use anyhow::Result;
use engine::{Host, Obstacle};
use kernel::Family;
use model::Record;
use netfilter::{Backend, Flavour, Nat};

use super::firewall::command;
use super::{Finding, Severity};
use crate::inventory::Inventory;

pub(super) fn check(host: &Host, inventory: &Inventory) -> Result<Vec<Finding>> {
    let records: Vec<_> = inventory.running().map(|one| &one.record).collect();
    let mut obstacles = BTreeSet::new();
    for record in &records {
        obstacles.extend(engine::obstacles(host, record)?);
    }
    let mut findings: Vec<_> = obstacles.iter().map(in_the_way).collect();
    for nat in [Nat::Masquerade, Nat::Ports] {
        findings.extend(unheeded_exemptions(host, &records, nat)?);
    }
    Ok(findings)
}

fn in_the_way(obstacle: &Obstacle) -> Finding {
    match obstacle {
        Obstacle::Route { subnet, .. } => Finding {
            severity: Severity::Error,
            kind: "route",
            summary: format!("the host does not reach its containers in {subnet}"),
            details: vec![obstacle.to_string()],
            cause: "a route that is not Holdfast's, such as a VPN's, overlaps the subnet",
            fix: format!(
                "find it with `ip route show table all match {subnet}` and `ip rule`; narrow it, \
                 or give the network another subnet"
            ),
        },
        Obstacle::NoForwarding { link } => Finding {
            severity: Severity::Error,
            kind: "forwarding",
            summary: format!("containers on {link} reach nothing beyond the host"),
            details: vec![obstacle.to_string()],
            cause: "forwarding is on for the host, but has been turned off for that link",
            fix: format!("unless that is meant, sysctl -w net/ipv4/conf/{link}/forwarding=1"),
        },
    }
}

fn unheeded_exemptions(host: &Host, records: &[&Record], nat: Nat) -> Result<Option<Finding>> {
    let backend = |record: &Record| match nat {
        Nat::Masquerade => record.spec().masquerade,
        Nat::Ports => Some(record.ports()?.backend),
    };
    let in_nftables = records
        .iter()
        .filter(|record| backend(record) == Some(Backend::Nftables));
    let addresses: Vec<_> = in_nftables.flat_map(|record| record.addresses()).collect();
    let Some(flavour) = Flavour::of_host()? else {
        return Ok(None);
    };
    let mut details = Vec::new();
    if nat == Nat::Ports && !addresses.is_empty() && engine::has_local_services(host)? {
        details.push("kube-proxy's, for the service addresses on kube-ipvs0".into());
    }
    for family in Family::BOTH {
        let mut concerned = addresses
            .iter()
            .filter(|&&address| family.has(address))
            .peekable();
        if concerned.peek().is_none() {
            continue;
        }
        for rule in host.netfilter()?.exemptions(flavour, family, nat)? {
            if nat == Nat::Ports || concerned.clone().any(|&source| rule.may_apply_from(source)) {
                details.push(format!("{} -t nat {rule}", command(flavour, family)));
            }
        }
    }
    Ok((!details.is_empty()).then(|| Finding {
        severity: Severity::Warning,
        kind: "nat-exemption",
        summary: match nat {
            Nat::Masquerade => "containers are masqueraded despite an exemption in iptables".into(),
            Nat::Ports => "ports are forwarded despite an exemption in iptables".into(),
        },
        details,
        cause: "their NAT is in nftables, where the exemption does not reach: it came after \
                their ADD, or that back end was asked for",
        fix: "restart the containers; if the exemption comes and goes, first set \
              backend = \"iptables\" in the settings file"
            .into(),
    }))
}
