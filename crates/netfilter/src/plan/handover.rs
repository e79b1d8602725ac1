//! Taking rules over from the reference plugins, and leaving the host to them. Where several of their
//! containers have a rule for one port, the first rule gets the packets.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use cni::Key;
use kernel::Family;

use super::conflicts::route_of;
use super::in_iptables::{add_shared, set_markers};
use super::reference;
use crate::iptables::layout::{self, BYPASS, FORWARD, OWNERS, PORTS};
use crate::iptables::{self, Rule, Target, Tool, Topic, markers_about};
use crate::nft::{self, Table};
use crate::{Flavour, HostPort, Owner, Plan, Purpose, Result, Ruleset};

impl Plan<'_> {
    /// Where the first rule for exactly this port leads, outside our own tables.
    pub fn first_target_of(&mut self, port: HostPort) -> Result<Option<IpAddr>> {
        let family = port.family();
        for flavour in Flavour::BOTH {
            let table = self.iptables.get(Tool { flavour, family }, "nat");
            if !table.may_mention(PORTS)? {
                continue;
            }
            let jumps = table.rules_about(PORTS, &Topic::ports([&port]))?;
            for chain in Vec::from_iter(jumps.filter_map(Rule::jumps_to).map(String::from)) {
                let mut routes = table.rules(&chain)?.filter_map(|one| route_of(one, family));
                if let Some((_, target)) = routes.find(|&(one, _)| one == port) {
                    return Ok(Some(target));
                }
            }
        }
        for chain in reference::PORT_CHAINS.into_iter().rev() {
            let rules = self.nft.rules(reference::port_table(family), chain)?;
            let mut rules = rules.iter().map(|listed| &listed.rule);
            if let Some(rule) = rules.find(|one| reference::host_port(family, one) == Some(port)) {
                return Ok(rule.dnat_address());
            }
        }
        Ok(None)
    }

    /// For rules that the owner has in iptables already, where they are the reference's too: plans
    /// only to renew its markers. Returns false if its markers or the shared rules are gone, as after a
    /// flush. Any other loss is the work of the reference's DEL, and must not be undone.
    pub fn leave_in_place(&mut self, owner: &Owner, rules: &Ruleset) -> Result<bool> {
        let mut is_in_place = true;
        for share in rules.iptables.iter().filter(|share| !share.own.is_empty()) {
            let table = self.iptables.get(share.tool, share.table);
            let markers = markers_about(table, &[Topic::container(&owner.key)], rules.purpose)?;
            is_in_place &= markers.iter().any(|(marker, _)| marker.key == owner.key)
                && add_shared(table, &share.shared)?.is_empty();
            set_markers(table, &owner.marker(rules.purpose), &share.addresses)?;
        }
        Ok(is_in_place && rules.iptables.iter().any(|share| !share.own.is_empty()))
    }

    /// [`Plan::want`], such that a rule which it adds for a `contested` port comes after the others'.
    pub fn want_behind_others(
        &mut self,
        owner: &Owner,
        rules: &mut Ruleset,
        contested: &HashSet<HostPort>,
    ) -> Result<()> {
        let chain = layout::chain_named(layout::PORTS_PREFIX, &owner.key);
        for share in &mut rules.iptables {
            share
                .overrides
                .retain(|(port, _)| !contested.contains(port));
            let (tool, family) = (share.tool, share.tool.family);
            if !contested.iter().any(|port| port.family() == family) {
                continue;
            }
            let present = self.iptables.get(tool, share.table).rules(&chain)?;
            let routed: HashSet<_> = (present.filter_map(|rule| route_of(rule, family)))
                .map(|(port, _)| port)
                .collect();
            let is_new = |port: &HostPort| port.family() == family && !routed.contains(port);
            // Its jump is then appended anew, in the same transaction.
            if contested.iter().any(is_new) {
                self.release_rules(tool, owner, rules.purpose)?;
            }
        }
        self.want(owner, rules, false)
    }

    /// Plans to remove what `owner` has in our own tables, and its markers in iptables. Its other
    /// rules there are from then on the reference's.
    pub fn disown(&mut self, owner: &Owner) -> Result<()> {
        for purpose in Purpose::ALL {
            for table in nft::layout::tables(purpose) {
                self.release_share(owner, purpose, table, None)?;
            }
            let Some((name, _)) = layout::entry_of(purpose) else {
                continue;
            };
            for tool in Tool::all() {
                let table = self.iptables.get(tool, name);
                if table.may_mention(OWNERS)? {
                    set_markers(table, &owner.marker(purpose), &[])?;
                }
            }
        }
        Ok(())
    }

    /// The owners that have anything in our own tables.
    pub fn owners_in_our_tables(&mut self) -> Result<BTreeSet<Key>> {
        let markers = self.nft_markers()?.into_iter();
        Ok(markers.map(|(_, marker)| marker.key).collect())
    }

    /// Plans to remove our tables, and from iptables all that no DEL of the reference's would.
    /// Returns the links that lose their localhost guard. The plan can serve nothing else.
    pub fn release_shared(&mut self) -> Result<BTreeSet<String>> {
        let unguarded = self.release_all_guards()?;
        for tool in Tool::all() {
            for name in ["nat", "filter"] {
                let table = self.iptables.get(tool, name);
                if table.may_mention(OWNERS)? {
                    table.delete_chain(OWNERS, OWNERS)?;
                }
            }
            release_idle_admissions(self.iptables.get(tool, "filter"))?;
            let nat = self.iptables.get(tool, "nat");
            if nat.may_mention(PORTS)? {
                nat.delete(PORTS, |rule| {
                    layout::bypassed_port(rule, tool.family).is_some()
                        || (layout::is_our_addition(rule) && rule.target == Target::Return)
                })?;
                nat.delete_chain(BYPASS, PORTS)?;
            }
        }
        let [v4, v6] = Family::BOTH.map(Table::ours);
        for table in [v4, v6, Table::OUR_BRIDGE] {
            if self.nft.client.has_table(table)? {
                self.nft.batch.delete_table(table);
            }
        }
        Ok(unguarded)
    }
}

/// A running container keeps the rules of `allowPublishedPorts`, or its ports would close. The
/// reference's DEL takes only its other accepts, so those that are left alone can go.
fn release_idle_admissions(filter: &mut iptables::Table) -> Result<()> {
    if !filter.may_mention(FORWARD)? {
        return Ok(());
    }
    let others = filter
        .rules(FORWARD)?
        .filter(|rule| !layout::is_an_admission(rule));
    let in_use: HashSet<_> = others.filter_map(Rule::subject).collect();
    filter.delete(FORWARD, |rule| {
        layout::is_an_admission(rule) && rule.subject().is_some_and(|one| !in_use.contains(&one))
    })?;
    Ok(())
}
