//! A saved table, and the script of the edits made to it since.

use std::collections::BTreeMap;

use super::Rule;

const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

#[derive(Default)]
pub(crate) struct Table {
    chains: BTreeMap<String, Vec<Rule>>,
    script: Vec<String>,
}

impl Table {
    pub fn parse(saved: &str) -> Self {
        let mut table = Self::default();
        for line in saved.lines() {
            if let Some(name) = line
                .strip_prefix(':')
                .and_then(|rest| rest.split(' ').next())
            {
                table.chains.entry(name.into()).or_default();
            } else if let Some(rule) = Rule::parse(line) {
                table
                    .chains
                    .entry(rule.chain.clone())
                    .or_default()
                    .push(rule);
            }
        }
        table
    }

    /// The edits as input for `iptables-restore --noflush`; empty if there are none.
    pub fn script(&self, name: &str) -> String {
        if self.script.is_empty() {
            String::new()
        } else {
            format!("*{name}\n{}\nCOMMIT\n", self.script.join("\n"))
        }
    }

    pub fn has_chain(&self, chain: &str) -> bool {
        BUILT_IN.contains(&chain) || self.chains.contains_key(chain)
    }

    pub fn rules(&self, chain: &str) -> &[Rule] {
        self.chains.get(chain).map_or(&[], Vec::as_slice)
    }

    pub fn ensure_chain(&mut self, chain: &str) {
        if !self.has_chain(chain) {
            self.chains.insert(chain.into(), Vec::new());
            self.script.push(format!("-N {chain}"));
        }
    }

    pub fn append(&mut self, rule: &Rule) {
        self.ensure_chain(&rule.chain);
        self.script.push(rule.to_string());
        self.chains
            .entry(rule.chain.clone())
            .or_default()
            .push(rule.clone());
    }

    /// Puts a rule behind the first `position` of its chain.
    pub fn insert(&mut self, position: usize, rule: &Rule) {
        self.ensure_chain(&rule.chain);
        self.script.push(format!(
            "-I {} {} {}",
            rule.chain,
            position + 1,
            rule.specification()
        ));
        let rules = self.chains.entry(rule.chain.clone()).or_default();
        rules.insert(position.min(rules.len()), rule.clone());
    }

    /// Deletes the rules of a chain that `doomed` picks, and returns them.
    pub fn delete(&mut self, chain: &str, doomed: impl Fn(&Rule) -> bool) -> Vec<Rule> {
        let Some(rules) = self.chains.get_mut(chain) else {
            return Vec::new();
        };
        let deleted: Vec<_> = rules.extract_if(.., |rule| doomed(rule)).collect();
        // Each -D searches the chain, which is too slow for thousands of ports.
        if rules.is_empty() && deleted.len() > 1 && chain.starts_with(super::layout::PORTS_PREFIX) {
            self.script.push(format!("-F {chain}"));
        } else {
            self.script.extend(
                deleted
                    .iter()
                    .map(|rule| format!("-D {chain} {}", rule.specification())),
            );
        }
        deleted
    }

    /// Deletes a chain, its rules and every jump to it.
    pub fn delete_chain(&mut self, chain: &str) {
        if self.chains.remove(chain).is_some() {
            for other in self.chains.keys().cloned().collect::<Vec<_>>() {
                self.delete(&other, |rule| rule.target() == chain);
            }
            self.script
                .extend([format!("-F {chain}"), format!("-X {chain}")]);
        }
    }
}
