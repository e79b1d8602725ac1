//! Keeps a port on one address from a wildcard in another back end.
//!
//! A packet meets iptables' NAT before that of our table, and the two flavours of iptables in no
//! fixed order. So where a flavour has a wildcard, and the same port on one address is held
//! elsewhere, a *bypass* leads that address out of the flavour's port rules. It belongs to neither
//! holder: any plan that touches the port adds or deletes it.

use std::collections::{BTreeSet, HashSet};

use kernel::Family;

use crate::iptables::layout::{self, BYPASS, PORTS};
use crate::iptables::{Rule, Table, Tool, Topic};
use crate::{Fault, Flavour, HostPort, Plan, PortConflict, Purpose, Result, Ruleset};

/// A bypass that was not as it should be.
pub(crate) enum Correction {
    Added(Tool, HostPort),
    Deleted(Tool, HostPort),
}

impl Correction {
    /// The fault, if it kept traffic from the owner of `rules`, which has these `ports`.
    fn fault_of(&self, rules: &Ruleset, ports: &HashSet<HostPort>) -> Option<Fault> {
        match *self {
            Self::Added(tool, port) => ports.contains(&port).then(|| Fault::IptablesRule {
                purpose: Purpose::Ports,
                tool: tool.to_string(),
                table: "nat",
                rule: layout::bypass(port).to_string(),
            }),
            Self::Deleted(tool, port) => {
                let is_there = rules.iptables.iter().any(|share| share.tool == tool);
                let has_port = ports.contains(&port) || ports.contains(&port.widened());
                (is_there && has_port).then(|| Fault::IptablesChain {
                    tool: tool.to_string(),
                    chain: PORTS.into(),
                })
            }
        }
    }
}

/// Whether a port of our own table can have to do with a bypass.
pub(crate) fn concerns_our_table(port: &HostPort) -> bool {
    !port.is_wildcard()
}

impl Plan<'_> {
    pub(crate) fn want_bypasses(&mut self, rules: &Ruleset) -> Result<()> {
        let ports: HashSet<_> = rules.ports.iter().copied().collect();
        let concerned =
            (ports.iter()).filter(|port| rules.nft.is_empty() || concerns_our_table(port));
        self.moved.extend(concerned);
        let corrections = self.correct_bypasses()?;
        let faults = corrections
            .iter()
            .filter_map(|one| one.fault_of(rules, &ports));
        self.faults.extend(faults);
        Ok(())
    }

    /// Puts right the bypasses of the ports that have moved since the last call.
    pub(crate) fn correct_bypasses(&mut self) -> Result<Vec<Correction>> {
        let (moved, mut corrections) = (std::mem::take(&mut self.moved), Vec::new());
        for family in Family::BOTH {
            let mut ports = moved.clone();
            ports.retain(|port| port.family() == family);
            if ports.is_empty() {
                continue;
            }
            let holders = self.holders_around(family, &ports)?;
            for tool in Flavour::BOTH.map(|flavour| Tool { flavour, family }) {
                let table = self.iptables.get(tool, "nat");
                corrections.extend(correct(table, &ports, &holders)?);
            }
        }
        Ok(corrections)
    }
}

/// `holders` must be complete for `ports`, their wildcards, and the ports that those among them
/// which are wildcards cover.
fn correct(
    table: &mut Table,
    ports: &HashSet<HostPort>,
    holders: &[PortConflict],
) -> Result<Vec<Correction>> {
    let tool = table.tool;
    let is_concerned = |port: &HostPort| ports.contains(port) || ports.contains(&port.widened());
    let (here, elsewhere): (Vec<_>, Vec<_>) = holders.iter().partition(|holder| holder.is_in(tool));
    let here: HashSet<_> = here.iter().map(|holder| holder.port).collect();
    let needed: BTreeSet<_> = (elsewhere.iter().map(|holder| holder.port))
        .filter(|port| is_concerned(port) && here.contains(&port.widened()) && !here.contains(port))
        .collect();
    if needed.is_empty() && !table.may_mention(BYPASS)? {
        return Ok(Vec::new());
    }

    let topics = Topic::ports(ports);
    let port_of = |rule: &Rule| layout::bypassed_port(rule, tool.family);
    let is_stale = |rule: &Rule| {
        port_of(rule).is_some_and(|port| is_concerned(&port) && !needed.contains(&port))
    };
    let deleted = table.delete_about(PORTS, &topics, is_stale)?;
    let mut corrections: Vec<_> = (deleted.iter().filter_map(port_of))
        .map(|port| Correction::Deleted(tool, port))
        .collect();
    for &port in &needed {
        // Behind a container's jump for that port, it would come too late.
        let (bypass, topics) = (layout::bypass(port), Topic::ports([&port]));
        let is_in_place = (table.rules_about(PORTS, &topics)?)
            .take_while(|rule| rule.jumps_to().is_none() || layout::is_our_addition(rule))
            .any(|rule| rule.acts_like(&bypass));
        if !is_in_place {
            table.delete_about(PORTS, &topics, |rule| rule.acts_like(&bypass))?;
            table.ensure_chain(BYPASS)?;
            table.insert(0, &bypass)?;
            corrections.push(Correction::Added(tool, port));
        }
    }
    Ok(corrections)
}
