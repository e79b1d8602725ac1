//! The rules that one process has read, while only its own commits have followed.
//!
//! A command that covers the host makes a plan for each container. Each would read the shared rules
//! again, and have the kernel search a long chain for every rule that it asks for by handle.

use std::cell::RefMut;
use std::collections::{HashMap, HashSet};

use kernel::Family;

use super::chain::Entry;
use super::index::Index;
use crate::Result;
use crate::nft::{Client, Table};

/// A plugin makes fewer plans, and would gain nothing.
const PLANS_OF_A_COMMAND: usize = 32;

#[derive(Default)]
pub(super) struct Memory {
    plans: usize,
    chains: HashMap<(Table, String), Vec<Entry>>,
    /// The chains whose rules have been put in `rules`. A commit of ours changes no rule in place.
    listed: HashSet<(Table, String)>,
    rules: HashMap<(Table, u64), Entry>,
}

impl Memory {
    pub fn count_plan(&mut self) {
        self.plans += 1;
    }

    pub fn is_in_use(&self) -> bool {
        self.plans > PLANS_OF_A_COMMAND
    }

    /// For a chain that a commit of ours has changed.
    pub fn forget_chain(&mut self, table: Table, chain: &str) {
        self.chains.remove(&(table, chain.into()));
    }

    pub fn forget_all(&mut self) {
        *self = Self {
            plans: self.plans,
            ..Self::default()
        };
    }
}

/// Reads one table of iptables-nft, from the memory where it can.
pub(super) struct Reader<'a> {
    pub client: Client<'a>,
    pub index: Option<&'a Index>,
    pub table: Table,
    pub family: Family,
}

impl Reader<'_> {
    pub fn list(&self, chain: &str) -> Result<Vec<Entry>> {
        let Some(mut memory) = self.memory()? else {
            return self.list_anew(chain);
        };
        let name = (self.table, chain.to_owned());
        if let Some(known) = memory.chains.get(&name) {
            return Ok(known.clone());
        }
        let listed = self.list_anew(chain)?;
        memory.chains.insert(name, listed.clone());
        Ok(listed)
    }

    pub fn rule(&self, chain: &str, handle: u64) -> Result<Option<Entry>> {
        if let Some(mut memory) = self.memory()? {
            if memory.listed.insert((self.table, chain.into())) {
                let by_handle = |entry: Entry| Some(((self.table, entry.handle()?), entry));
                memory
                    .rules
                    .extend(self.list_anew(chain)?.into_iter().filter_map(by_handle));
            }
            if let Some(known) = memory.rules.get(&(self.table, handle)) {
                return Ok(Some(known.clone()));
            }
        }
        let listed = self.client.rule(self.table, chain, handle)?;
        Ok(listed.map(|one| Entry::listed(chain, one, self.family)))
    }

    fn list_anew(&self, chain: &str) -> Result<Vec<Entry>> {
        let listed = self.client.rules(self.table, chain)?.into_iter();
        Ok(listed
            .map(|one| Entry::listed(chain, one, self.family))
            .collect())
    }

    fn memory(&self) -> Result<Option<RefMut<'_, Memory>>> {
        self.index
            .map_or(Ok(None), |index| index.memory(self.client))
    }
}
