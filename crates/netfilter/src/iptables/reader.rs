//! Reads one table of iptables-nft, from the memory where it can.

use std::cell::RefMut;

use kernel::Family;

use super::entry::Entry;
use super::index::Index;
use super::memory::Memory;
use crate::Result;
use crate::nft::{Client, Table};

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
        self.index.inspect(|index| index.count_read());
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
