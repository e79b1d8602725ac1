//! A draft's chains and their rules.

use std::collections::hash_map::Entry;

use super::Draft;
use crate::nft::model::ChainHead;
use crate::nft::{Chain, ListedRule, Position, Rule, Rules, Table, Verdict, layout};
use crate::{Error, Result, program};

/// The handle of an object that the kernel does not have yet.
const UNSENT: u64 = 0;
/// Starts the comment of a gate's second rule, which ends in a digest of the first.
const SEAL: &str = "they do not; their digest is";

impl Draft<'_> {
    pub fn head(&mut self, table: Table, chain: &str) -> Result<Option<ChainHead>> {
        Ok(match self.heads.entry((table, chain.into())) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => *slot.insert(self.client.chain(table, chain)?),
        })
    }

    /// A chain that does not exist has none.
    pub fn rules(&mut self, table: Table, chain: &str) -> Result<&[ListedRule]> {
        Ok(self.rules_mut(table, chain)?)
    }

    fn rules_mut(&mut self, table: Table, chain: &str) -> Result<&mut Vec<ListedRule>> {
        Ok(match self.rules.entry((table, chain.into())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(self.client.rules(table, chain)?),
        })
    }

    /// Whether the chain is there, and does what `chain` says.
    pub fn has(&mut self, table: Table, chain: &Chain) -> Result<bool> {
        let name = &chain.name;
        let has_rules = match &chain.rules {
            Rules::Built(wanted) => {
                let actual = self.rules(table, name)?.iter().map(|one| &one.rule.steps);
                actual.eq(wanted.iter().map(|rule| &rule.steps))
            }
            Rules::Gate { .. } => self.has_sealed_gate(table, name)?,
        };
        Ok(has_rules && (chain.hook.is_none() || self.has_head(table, chain)?))
    }

    fn has_head(&mut self, table: Table, chain: &Chain) -> Result<bool> {
        let head = self.head(table, &chain.name)?;
        Ok(head.is_some_and(|head| head.hook == chain.hook && !head.drops_by_default))
    }

    /// We cannot encode conditions, so we note what `nft` made of them, and compare with that.
    fn has_sealed_gate(&mut self, table: Table, chain: &str) -> Result<bool> {
        if self.gates.contains_key(&(table, chain.into())) {
            return Ok(true);
        }
        let [_, last] = self.rules(table, chain)? else {
            return Ok(false);
        };
        let (actual, wanted) = (last.rule.clone(), self.seal(table, chain)?);
        Ok(actual.steps == wanted.steps && actual.comment == wanted.comment)
    }

    fn seal(&self, table: Table, chain: &str) -> Result<Rule> {
        let digest = self.client.digest_of_first_rule(table, chain)?;
        Ok(Rule::new(format!("{SEAL} {digest}")).verdict(Verdict::Return))
    }

    /// Gives a chain exactly its hook and its rules.
    pub fn write_chain(&mut self, table: Table, chain: &Chain) -> Result<()> {
        let name = &chain.name;
        let rules = match &chain.rules {
            Rules::Built(rules) => rules,
            Rules::Gate { conditions, then } => {
                // `nft` empties it before the batch is sent, and so lets go of these.
                let former = self.rules(table, name)?.to_vec();
                for target in former.iter().filter_map(|one| one.rule.target()) {
                    self.delete_if_unused(table, target);
                }
                let gate = (conditions.clone(), then.clone());
                self.gates.insert((table, name.clone()), gate);
                return Ok(());
            }
        };
        if self.has_head(table, chain)? {
            self.flush_chain(table, name)?;
        } else {
            self.delete_chain(table, name)?;
            self.batch.add_chain(table, name, chain.hook);
            let head = ChainHead {
                hook: chain.hook,
                drops_by_default: false,
                uses: 0,
            };
            self.heads.insert((table, name.clone()), Some(head));
            self.rules.insert((table, name.clone()), Vec::new());
        }
        rules
            .iter()
            .try_for_each(|rule| self.append_rule(table, name, rule.clone()))
    }

    pub fn append_rule(&mut self, table: Table, chain: &str, rule: Rule) -> Result<()> {
        self.batch.add_rule(table, chain, &rule, Position::Last);
        self.count_rule(table, chain, &rule, 1);
        let handle = UNSENT;
        self.rules_mut(table, chain)?
            .push(ListedRule { handle, rule });
        Ok(())
    }

    /// Deletes the rules that the kernel has and `doomed` picks, and returns them.
    pub fn delete_rules(
        &mut self,
        table: Table,
        chain: &str,
        doomed: impl Fn(&ListedRule) -> bool,
    ) -> Result<Vec<Rule>> {
        let rules = self.rules_mut(table, chain)?;
        let deleted: Vec<_> = rules
            .extract_if(.., |one| one.handle != UNSENT && doomed(one))
            .collect();
        for ListedRule { handle, rule } in &deleted {
            self.batch.delete_rule(table, chain, *handle);
            self.count_rule(table, chain, rule, -1);
        }
        Ok(deleted.into_iter().map(|one| one.rule).collect())
    }

    pub fn flush_chain(&mut self, table: Table, chain: &str) -> Result<()> {
        let rules = std::mem::take(self.rules_mut(table, chain)?);
        if !rules.is_empty() {
            self.batch.flush_chain(table, chain);
        }
        for ListedRule { rule, .. } in &rules {
            self.count_rule(table, chain, rule, -1);
        }
        Ok(())
    }

    /// Nothing may still lead to it.
    pub fn delete_chain(&mut self, table: Table, chain: &str) -> Result<()> {
        if self.head(table, chain)?.is_some() {
            self.flush_chain(table, chain)?;
            self.batch.delete_chain(table, chain);
            self.heads.insert((table, chain.into()), None);
            self.more_uses.remove(&(table, chain.into()));
        }
        Ok(())
    }

    /// Has a chain deleted at the end, if it is of a kind that goes with its last user.
    pub fn delete_if_unused(&mut self, table: Table, chain: &str) {
        self.count_use(table, chain, 0);
    }

    fn count_rule(&mut self, table: Table, chain: &str, rule: &Rule, change: i64) {
        self.count_use(table, chain, change);
        if let Some(target) = rule.target() {
            self.count_use(table, target, change);
        }
    }

    pub(super) fn count_use(&mut self, table: Table, chain: &str, change: i64) {
        if layout::goes_with_its_last_user(chain) {
            *self.more_uses.entry((table, chain.into())).or_default() += change;
        }
    }

    /// Has `nft` write the gates, and adds their seals to the batch. A gate leads nowhere new until
    /// the batch has been sent.
    pub(super) fn write_gates(&mut self) -> Result<()> {
        let gates = std::mem::take(&mut self.gates);
        let mut script = String::new();
        for ((table, name), (conditions, then)) in &gates {
            script += &format!(
                "add table {table}\n\
                 add chain {table} {then}\n\
                 add chain {table} {name}\n\
                 flush chain {table} {name}\n\
                 add rule {table} {name} {conditions} goto {then} comment \"the conditions hold\"\n"
            );
        }
        if script.is_empty() {
            return Ok(());
        }
        let nft = program::find("nft").ok_or(Error::NoProgram(
            "nft, which reads conditionsV4 and conditionsV6".into(),
        ))?;
        program::run(&nft, &["-f", "-"], &script)?;
        for ((table, name), (_, then)) in gates {
            self.heads.remove(&(table, name.clone()));
            self.rules.remove(&(table, name.clone()));
            if !matches!(self.rules(table, &name)?, [only] if only.rule.target() == Some(&then)) {
                return Err(program::had_no_effect(&nft));
            }
            let seal = self.seal(table, &name)?;
            self.append_rule(table, &name, seal)?;
        }
        Ok(())
    }

    pub(super) fn delete_unused_chains(&mut self) -> Result<()> {
        // Deleting one may leave another unused, so they are gone over until none goes.
        loop {
            let mut unused = Vec::new();
            for ((table, chain), more) in self.more_uses.clone() {
                if more <= 0
                    && let Some(head) = self.head(table, &chain)?
                {
                    let own_rules = self.rules(table, &chain)?.len() as i64;
                    if i64::from(head.uses) + more == own_rules {
                        unused.push((table, chain));
                    }
                }
            }
            if unused.is_empty() {
                return Ok(());
            }
            for (table, chain) in unused {
                self.delete_chain(table, &chain)?;
            }
        }
    }
}
