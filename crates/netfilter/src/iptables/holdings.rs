use std::collections::HashSet;
use std::net::IpAddr;

use kernel::Family;

use super::layout::{self, OWNERS};
use super::{Rule, Table, Target, Topic};
use crate::{HostPort, Owner, OwnerMarker, Purpose, Result};

/// Tells an owner's rules from the others in a table.
///
/// The reference's names say nothing of the interface, and its forwarding rules
/// name nobody at all. Owner markers, which tie addresses to owners, answer both.
pub(crate) struct Holdings {
    pub family: Family,
    pub entry: &'static str,
    pub chain: Option<String>,
    addresses: Vec<IpAddr>,
    /// The addresses and ports of the container's other interfaces, which share its chain.
    pub siblings: Vec<IpAddr>,
    sibling_ports: HashSet<HostPort>,
    /// The same ports on every address, as a jump lists them.
    sibling_wildcards: HashSet<HostPort>,
}

pub(crate) fn markers_in(table: &mut Table) -> Result<Vec<(OwnerMarker, IpAddr)>> {
    if !table.may_mention(OWNERS)? {
        return Ok(Vec::new());
    }
    Ok(table.rules(OWNERS)?.filter_map(marker_in).collect())
}

pub(crate) fn markers_about(
    table: &mut Table,
    topics: &[Topic],
    purpose: Purpose,
) -> Result<Vec<(OwnerMarker, IpAddr)>> {
    if !table.may_mention(OWNERS)? {
        return Ok(Vec::new());
    }
    let markers = table.rules_about(OWNERS, topics)?.filter_map(marker_in);
    Ok(markers
        .filter(|(marker, _)| marker.purpose == purpose)
        .collect())
}

fn marker_in(rule: &Rule) -> Option<(OwnerMarker, IpAddr)> {
    OwnerMarker::parse(&rule.comment).zip(rule.subject())
}

fn topics_of(addresses: &[IpAddr]) -> Vec<Topic> {
    addresses.iter().copied().map(Topic::Address).collect()
}

impl Holdings {
    pub fn new(
        table: &mut Table,
        owner: &Owner,
        purpose: Purpose,
        entry: &'static str,
    ) -> Result<Self> {
        let family = table.tool.family;
        let markers = markers_about(table, &[Topic::container(&owner.key)], purpose)?;
        let (ours, others): (Vec<_>, Vec<_>) = markers
            .into_iter()
            .partition(|(marker, _)| marker.key == owner.key);
        let ours: Vec<_> = ours.into_iter().map(|(_, address)| address).collect();
        let mut siblings: Vec<_> = others.into_iter().map(|(_, address)| address).collect();
        siblings.retain(|address| !ours.contains(address));

        let mut addresses = [ours.as_slice(), &owner.addresses].concat();
        for (marker, marked) in markers_about(table, &topics_of(&addresses), purpose)? {
            if marker.key != owner.key {
                addresses.retain(|&address| address != marked);
            }
        }

        let chain = layout::own_chain(purpose, &owner.key);
        let mut sibling_ports = HashSet::new();
        if let Some(chain) = chain.as_ref().filter(|_| !siblings.is_empty()) {
            let leads_to_sibling = |rule: &&Rule| match rule.target {
                Target::Dnat(to) => siblings.contains(&to.ip()),
                _ => false,
            };
            let rules = table.rules(chain)?.filter(leads_to_sibling);
            sibling_ports.extend(rules.filter_map(|rule| rule.host_port(family)));
        }
        Ok(Self {
            family,
            entry,
            chain,
            addresses,
            siblings,
            sibling_wildcards: sibling_ports.iter().map(|port| port.widened()).collect(),
            sibling_ports,
        })
    }

    /// Counts the rules of these addresses as the owner's, whoever else has a marker on them.
    pub fn claim(&mut self, addresses: &[IpAddr]) {
        self.addresses.extend(addresses);
    }

    /// Leaves out the rules that are known only by one of these addresses.
    pub fn disclaim(&mut self, addresses: &HashSet<IpAddr>) {
        self.addresses.retain(|one| !addresses.contains(one));
    }

    /// Finds the rules in the shared chain that may be the owner's.
    pub fn topics(&self) -> Vec<Topic> {
        match &self.chain {
            Some(chain) => vec![Topic::JumpTo(chain.clone())],
            None => topics_of(&self.addresses),
        }
    }

    pub fn has_rules(&self, table: &mut Table) -> Result<bool> {
        if let Some(chain) = &self.chain
            && table.rules(chain)?.any(|rule| self.includes(rule))
        {
            return Ok(true);
        }
        let mut shared = table.rules_about(self.entry, &self.topics())?;
        Ok(shared.any(|rule| self.includes(rule)))
    }

    /// Deletes the markers on its addresses that name nobody. `nft` drops iptables' comments from a
    /// ruleset that it saves.
    pub fn delete_blank_markers(&self, table: &mut Table) -> Result<()> {
        let topics = topics_of(&self.addresses);
        table.delete_about(OWNERS, &topics, |rule| rule.comment.is_empty())?;
        Ok(())
    }

    pub fn includes(&self, rule: &Rule) -> bool {
        let Some(chain) = &self.chain else {
            return rule.subject().is_some_and(|address| {
                self.addresses.contains(&address) && layout::is_an_accept_for(rule, address)
            });
        };
        if rule.chain == *chain {
            return match (&rule.target, rule.host_port(self.family)) {
                // While a port passes from one sibling to another, both have a DNAT for it.
                (Target::Dnat(to), Some(_)) => !self.siblings.contains(&to.ip()),
                (_, Some(port)) => !self.sibling_ports.contains(&port),
                // A masquerade chain serves all of the container's interfaces at once.
                (_, None) => self.siblings.is_empty(),
            };
        }
        let serves_sibling = rule
            .subject()
            .is_some_and(|address| self.siblings.contains(&address))
            || (rule.listed_ports(self.family)).any(|port| self.sibling_wildcards.contains(&port));
        rule.jumps_to() == Some(chain) && !serves_sibling
    }
}
