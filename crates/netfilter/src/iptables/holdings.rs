use std::collections::HashSet;
use std::net::IpAddr;

use kernel::Family;

use super::layout::{self, STAKES};
use super::{Rule, Table, Target};
use crate::{HostPort, Owner, OwnerMarker, Purpose, Result};

/// Tells an owner's rules from the others in a table.
///
/// The reference's names say nothing of the interface, and its forwarding rules
/// name nobody at all. Stakes, which tie addresses to owners, settle both.
pub(super) struct Holdings {
    pub family: Family,
    pub entry: &'static str,
    pub chain: Option<String>,
    addresses: Vec<IpAddr>,
    /// The addresses and ports of the container's other interfaces, which share its chain.
    pub siblings: Vec<IpAddr>,
    sibling_ports: HashSet<HostPort>,
}

pub(crate) fn stakes_in(table: &mut Table) -> Result<Vec<(OwnerMarker, IpAddr)>> {
    if !table.may_mention(STAKES)? {
        return Ok(Vec::new());
    }
    let read = |rule: &Rule| OwnerMarker::parse(&rule.comment).zip(rule.subject());
    Ok(table.rules(STAKES)?.filter_map(read).collect())
}

impl Holdings {
    pub fn new(
        table: &mut Table,
        owner: &Owner,
        purpose: Purpose,
        entry: &'static str,
    ) -> Result<Self> {
        let (family, stakes) = (table.tool.family, stakes_in(table)?.into_iter());
        let stakes = stakes.filter(|(stake, _)| stake.purpose == purpose);
        let (ours, others): (Vec<_>, Vec<_>) =
            stakes.partition(|(stake, _)| stake.key == owner.key);
        let ours: Vec<_> = ours.into_iter().map(|(_, address)| address).collect();
        let is_sibling =
            |stake: &OwnerMarker| stake.key.reference_digest() == owner.key.reference_digest();
        let siblings: Vec<_> = others
            .iter()
            .filter(|(stake, at)| is_sibling(stake) && !ours.contains(at))
            .map(|&(_, at)| at)
            .collect();
        let mut addresses = [ours.as_slice(), &owner.addresses].concat();
        addresses.retain(|address| !others.iter().any(|(_, staked)| staked == address));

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
            sibling_ports,
        })
    }

    /// The owner's rules: those in the shared chain, and then those in its own.
    pub fn rules(&self, table: &mut Table) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        for chain in self.chains() {
            rules.extend(
                table
                    .rules(chain)?
                    .filter(|rule| self.includes(rule))
                    .cloned(),
            );
        }
        Ok(rules)
    }

    /// A stake on one of its addresses that names nobody. `nft` drops iptables' comments from a
    /// ruleset that it saves.
    pub fn is_blank_stake(&self, stake: &Rule) -> bool {
        stake.comment.is_empty()
            && stake
                .subject()
                .is_some_and(|one| self.addresses.contains(&one))
    }

    pub fn chains(&self) -> impl Iterator<Item = &str> {
        [self.entry].into_iter().chain(self.chain.as_deref())
    }

    pub fn includes(&self, rule: &Rule) -> bool {
        let Some(chain) = &self.chain else {
            return rule.subject().is_some_and(|address| {
                self.addresses.contains(&address) && layout::accepts_for(address).contains(rule)
            });
        };
        if rule.chain == *chain {
            // A masquerade chain serves all of the container's interfaces at once.
            return rule
                .host_port(self.family)
                .map_or(self.siblings.is_empty(), |port| {
                    !self.sibling_ports.contains(&port)
                });
        }
        let serves_sibling = rule
            .subject()
            .is_some_and(|address| self.siblings.contains(&address))
            || rule.listed_ports(self.family).any(|port| {
                self.sibling_ports
                    .iter()
                    .any(|other| other.widened() == port)
            });
        rule.jumps_to() == Some(chain) && !serves_sibling
    }
}
