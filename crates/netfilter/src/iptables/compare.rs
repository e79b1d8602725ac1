//! Compares an attachment's share of a table with what `iptables-save` shows.

use std::collections::HashSet;
use std::collections::btree_map::Entry;
use std::net::IpAddr;

use kernel::octets;

use super::holdings::Holdings;
use super::layout::{self, OUR_COMMENT, Place, STAKES, Share};
use super::{Flavour, Rule, Table, Tool};
use crate::nft::Outline;
use crate::{Owner, Plan, Purpose, Result, Stake};

/// What identifies a rule. iptables rewords conditions, so of a jump with any only our own words
/// count.
fn identity(rule: &Rule, conditional: bool) -> Rule {
    match rule.value("--dports").filter(|_| conditional) {
        Some(ports) => Rule::new(&rule.chain)
            .with(rule.value("-p").unwrap_or_default(), ports)
            .commented(rule.comment())
            .to(rule.target()),
        None => rule.clone(),
    }
}

impl Plan<'_> {
    pub(crate) fn table(&mut self, tool: Tool, name: &'static str) -> Result<&mut Table> {
        Ok(match self.tables.entry((tool, name)) {
            Entry::Occupied(saved) => saved.into_mut(),
            Entry::Vacant(slot) => slot.insert(Table::parse(&tool.save(name)?)),
        })
    }

    /// Whether a table may have a rule in `chain` that `fits`, told without running a program.
    /// iptables-legacy can only say whether `text` is anywhere in it.
    pub(crate) fn may_have(
        &self,
        tool: Tool,
        table: &'static str,
        chain: &str,
        text: &str,
        fits: impl Fn(&Outline) -> bool,
    ) -> Result<bool> {
        Ok(match tool.flavour {
            Flavour::Nft => self
                .nft
                .rules(tool.nft_table(table), chain)?
                .iter()
                .any(fits),
            Flavour::Legacy => {
                kernel::legacy_table(tool.family, table)?.is_some_and(|table| table.mentions(text))
            }
        })
    }

    pub(crate) fn has_rule(
        &mut self,
        tool: Tool,
        table: &'static str,
        rule: &Rule,
    ) -> Result<bool> {
        if !self.may_have(tool, table, &rule.chain, &rule.chain, |outline| {
            rule.has_outline(outline)
        })? {
            return Ok(false);
        }
        Ok(tool.flavour == Flavour::Nft
            || self
                .table(tool, table)?
                .rules(&rule.chain)
                .iter()
                .any(|actual| actual.acts_like(rule)))
    }

    pub(crate) fn want_rules(
        &mut self,
        owner: &Owner,
        purpose: Purpose,
        share: &Share,
        inherited: bool,
    ) -> Result<()> {
        if purpose == Purpose::Forward && share.own.is_empty() && self.has_all_shared(share)? {
            return Ok(());
        }
        let table = self.table(share.tool, share.table)?;
        let mut missing = add_shared(table, share);
        let mut deleted = Vec::new();
        if let Some((_, entry)) = layout::entry_of(purpose).filter(|_| !share.own.is_empty()) {
            let holdings = Holdings::new(table, share.tool.family, owner, purpose, entry);
            missing.extend(add_own(table, share, &holdings, &mut deleted));
            restake(table, owner, purpose, &share.addresses);
        }
        // The reference has none of our additions, and its containers do without.
        missing.retain(|rule| !(inherited && rule.comment().starts_with(OUR_COMMENT)));
        let (tool, name) = (share.tool, share.table);
        self.differences.extend(missing.iter().map(|rule| {
            format!(
                "{} is missing from {tool}: -t {name} {rule}",
                meaning(purpose)
            )
        }));
        self.note_rerouted(tool, &deleted);
        Ok(())
    }

    /// The usual case of iptables-nft, answered over netlink.
    fn has_all_shared(&self, share: &Share) -> Result<bool> {
        for (_, rule) in &share.shared {
            let (tool, fits) = (share.tool, |outline: &Outline| rule.has_outline(outline));
            if tool.flavour == Flavour::Legacy
                || !self.may_have(tool, share.table, &rule.chain, "", fits)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn may_hold(&self, tool: Tool, owner: &Owner, purpose: Purpose) -> Result<bool> {
        let Some((table, entry)) = layout::entry_of(purpose) else {
            return Ok(false);
        };
        let addresses: Vec<_> = owner
            .addresses
            .iter()
            .filter(|&&address| tool.family.has(address))
            .map(|&address| octets(address))
            .collect();
        let stake = format!("{} {}", owner.key, purpose.word());
        let has_rules = match layout::own_chain(purpose, &owner.key) {
            Some(chain) if tool.flavour == Flavour::Nft => {
                self.nft.has_chain(tool.nft_table(table), &chain)?
            }
            Some(chain) => self.may_have(tool, table, &chain, &chain, |_| true)?,
            None if addresses.is_empty() => false,
            None => self.may_have(tool, table, entry, entry, |rule| {
                rule.operands.iter().any(|value| addresses.contains(value))
            })?,
        };
        Ok(has_rules
            || self.may_have(tool, table, STAKES, &stake, |rule| {
                rule.comment.starts_with(&stake)
            })?)
    }

    /// Whether `owner` has rules of this purpose, ours or the reference's.
    pub(crate) fn holds_rules(
        &mut self,
        tool: Tool,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<bool> {
        let Some((table, holdings)) = self.holdings(tool, owner, purpose)? else {
            return Ok(false);
        };
        Ok(holdings
            .chains()
            .flat_map(|chain| table.rules(chain))
            .any(|rule| holdings.includes(rule)))
    }

    fn holdings(
        &mut self,
        tool: Tool,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<Option<(&mut Table, Holdings)>> {
        let Some((name, entry)) = layout::entry_of(purpose) else {
            return Ok(None);
        };
        if !self.may_hold(tool, owner, purpose)? {
            return Ok(None);
        }
        let table = self.table(tool, name)?;
        let holdings = Holdings::new(table, tool.family, owner, purpose, entry);
        Ok(Some((table, holdings)))
    }

    pub(crate) fn release_rules(
        &mut self,
        tool: Tool,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<()> {
        let Some((table, holdings)) = self.holdings(tool, owner, purpose)? else {
            return Ok(());
        };
        let deleted: Vec<_> = holdings
            .chains()
            .flat_map(|chain| table.delete(chain, |rule| holdings.includes(rule)))
            .collect();
        if let Some(chain) = holdings.chain.filter(|chain| table.rules(chain).is_empty()) {
            table.delete_chain(&chain);
        }
        if purpose == Purpose::Ports {
            // The earliest releases of portmap kept a second chain.
            table.delete_chain(&layout::chain_named("CNI-SN-", &owner.key));
        }
        restake(table, owner, purpose, &[]);
        self.note_rerouted(tool, &deleted);
        Ok(())
    }

    fn note_rerouted(&mut self, tool: Tool, deleted: &[Rule]) {
        self.rerouted.extend(
            deleted
                .iter()
                .filter_map(|rule| rule.host_port(tool.family)),
        );
    }
}

fn meaning(purpose: Purpose) -> &'static str {
    match purpose {
        Purpose::Ports => "a port rule",
        Purpose::Masquerade => "a masquerade rule",
        Purpose::Forward | Purpose::SourceFilter => "a forwarding rule",
    }
}

/// Adds the shared rules that are missing, and returns them.
fn add_shared(table: &mut Table, share: &Share) -> Vec<Rule> {
    share
        .chains
        .iter()
        .for_each(|chain| table.ensure_chain(chain));
    let mut missing = Vec::new();
    for (place, rule) in &share.shared {
        if table
            .rules(&rule.chain)
            .iter()
            .any(|actual| actual.acts_like(rule))
        {
            continue;
        }
        if rule.comment().starts_with(OUR_COMMENT) {
            // Its predecessor, such as the accept for another mark bit.
            table.delete(&rule.chain, |actual| actual.comment() == rule.comment());
        }
        match *place {
            Place::First => table.insert(0, rule),
            Place::Last => table.append(rule),
            Place::Behind(chain) => {
                let jump = table
                    .rules(&rule.chain)
                    .iter()
                    .position(|actual| actual.target() == chain);
                table.insert(jump.map_or(0, |position| position + 1), rule);
            }
        }
        missing.push(rule.clone());
    }
    missing
}

/// The overrides for those of the owner's ports that an earlier chain takes on every address.
fn needed_overrides<'a>(table: &Table, share: &'a Share, holdings: &Holdings) -> Vec<&'a Rule> {
    let jumps = table
        .rules(holdings.entry)
        .iter()
        .filter(|jump| !share.overrides.is_empty() && !jump.comment().starts_with(OUR_COMMENT));
    let earlier: HashSet<_> = jumps
        .map(Rule::target)
        .take_while(|&chain| Some(chain) != holdings.chain.as_deref())
        .collect();
    let taken: HashSet<_> = earlier
        .into_iter()
        .flat_map(|chain| table.rules(chain))
        .filter_map(|rule| rule.host_port(holdings.family))
        .collect();
    share
        .overrides
        .iter()
        .filter(|(port, _)| taken.contains(&port.widened()))
        .map(|(_, jump)| jump)
        .collect()
}

/// Makes the owner's rules exactly those of `share`, and returns the ones that were missing.
fn add_own(
    table: &mut Table,
    share: &Share,
    holdings: &Holdings,
    deleted: &mut Vec<Rule>,
) -> Vec<Rule> {
    let own: Vec<_> = share
        .own
        .iter()
        .chain(needed_overrides(table, share, holdings))
        .collect();
    let identity = |rule: &Rule| identity(rule, share.conditional);
    let present = |table: &Table| {
        holdings
            .chains()
            .flat_map(|chain| table.rules(chain))
            .map(identity)
            .collect::<HashSet<_>>()
    };
    let (wanted, before) = (
        own.iter().copied().map(identity).collect::<HashSet<_>>(),
        present(table),
    );
    let missing: Vec<_> = own
        .iter()
        .copied()
        .filter(|rule| !before.contains(&identity(rule)))
        .cloned()
        .collect();
    for chain in holdings.chains() {
        // Order matters in the owner's chain, so a gap there means writing it anew.
        let anew = chain != holdings.entry && missing.iter().any(|rule| rule.chain == chain);
        deleted.extend(table.delete(chain, |rule| {
            holdings.includes(rule) && (anew || !wanted.contains(&identity(rule)))
        }));
    }
    let kept = present(table);
    for rule in own
        .into_iter()
        .filter(|rule| !kept.contains(&identity(rule)))
    {
        // A sibling's MASQUERADE may be in the chain already, and our exemption must precede it.
        let exempts = rule.target() == "ACCEPT"
            && rule.chain != holdings.entry
            && !holdings.siblings.is_empty();
        if exempts || rule.comment().starts_with(OUR_COMMENT) {
            table.insert(0, rule)
        } else {
            table.append(rule)
        }
    }
    missing
}

fn restake(table: &mut Table, owner: &Owner, purpose: Purpose, addresses: &[IpAddr]) {
    let stake = owner.stake(purpose);
    let wanted: Vec<_> = addresses
        .iter()
        .map(|&address| Rule::new(STAKES).matching("-s", address).commented(&stake))
        .collect();
    let is_ours = |rule: &Rule| {
        Stake::parse(rule.comment())
            .is_some_and(|other| other.key == stake.key && other.purpose == purpose)
    };
    table.delete(STAKES, |rule| is_ours(rule) && !wanted.contains(rule));
    for rule in &wanted {
        if !table.rules(STAKES).contains(rule) {
            table.append(rule);
        }
    }
}
