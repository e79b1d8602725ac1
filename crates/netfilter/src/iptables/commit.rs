//! Makes the edits of iptables' tables.

use std::collections::{BTreeSet, HashSet};

use super::chain::Chain;
use super::entry::{Entry, Site};
use super::index::{Index, Slot};
use super::layout::PORTS_PREFIX;
use super::{Rule, Table, Tables};
use crate::Flavour;
use crate::nft::{Batch, Draft, Echo, Position};
use crate::{Result, program};

/// Makes the edits of iptables-nft, in one batch with those of our own tables.
pub(crate) fn commit_with_nftables(tables: &Tables, mut draft: Draft) -> Result<()> {
    let (client, index) = (tables.client, tables.index);
    let edited = || edited(tables, Flavour::Nft);
    let indexed = edited().map(|table| {
        table
            .new_rules()
            .filter(|rule| table.is_indexed(rule))
            .count()
    });
    let wants_echoes = client.has_room_for_echoes(indexed.sum())?;
    for table in edited() {
        table.commit_over_netlink(&mut draft.batch, wants_echoes)?;
    }
    draft.finish()?;
    let has_batch = !draft.is_empty();
    if has_batch {
        index.bring_up_to_date(client)?;
    }
    let echoes = draft.commit()?;
    edited().for_each(|table| table.follow_in(index, &echoes));
    index.save(client, has_batch)
}

/// It goes on past a failure, and returns the first.
pub(crate) fn commit_to_legacy(tables: &Tables) -> Result<()> {
    let outcomes = edited(tables, Flavour::Legacy).map(Table::commit_with_restore);
    outcomes.fold(Ok(()), Result::and)
}

fn edited<'t, 'a>(tables: &'t Tables<'a>, flavour: Flavour) -> impl Iterator<Item = &'t Table<'a>> {
    (tables.all.values()).filter(move |table| table.tool.flavour == flavour && table.has_edits())
}

/// The new rules of a chain with their positions, in an order in which they can be added.
fn additions(chain: &Chain) -> Vec<(&Rule, Position)> {
    // Even in an empty chain the first rules say so, since the program may add others before they come.
    if chain.is_partial() || chain.iter().all(|entry| entry.site == Site::New) {
        let [first, last] = chain.new_at_each_end();
        let first = first
            .into_iter()
            .rev()
            .map(|entry| (&entry.rule, Position::First));
        let last = last.into_iter().map(|entry| (&entry.rule, Position::Last));
        return first.chain(last).collect();
    }
    let entries: Vec<_> = chain.iter().collect();
    let mut additions = Vec::new();
    for (number, run) in entries
        .split_inclusive(|entry| entry.site != Site::New)
        .enumerate()
    {
        let new = run
            .iter()
            .filter(|entry| entry.site == Site::New)
            .map(|entry| &entry.rule);
        match run.last().map(|entry| &entry.site) {
            // Naming no other rule, these cannot fail over one that has just gone.
            Some(Site::Handle(_)) if number == 0 => {
                additions.extend(new.rev().map(|rule| (rule, Position::First)));
            }
            Some(&Site::Handle(next)) => {
                additions.extend(new.map(|rule| (rule, Position::Before(next))));
            }
            _ => additions.extend(new.map(|rule| (rule, Position::Last))),
        }
    }
    additions
}

/// Likewise for a chain of which only some rules are known. Each new rule goes as early as it may.
fn early_additions(chain: &Chain) -> Vec<(&Rule, Position)> {
    let (mut additions, mut position) = (Vec::new(), Position::First);
    for entry in chain.iter() {
        match entry.site {
            Site::Handle(handle) => position = Position::After(handle),
            Site::New | Site::Line(_) => additions.push((&entry.rule, position)),
        }
    }
    additions.reverse();
    additions
}

impl Table<'_> {
    fn new_rules(&self) -> impl Iterator<Item = &Rule> {
        let entries = self.chains.values().flat_map(Chain::iter);
        entries
            .filter(|entry| entry.site == Site::New)
            .map(|entry| &entry.rule)
    }

    /// The containers' chains that lose every rule. Each deletion of one rule searches its chain,
    /// which is too slow for thousands of ports.
    fn flushed_chains(&self) -> BTreeSet<&str> {
        let emptied = self
            .deleted_rules
            .iter()
            .map(|entry| entry.rule.chain.as_str());
        let mut chains: BTreeSet<_> = emptied
            .filter(|chain| chain.starts_with(PORTS_PREFIX))
            .collect();
        chains.retain(|&chain| {
            let mut entries = self.chains.get(chain).into_iter().flat_map(Chain::iter);
            entries.all(|entry| entry.site == Site::New)
        });
        chains
    }

    fn is_indexed(&self, rule: &Rule) -> bool {
        Slot::of(self.tool, self.name, &rule.chain).is_some()
    }

    fn additions_to<'c>(&self, name: &str, chain: &'c Chain) -> Vec<(&'c Rule, Position)> {
        match self.has_only_jumps(name) {
            true => early_additions(chain),
            false => additions(chain),
        }
    }

    /// The kernel echoes a chain's new rules in the order in which they were sent.
    fn follow_in(&self, index: &Index, echoes: &[Echo]) {
        let table = self.tool.nft_table(self.name);
        let deleted = self.deleted_rules.iter().map(|entry| &entry.rule);
        for rule in self.new_rules().chain(deleted) {
            index.forget_chain(table, &rule.chain);
        }
        for (name, chain) in &self.chains {
            let Some(slot) = Slot::of(self.tool, self.name, name) else {
                continue;
            };
            let deleted = self
                .deleted_rules
                .iter()
                .filter(|entry| entry.rule.chain == *name);
            let mut deleted = Vec::from_iter(deleted.filter_map(Entry::handle));
            deleted.sort_unstable();
            let mut echoes =
                (echoes.iter()).filter(|echo| echo.table == table && echo.chain == *name);
            let added = (self.additions_to(name, chain).into_iter())
                .map(|(rule, position)| (rule, position, echoes.next().map(|echo| echo.handle)));
            index.edit(slot, &deleted, &Vec::from_iter(added));
        }
    }

    fn commit_over_netlink(&self, batch: &mut Batch, wants_echoes: bool) -> Result<()> {
        let (table, family) = (self.tool.nft_table(self.name), self.tool.family);
        let additions: Vec<_> = (self.chains.iter())
            .flat_map(|(name, chain)| self.additions_to(name, chain))
            .map(|(rule, position)| (rule, rule.to_steps(family), position))
            .collect();

        // The program goes first: if it refuses the conditions, nothing has changed.
        let (mut lines, mut chains) = (Vec::new(), BTreeSet::new());
        for (rule, _, position) in additions.iter().filter(|(_, steps, _)| steps.is_none()) {
            chains.extend([rule.chain.as_str()].into_iter().chain(rule.jumps_to()));
            lines.push(match position {
                Position::Last => rule.to_string(),
                _ => format!("-I {} {}", rule.chain, rule.specification()),
            });
        }
        if !lines.is_empty() {
            self.restore(
                self.declarations(|chain| chains.contains(chain))
                    .chain(lines),
            )?;
            let unencoded = self
                .new_rules()
                .filter(|rule| rule.to_steps(family).is_none());
            self.verify(unencoded, [])?;
        }

        if !self.new_chains.is_empty() {
            batch.add_table(table);
        }
        for chain in &self.new_chains {
            batch.add_chain(table, chain, self.hook_of(chain));
        }
        let flushed = self.flushed_chains();
        flushed
            .iter()
            .for_each(|chain| batch.flush_chain(table, chain));
        for Entry { rule, site } in &self.deleted_rules {
            if let (&Site::Handle(handle), false) = (site, flushed.contains(&*rule.chain)) {
                batch.delete_rule(table, &rule.chain, handle);
            }
        }
        for (rule, steps, position) in &additions {
            let add = match wants_echoes && self.is_indexed(rule) {
                true => Batch::add_rule_with_echo,
                false => Batch::add_rule,
            };
            if let Some(steps) = steps {
                add(batch, table, &rule.chain, steps, *position);
            }
        }
        for chain in &self.deleted_chains {
            batch.delete_chain(table, chain);
        }
        Ok(())
    }

    fn declarations(&self, is_needed: impl Fn(&str) -> bool) -> impl Iterator<Item = String> {
        let chains = self.new_chains.iter();
        let ours = chains.filter(move |chain| self.hook_of(chain).is_none() && is_needed(chain));
        ours.map(|chain| format!("-N {chain}"))
    }

    /// The edits as input for `iptables-restore --noflush`.
    fn script(&self) -> Vec<String> {
        let flushed = self.flushed_chains();
        let mut lines: Vec<_> = self.declarations(|_| true).collect();
        lines.extend(flushed.iter().map(|chain| format!("-F {chain}")));
        for Entry { rule, site } in &self.deleted_rules {
            if let (Site::Line(line), false) = (site, flushed.contains(&*rule.chain)) {
                lines.push(line.replacen("-A", "-D", 1));
            }
        }
        for (chain, entries) in &self.chains {
            let entries: Vec<_> = entries.iter().collect();
            let last_stored = entries.iter().rposition(|entry| entry.site != Site::New);
            let numbered = entries.iter().enumerate();
            for (index, Entry { rule, .. }) in numbered.filter(|(_, one)| one.site == Site::New) {
                lines.push(match Some(index) < last_stored {
                    true => format!("-I {chain} {} {}", index + 1, rule.specification()),
                    false => rule.to_string(),
                });
            }
        }
        lines.extend(
            self.deleted_chains
                .iter()
                .map(|chain| format!("-X {chain}")),
        );
        lines
    }

    fn commit_with_restore(&self) -> Result<()> {
        self.restore(self.script())?;
        let remaining: HashSet<_> = self
            .chains
            .values()
            .flat_map(Chain::iter)
            .map(|one| &one.rule)
            .collect();
        let deleted = self.deleted_rules.iter().map(|entry| &entry.rule);
        // A rule with conditions may have been replaced by its like, which we cannot tell from it.
        let is_replaced = |old: &Rule| {
            let mut conditional = self.new_rules().filter(|new| new.has_conditions());
            remaining.contains(old) || conditional.any(|new| new.may_be_listed_as(old))
        };
        // Each look searches a chain, and one transaction has made all of the edits or none.
        let gone = deleted.clone().filter(|old| !is_replaced(old));
        let former: HashSet<_> = deleted.collect();
        let added = self.new_rules().filter(|new| !former.contains(new));
        self.verify(added.take(1), gone.take(1))
    }

    fn restore(&self, lines: impl IntoIterator<Item = String>) -> Result<()> {
        self.tool.restore(self.name, lines)
    }

    /// A program that could not read its input exits with 0 too.
    fn verify<'r>(
        &self,
        added: impl IntoIterator<Item = &'r Rule>,
        deleted: impl IntoIterator<Item = &'r Rule>,
    ) -> Result<()> {
        let mut now = self.reread();
        let added = added.into_iter().map(|rule| (rule, true));
        for (rule, is_wanted) in added.chain(deleted.into_iter().map(|rule| (rule, false))) {
            let is_listed = |listed| rule == listed || is_wanted && rule.may_be_listed_as(listed);
            if now.rules(&rule.chain)?.any(is_listed) != is_wanted {
                return Err(program::had_no_effect(&self.tool.program("restore")?));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kernel::Family;

    use super::*;
    use crate::iptables::{Target, Tool};

    const TOOL: Tool = Tool {
        flavour: Flavour::Legacy,
        family: Family::V4,
    };

    fn rule(comment: &str) -> Rule {
        Rule::new("X").commented(comment).then(Target::Accept)
    }

    #[test]
    fn a_script_numbers_its_insertions_after_its_deletions() {
        let saved = ["a", "b", "c"]
            .map(|name| rule(name).to_string())
            .join("\n");
        let mut table = Table::saved_as(TOOL, "filter", &format!(":X -\n{saved}"));
        table.insert(2, &rule("middle")).unwrap();
        table.append(&rule("last")).unwrap();
        table.append(&rule("withdrawn")).unwrap();
        table
            .delete("X", |one| ["a", "withdrawn"].contains(&&*one.comment))
            .unwrap();
        assert_eq!(
            table.script(),
            [
                "-D X -m comment --comment a -j ACCEPT",
                "-I X 2 -m comment --comment middle -j ACCEPT",
                "-A X -m comment --comment last -j ACCEPT",
            ]
        );
    }

    #[test]
    fn new_rules_keep_their_order_wherever_they_go() {
        let entries = ["a", "b", "1", "c", "d", "2", "e", "f"].map(|name| Entry {
            rule: rule(name),
            site: name.parse().map_or(Site::New, Site::Handle),
        });
        let entries = Chain::from_iter(entries);
        let place_of = |chain: &[&str], handle: u64| {
            chain
                .iter()
                .position(|one| *one == handle.to_string())
                .unwrap()
        };
        for additions in [additions(&entries), early_additions(&entries)] {
            let mut chain = vec!["1", "2"];
            for (rule, position) in additions {
                let index = match position {
                    Position::First => 0,
                    Position::Before(next) => place_of(&chain, next),
                    Position::After(previous) => place_of(&chain, previous) + 1,
                    Position::Last => chain.len(),
                };
                chain.insert(index, &rule.comment);
            }
            assert_eq!(chain, ["a", "b", "1", "c", "d", "2", "e", "f"]);
        }
    }
}
