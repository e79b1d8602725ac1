//! Converts the rules of the first release, while its containers run.
//!
//! It needs no journal, and every plan starts with it. A plan that only looks therefore compares
//! with the rules as they will be, and one that is applied converts the whole host in one batch.
//! The plan after that removes what packets may still have been using.
//! That release told its rules by their comments, so here a chain is whole if it has enough rules.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use cni::Key;
use kernel::{Family, address_from};

use crate::iptables::layout::{self as iptables_layout, FORWARD};
use crate::iptables::{self, Target, Test, Tool, Topic, markers_in, set_markers};
use crate::nft::layout::{self, GATE_PREFIX, HAIRPIN_PREFIX, HAIRPINS, OWNERS, Scope};
use crate::nft::{Chain, Draft, Listed, Rule, Rules, Step, Table, Value, Verdict};
use crate::{Backend, Flavour, Guard, Owner, OwnerMarker, Plan, Purpose, Result, guard};

const FORWARDED: &str = "forwarded";
const MARK_COMMENT: &str = "holdfast: container traffic";
const DISPATCH: &str = "published_ports";
const WIDE_GUARD: &str = "localhost_guard";
const WIDE_GUARD_COMMENT: &str = "holdfast: only the host ";

/// The map of a scope's ports, and that of their conditions.
fn maps_of(scope: Scope) -> (&'static str, &'static str) {
    match scope {
        Scope::OneAddress => ("address_ports", "address_port_conditions"),
        Scope::EveryAddress => ("ports", "port_conditions"),
    }
}

/// A localhost guard that covered every link. The plan removes it, so whoever applies the plan must
/// first guard the links that need it.
pub struct WideGuard {
    pub backend: Backend,
    /// Addresses behind those links, some with their owner.
    pub addresses: Vec<(IpAddr, Option<Key>)>,
    pub(crate) works: bool,
}

impl Plan<'_> {
    pub(crate) fn upgrade(&mut self) -> Result<()> {
        for family in Family::BOTH {
            let table = Table::ours(family);
            if self.nft.shape(table, FORWARDED)?.is_some() {
                self.upgrade_forwarding(family)?;
            }
            if self
                .nft
                .shape(table, maps_of(Scope::EveryAddress).0)?
                .is_some()
            {
                if self.has_converted_ports(table)? {
                    self.delete_old_maps(table)?;
                } else {
                    self.upgrade_ports(family)?;
                }
            }
        }
        Ok(())
    }

    /// From a set of addresses, a packet mark and one accept, to two rules an address.
    fn upgrade_forwarding(&mut self, family: Family) -> Result<()> {
        let (table, flavour) = (Table::ours(family), Flavour::Nft);
        let mut markers = HashMap::new();
        for listed in self.nft.elements(table, OWNERS.name)? {
            if let Some(marker) = OwnerMarker::parse(&listed.comment)
                && marker.purpose == Purpose::Forward
            {
                self.nft.delete_element(table, OWNERS.name, &listed.key)?;
                markers.insert(marker.key.clone(), marker);
            }
        }
        let mut owners: HashMap<_, Vec<_>> = HashMap::new();
        for Listed { key, comment, .. } in self.nft.elements(table, FORWARDED)? {
            let addresses = owners.entry(Owner::named_in(&comment)).or_default();
            addresses.extend(address_from(&key));
        }
        let filter = self.iptables.get(Tool { flavour, family }, "filter");
        // Saved with `nft list ruleset` and loaded again, it has lost its comment.
        let is_ours = |rule: &iptables::Rule| {
            is_mark_rule(rule) && ["", MARK_COMMENT].contains(&&*rule.comment)
        };
        let had_mark_rule = !filter.delete(FORWARD, is_ours)?.is_empty();
        // Whoever was not let through before is not now, until it is repaired.
        if had_mark_rule && self.nft.rules(table, "forward_mark")?.len() == 3 {
            let present: HashSet<_> = filter.rules(FORWARD)?.cloned().collect();
            for (key, addresses) in owners {
                let accepts = addresses
                    .iter()
                    .copied()
                    .flat_map(iptables_layout::accepts_for);
                for rule in accepts.filter(|rule| !present.contains(rule)) {
                    filter.append(&rule)?;
                }
                if let Some(marker) = key.and_then(|key| markers.get(&key)) {
                    set_markers(filter, marker, &addresses)?;
                }
            }
        }
        self.nft.delete_chain(table, "forward_mark")?;
        self.nft.delete_chain(table, "forward_unmark")?;
        self.nft.delete_set(table, FORWARDED)
    }

    /// From one element a port, and another for its conditions, to three.
    fn upgrade_ports(&mut self, family: Family) -> Result<()> {
        let table = Table::ours(family);
        let mut is_whole = self.nft.rules(table, DISPATCH)?.len() == family.pick(5, 6);
        is_whole &= !self.nft.rules(table, "ports_postrouting")?.is_empty();
        // An old portmap that runs on a converted host leaves these leading elsewhere.
        for entry in ["ports_prerouting", "ports_output"] {
            let rules = self.nft.rules(table, entry)?;
            is_whole &= matches!(rules, [only] if only.rule.target() == Some(DISPATCH));
        }
        for &set in layout::sets(Purpose::Ports) {
            if self.nft.shape(table, set.name)?.is_none() {
                self.nft.add_set(table, set)?;
            }
        }
        for chain in layout::port_chains(family) {
            self.nft.write_chain(table, &chain)?;
            self.found_broken
                .extend((!is_whole).then_some((table, chain.name)));
        }
        for scope in Scope::BOTH {
            for port in self.nft.elements(table, maps_of(scope).0)? {
                self.upgrade_port(family, scope, port)?;
            }
        }
        self.nft.delete_chain(table, DISPATCH)?;
        match family {
            Family::V4 => self.delete_wide_guard(),
            Family::V6 => Ok(()),
        }
    }

    fn has_converted_ports(&mut self, table: Table) -> Result<bool> {
        let holders = Scope::EveryAddress.holders().name;
        Ok(self.nft.head(table, DISPATCH)?.is_none() && self.nft.shape(table, holders)?.is_some())
    }

    /// This takes a later batch than the conversion. A packet that has entered the old rules goes on
    /// in them, but would find nothing in a map that has been deleted since.
    fn delete_old_maps(&mut self, table: Table) -> Result<()> {
        for (ports, conditions) in Scope::BOTH.map(maps_of) {
            self.nft.delete_set(table, ports)?;
            self.nft.delete_set(table, conditions)?;
        }
        // It never removed a chain.
        for chain in self.nft.client.chain_names(table)? {
            self.nft.delete_if_unused(table, &chain);
        }
        Ok(())
    }

    fn upgrade_port(&mut self, family: Family, scope: Scope, port: Listed) -> Result<()> {
        let table = Table::ours(family);
        let Value::Bytes(pair) = &port.value else {
            return Ok(());
        };
        // An old ruleset may have been loaded on top of newer rules.
        if self
            .nft
            .element(table, scope.holders().name, &port.key)?
            .is_some()
        {
            return Ok(());
        }
        let (address, number) = pair
            .split_at_checked(family.pick(4, 16))
            .unwrap_or_default();
        let entry = match self.nft.element(table, maps_of(scope).1, &port.key)? {
            None => Some(scope.dnat_chain()),
            Some(Listed {
                value: Value::Jump(old),
                ..
            }) => self.convert_gate(table, scope, &old)?,
            Some(_) => None,
        };
        let values = [
            Some(Value::Bytes(address.into())),
            number.get(..2).map(|number| Value::Bytes(number.into())),
            entry.map(Value::Jump),
        ];
        for (map, value) in scope.maps().into_iter().zip(values) {
            if let Some(value) = value {
                self.nft.put_element(
                    table,
                    map.name,
                    Listed {
                        value,
                        ..port.clone()
                    },
                )?;
            }
        }
        Ok(())
    }

    /// The conditions' text is only in the journal, so the new gate asks the old one until the next
    /// repair writes it afresh. `None` if the conditions have been lost.
    fn convert_gate(&mut self, table: Table, scope: Scope, old: &str) -> Result<Option<String>> {
        let Some(digest) = old.strip_prefix(GATE_PREFIX) else {
            return Ok(None);
        };
        if !is_old_gate(&mut self.nft, table, old)? {
            return Ok(None);
        }
        let name = scope.gate(digest);
        if self.nft.rules(table, &name)?.is_empty() {
            self.nft
                .write_chain(table, &Chain::new(&name, asking(old, &scope.dnat_chain())))?;
        }
        Ok(Some(name))
    }

    fn delete_wide_guard(&mut self) -> Result<()> {
        let table = Table::ours(Family::V4);
        let chains = self.nft.client.chain_names(table)?;
        let targets = self.nft.elements(table, HAIRPINS.name)?.into_iter();
        let targets = targets
            .filter_map(|one| Some((address_from(&one.key)?, Owner::named_in(&one.comment))));
        // These tell of bridges whose containers have all gone.
        let subnets = chains.iter().filter_map(|chain| {
            let (network, _) = chain.strip_prefix(HAIRPIN_PREFIX)?.split_once('_')?;
            Some((network.parse().ok()?, None))
        });
        let addresses = targets.chain(subnets).collect();
        let works = self.nft.rules(table, WIDE_GUARD)?.len() == 2;
        self.wide_guards.push(WideGuard {
            backend: Backend::Nftables,
            addresses,
            works,
        });
        self.nft.delete_chain(table, WIDE_GUARD)
    }

    /// The wide guard also kept the network from ports on localhost, so each gets its own rule.
    pub(crate) fn upgrade_iptables_ports(&mut self, flavour: Flavour) -> Result<()> {
        let (tool, raw) = (
            guard::tool(flavour),
            self.iptables.get(guard::tool(flavour), "raw"),
        );
        if !raw.may_mention(WIDE_GUARD_COMMENT)? {
            return Ok(());
        }
        let deleted = raw.delete("PREROUTING", |rule| {
            rule.comment.starts_with(WIDE_GUARD_COMMENT)
        })?;
        if deleted.is_empty() {
            return Ok(());
        }
        let nat = self.iptables.get(tool, "nat");
        let mut addresses = Vec::new();
        for (marker, address) in markers_in(nat)? {
            if marker.purpose == Purpose::Ports {
                let chain =
                    iptables_layout::chain_named(iptables_layout::PORTS_PREFIX, &marker.key);
                shut_localhost_ports(nat, &chain)?;
                addresses.push((address, Some(marker.key)));
            }
        }
        self.wide_guards.push(WideGuard {
            backend: Backend::Iptables(flavour),
            addresses,
            works: deleted.len() == 2,
        });
        Ok(())
    }

    /// Replaces the wide guards with one for each link that `find` gives.
    pub fn narrow_guards<E: From<crate::Error>>(
        &mut self,
        mut find: impl FnMut(&WideGuard) -> std::result::Result<Vec<Guard>, E>,
    ) -> std::result::Result<(), E> {
        for wide in std::mem::take(&mut self.wide_guards) {
            for guard in find(&wide)? {
                match &guard.owner {
                    Some(owner) if self.leaving.contains(owner) => self.unguarded.push(guard.link),
                    _ => self.want_guard(&guard, true)?,
                }
            }
        }
        Ok(())
    }
}

fn shut_localhost_ports(nat: &mut iptables::Table, chain: &str) -> Result<()> {
    let rules: Vec<_> = nat.rules(chain)?.cloned().collect();
    let mut seen = HashSet::new();
    let ports = rules.iter().enumerate();
    let firsts: Vec<_> = ports
        .filter_map(|(position, rule)| Some((position, rule, rule.host_port(Family::V4)?)))
        .filter(|&(_, _, port)| seen.insert(port))
        .collect();
    for (position, first, port) in firsts.into_iter().rev() {
        if let Some(rule) =
            iptables_layout::localhost_only(chain, port).filter(|rule| rule != first)
        {
            nat.insert(position, &rule)?;
        }
    }
    Ok(())
}

/// Deletes the accept for marked packets. It may outlive our
/// tables in an operator's saved rules, and would then accept other software's marks.
pub(crate) fn delete_mark_rule(filter: &mut iptables::Table, chain: &str) -> Result<()> {
    let is_ours = |rule: &iptables::Rule| is_mark_rule(rule) && rule.comment == MARK_COMMENT;
    if chain == FORWARD {
        filter.delete_about(chain, &[Topic::NoAddress], is_ours)?;
    }
    Ok(())
}

fn is_mark_rule(rule: &iptables::Rule) -> bool {
    let accept = |bits| {
        iptables::Rule::new(FORWARD)
            .when(Test::Mark(bits))
            .then(Target::Accept)
    };
    rule.tests()
        .any(|test| matches!(*test, Test::Mark(bits) if rule.acts_like(&accept(bits))))
}

/// It returns if the conditions hold, and otherwise ends our NAT for the flow.
fn is_old_gate(draft: &mut Draft, table: Table, chain: &str) -> Result<bool> {
    let verdicts = draft
        .rules(table, chain)?
        .iter()
        .map(|one| one.rule.steps.last());
    let wanted = [Verdict::Return, Verdict::Accept].map(Step::Verdict);
    Ok(verdicts.eq(wanted.iter().map(Some)))
}

fn asking(old_gate: &str, then: &str) -> Vec<Rule> {
    vec![
        Rule::new("ask the conditions").jump(old_gate),
        Rule::new("they hold").verdict(Verdict::Goto(then.into())),
    ]
}

/// Whether the kernel has `gate` as the upgrade left it, in working order.
pub(crate) fn is_converted_gate(draft: &mut Draft, table: Table, gate: &Chain) -> Result<bool> {
    let (Rules::Gate { then, .. }, Some((old, _))) = (&gate.rules, gate.name.rsplit_once('_'))
    else {
        return Ok(false);
    };
    Ok(
        draft.has(table, &Chain::new(&gate.name, asking(old, then)))?
            && is_old_gate(draft, table, old)?,
    )
}
