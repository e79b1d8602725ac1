use std::collections::HashSet;
use std::net::IpAddr;

use kernel::Family;

use super::layout::{self, STAKES};
use super::{Rule, Table};
use crate::{HostPort, Owner, Purpose, Stake};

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

pub(crate) fn stakes_in(table: &Table) -> impl Iterator<Item = (Stake, IpAddr)> {
    table
        .rules(STAKES)
        .iter()
        .filter_map(|rule| Stake::parse(rule.comment()).zip(rule.subject()))
}

impl Holdings {
    pub fn new(
        table: &Table,
        family: Family,
        owner: &Owner,
        purpose: Purpose,
        entry: &'static str,
    ) -> Self {
        let stakes = stakes_in(table).filter(|(stake, _)| stake.purpose == purpose);
        let (ours, others): (Vec<_>, Vec<_>) =
            stakes.partition(|(stake, _)| stake.key == owner.key);
        let ours: Vec<_> = ours.into_iter().map(|(_, address)| address).collect();
        let is_sibling =
            |stake: &Stake| stake.key.reference_digest() == owner.key.reference_digest();
        let siblings: Vec<_> = others
            .iter()
            .filter(|(stake, at)| is_sibling(stake) && !ours.contains(at))
            .map(|&(_, at)| at)
            .collect();
        let mut addresses = [ours.as_slice(), &owner.addresses].concat();
        addresses.retain(|address| !others.iter().any(|(_, staked)| staked == address));

        let chain = layout::own_chain(purpose, &owner.key);
        let rules = chain.iter().flat_map(|chain| table.rules(chain));
        let to_siblings = rules.filter(|rule| {
            rule.target() == "DNAT" && rule.subject().is_some_and(|to| siblings.contains(&to))
        });
        let sibling_ports = to_siblings
            .filter_map(|rule| rule.host_port(family))
            .collect();
        Self {
            family,
            entry,
            chain,
            addresses,
            siblings,
            sibling_ports,
        }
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
        rule.target() == chain && !serves_sibling
    }
}
