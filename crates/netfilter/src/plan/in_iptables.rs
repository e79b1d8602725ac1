//! Compares an attachment's share of a table with the host's.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::iptables::layout::{self, OWNERS, Place, Share, is_our_addition};
use crate::iptables::{Holdings, Rule, Table, Target, Test, Tool, Topic, markers_about};
use crate::{Error, Fault, Owner, OwnerMarker, Plan, Purpose, Result};

/// How an owner's rules differed from those that it should have.
#[derive(Default)]
struct Changes {
    missing: Vec<Rule>,
    deleted: Vec<Rule>,
    /// Its own chain, if that had every rule, but also others or in another order.
    altered: Option<String>,
}

impl Plan<'_> {
    pub(crate) fn want_rules(
        &mut self,
        owner: &Owner,
        purpose: Purpose,
        share: &Share,
        inherited: bool,
    ) -> Result<()> {
        let (tool, name) = (share.tool, share.table);
        let table = self.iptables.get(tool, name);
        if let Some(chain) = &share.needs
            && !table.has_chain(chain)?
        {
            return Err(Error::NoMarkChain(chain.to_string(), tool.to_string()));
        }
        if let Some(containers) = self
            .containers
            .as_ref()
            .filter(|_| purpose == Purpose::Forward)
        {
            table.find_operators_drops(containers)?;
        }
        let mut changes = Changes {
            missing: add_shared(table, &share.shared)?,
            ..Changes::default()
        };
        if let Some((_, entry)) = layout::entry_of(purpose).filter(|_| !share.own.is_empty()) {
            let mut holdings = Holdings::new(table, owner, purpose, entry)?;
            if purpose == Purpose::Forward {
                holdings.claim(&share.addresses);
                if !inherited {
                    let needed = needed_markers(table, &owner.marker(purpose), &share.addresses)?;
                    changes.missing.extend(needed);
                }
            }
            add_own(table, share, &holdings, inherited, &mut changes)?;
            holdings.delete_blank_markers(table)?;
            set_markers(table, &owner.marker(purpose), &share.addresses)?;
        }
        // The reference has none of our additions, and its containers do without. A family that
        // has no port gets a chain only for the reference's CHECK.
        let has_effect = purpose != Purpose::Ports || share.own.iter().any(is_dnat);
        let matters = |rule: &&Rule| has_effect && !(inherited && is_our_addition(rule));
        let missing = changes.missing.iter().filter(matters);
        self.faults.extend(missing.map(|rule| Fault::IptablesRule {
            purpose,
            tool: tool.to_string(),
            table: name,
            rule: rule.to_string(),
        }));
        if let Some(chain) = changes.altered
            && !inherited
        {
            let tool = tool.to_string();
            self.faults.push(Fault::IptablesChain { tool, chain });
        }
        self.note_rerouted(tool, &changes.deleted);
        Ok(())
    }

    /// Whether `owner` has rules of this purpose, ours or the reference's.
    pub(crate) fn holds_rules(
        &mut self,
        tool: Tool,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<bool> {
        let Some((name, holdings)) = self.holdings(tool, owner, purpose)? else {
            return Ok(false);
        };
        holdings.has_rules(self.iptables.get(tool, name))
    }

    /// The name of the table, and what tells the owner's rules there. `None` if a quick look shows
    /// that the owner has nothing here.
    fn holdings(
        &mut self,
        tool: Tool,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<Option<(&'static str, Holdings)>> {
        let Some((name, entry)) = layout::entry_of(purpose) else {
            return Ok(None);
        };
        let table = self.iptables.get(tool, name);
        let may_have_rules = match layout::own_chain(purpose, &owner.key) {
            Some(chain) => table.may_mention(&chain)? && table.has_chain(&chain)?,
            None => table.may_mention_any(&owner.addresses)? && table.may_mention(entry)?,
        };
        let marker = format!("{} {}", owner.key, purpose.word());
        let is_marker = |rule: &Rule| rule.comment.starts_with(&marker);
        let may_have_any = may_have_rules
            || (table.may_mention(&marker)?
                && table
                    .rules_about(OWNERS, &[Topic::container(&owner.key)])?
                    .any(is_marker));
        if !may_have_any {
            return Ok(None);
        }
        let holdings = Holdings::new(table, owner, purpose, entry)?;
        Ok(Some((name, holdings)))
    }

    pub(crate) fn release_rules(
        &mut self,
        tool: Tool,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<()> {
        let Some((name, mut holdings)) = self.holdings(tool, owner, purpose)? else {
            return Ok(());
        };
        if purpose == Purpose::Forward {
            holdings.disclaim(&self.spared);
        }
        let table = self.iptables.get(tool, name);
        let is_own = |rule: &Rule| holdings.includes(rule);
        let mut deleted = table.delete_about(holdings.entry, &holdings.topics(), is_own)?;
        if let Some(chain) = &holdings.chain {
            deleted.extend(table.delete(chain, is_own)?);
            if table.rules(chain)?.next().is_none() {
                table.delete_chain(chain, holdings.entry)?;
            }
        }
        if purpose == Purpose::Ports {
            // The earliest releases of portmap kept a second chain.
            let chain = layout::chain_named("CNI-SN-", &owner.key);
            table.delete_chain(&chain, "CNI-HOSTPORT-SNAT")?;
        }
        holdings.delete_blank_markers(table)?;
        set_markers(table, &owner.marker(purpose), &[])?;
        self.note_rerouted(tool, &deleted);
        Ok(())
    }

    fn note_rerouted(&mut self, tool: Tool, deleted: &[Rule]) {
        let ports = deleted
            .iter()
            .filter_map(|rule| rule.host_port(tool.family));
        self.rerouted.extend(ports.clone());
        self.moved.extend(ports);
    }
}

fn is_dnat(rule: &Rule) -> bool {
    matches!(rule.target, Target::Dnat(_))
}

/// Adds the shared rules that are missing, and returns them.
pub(crate) fn add_shared(table: &mut Table, shared: &[(Place, Rule)]) -> Result<Vec<Rule>> {
    let (mut missing, last_drop) = (Vec::new(), table.last_drop.clone());
    for (place, rule) in shared {
        if table.has_like(rule)? {
            continue;
        }
        let position = match *place {
            Place::First => 0,
            Place::Last => usize::MAX,
            Place::Behind(chain) => {
                let is_ahead =
                    |one: &Rule| one.jumps_to() == Some(chain) || Some(one) == last_drop.as_ref();
                let ahead = (1..)
                    .zip(table.rules(&rule.chain)?)
                    .filter(|(_, one)| is_ahead(one));
                ahead.last().map_or(0, |(place, _)| place)
            }
        };

        rule.jumps_to()
            .map_or(Ok(()), |chain| table.ensure_chain(chain))?;
        table.insert(position, rule)?;
        missing.push(rule.clone());
    }
    Ok(missing)
}

/// The overrides for those of the owner's ports that an earlier chain takes on every address.
fn needed_overrides<'a>(
    table: &mut Table,
    share: &'a Share,
    holdings: &Holdings,
) -> Result<Vec<&'a Rule>> {
    let wildcards: HashSet<_> = share
        .overrides
        .iter()
        .map(|(port, _)| port.widened())
        .collect();
    if wildcards.is_empty() {
        return Ok(Vec::new());
    }
    let topics = [Topic::ports(&wildcards), holdings.topics()].concat();
    let earlier: HashSet<String> = (table.rules_about(holdings.entry, &topics)?)
        .filter(|jump| !is_our_addition(jump))
        .take_while(|jump| jump.jumps_to() != holdings.chain.as_deref())
        .filter_map(|jump| jump.jumps_to().map(String::from))
        .collect();
    let mut taken = HashSet::new();
    for chain in &earlier {
        taken.extend(
            table
                .rules(chain)?
                .filter_map(|rule| rule.host_port(holdings.family)),
        );
    }
    let shadowed = share
        .overrides
        .iter()
        .filter(|(port, _)| taken.contains(&port.widened()));
    Ok(shadowed.map(|(_, jump)| jump).collect())
}

/// Makes the owner's rules exactly those of `share`.
fn add_own(
    table: &mut Table,
    share: &Share,
    holdings: &Holdings,
    inherited: bool,
    changes: &mut Changes,
) -> Result<()> {
    let own = share
        .own
        .iter()
        .chain(needed_overrides(table, share, holdings)?);
    let (in_shared, in_own): (Vec<_>, Vec<_>) = own.partition(|rule| rule.chain == holdings.entry);
    if let Some(chain) = &holdings.chain {
        write_own_chain(table, chain, &in_own, holdings, changes)?;
    }

    // A jump that serves a sibling too is not the owner's to delete, but counts.
    let topics = holdings.topics();
    let is_wanted = |listed| in_shared.iter().any(|rule| rule.may_be_listed_as(listed));
    let present: Vec<_> = (table.rules_about(holdings.entry, &topics)?)
        .filter(|rule| holdings.includes(rule) || is_wanted(rule))
        .cloned()
        .collect();
    let stored_as = if in_shared.iter().any(|rule| rule.has_conditions()) {
        match_conditional(table, &in_shared, &present)?
    } else {
        let present: HashSet<_> = present.iter().collect();
        in_shared
            .iter()
            .map(|rule| present.get(rule).copied())
            .collect()
    };
    let kept: HashSet<_> = stored_as.iter().flatten().collect();
    table.delete_about(holdings.entry, &topics, |rule| {
        // Without a record, the ports that an admission serves may not be known yet.
        let is_spared = inherited && layout::is_an_admission(rule);
        holdings.includes(rule) && !kept.contains(&rule) && !is_spared
    })?;
    for (&rule, _) in in_shared
        .iter()
        .zip(&stored_as)
        .filter(|(_, stored)| stored.is_none())
    {
        match is_our_addition(rule) {
            true => table.insert(0, rule)?,
            false => table.append(rule)?,
        }
        changes.missing.push(rule.clone());
    }
    Ok(())
}

/// For each of the `wanted` jumps, the one among `present` that it is stored as. iptables rewords
/// conditions, so only it can say whether they are still the same.
fn match_conditional<'r>(
    table: &Table,
    wanted: &[&Rule],
    present: &'r [Rule],
) -> Result<Vec<Option<&'r Rule>>> {
    let like = |rule: &&Rule| present.iter().find(|listed| rule.may_be_listed_as(listed));
    let candidates: Vec<_> = wanted.iter().map(like).collect();
    let found = wanted
        .iter()
        .zip(&candidates)
        .filter(|(_, stored)| stored.is_some());
    let found: Vec<_> = found.map(|(&rule, _)| rule).collect();
    if found.is_empty()
        || (found.len() == present.len() && table.tool.has_all(table.name, &found)?)
    {
        return Ok(candidates);
    }
    Ok(vec![None; wanted.len()])
}

/// Order matters in the owner's chain, so any difference there means writing its rules anew.
fn write_own_chain(
    table: &mut Table,
    chain: &str,
    wanted: &[&Rule],
    holdings: &Holdings,
    changes: &mut Changes,
) -> Result<()> {
    table.ensure_chain(chain)?;
    let is_shared = !holdings.siblings.is_empty();
    // With siblings, a rule that serves them too is not the owner's to delete, but counts.
    let present: Vec<_> = table.rules(chain)?.collect();
    let all: HashSet<_> = present.iter().copied().collect();
    let missing: Vec<_> = wanted.iter().filter(|rule| !all.contains(*rule)).collect();
    let mut own = present.into_iter().filter(|rule| holdings.includes(rule));
    let is_intact = if is_shared {
        let wanted: HashSet<_> = wanted.iter().copied().collect();
        own.all(|rule| wanted.contains(rule))
    } else {
        own.eq(wanted.iter().copied())
    };
    if missing.is_empty() && is_intact {
        return Ok(());
    }
    if missing.is_empty() {
        changes.altered = Some(chain.into());
    }
    changes
        .missing
        .extend(missing.into_iter().map(|&rule| rule.clone()));
    changes
        .deleted
        .extend(table.delete(chain, |rule| holdings.includes(rule))?);
    let kept: HashSet<_> = table.rules(chain)?.cloned().collect();
    // A sibling's MASQUERADE or wildcard may be in the chain already, and our exemption or our port
    // on one address must precede it.
    let goes_first = |rule: &Rule| {
        let port = rule.host_port(holdings.family);
        is_shared && (rule.target == Target::Accept || port.is_some_and(|port| !port.is_wildcard()))
    };
    let new = wanted.iter().copied().filter(|rule| !kept.contains(rule));
    let (first, last): (Vec<_>, Vec<_>) = new.partition(|rule| goes_first(rule));
    for rule in first.into_iter().rev() {
        table.insert(0, rule)?;
    }
    last.into_iter().try_for_each(|rule| table.append(rule))
}

fn marker_rule(marker: &OwnerMarker, address: IpAddr) -> Rule {
    Rule::new(OWNERS)
        .when(Test::Source(address.into()))
        .commented(marker.to_string())
}

/// The markers that an owner lacks on addresses which only others have marked, as after an old
/// ruleset has been loaded. Without them, its forwarding rules would go when those others do.
fn needed_markers(
    table: &mut Table,
    marker: &OwnerMarker,
    addresses: &[IpAddr],
) -> Result<Vec<Rule>> {
    let mut needed = Vec::new();
    for &address in addresses {
        let present = markers_about(table, &[Topic::Address(address)], marker.purpose)?;
        if !present.is_empty() && present.iter().all(|(other, _)| other.key != marker.key) {
            needed.push(marker_rule(marker, address));
        }
    }
    Ok(needed)
}

/// Leaves `marker` on exactly these addresses.
pub(crate) fn set_markers(
    table: &mut Table,
    marker: &OwnerMarker,
    addresses: &[IpAddr],
) -> Result<()> {
    let on = |&address: &IpAddr| marker_rule(marker, address);
    let wanted: Vec<_> = addresses.iter().map(on).collect();
    let ours = format!("{} {} ", marker.key, marker.purpose.word());
    let topics = [Topic::container(&marker.key)];
    table.delete_about(OWNERS, &topics, |rule| {
        rule.comment.starts_with(&ours) && !wanted.contains(rule)
    })?;
    for rule in &wanted {
        if !table
            .rules_about(OWNERS, &topics)?
            .any(|actual| actual == rule)
        {
            table.append(rule)?;
        }
    }
    Ok(())
}
