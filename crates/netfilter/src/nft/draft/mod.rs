//! Our tables as they will be once a batch has been sent: each object is read from the kernel at
//! most once, and a read sees the changes drafted before it.

mod chains;
mod sets;

use std::collections::{BTreeMap, HashMap, HashSet};

use self::sets::Elements;
use super::model::{ChainHead, Shape};
use super::{Batch, Client, Echo, ListedRule, Table};
use crate::Result;

pub(crate) struct Draft<'a> {
    pub client: Client<'a>,
    pub batch: Batch,
    active: HashSet<Table>,
    sets: BTreeMap<Table, BTreeMap<String, Shape>>,
    elements: BTreeMap<(Table, &'static str), Elements>,
    heads: HashMap<(Table, String), Option<ChainHead>>,
    rules: HashMap<(Table, String), Vec<ListedRule>>,
    /// How much the batch adds to a chain's [`ChainHead::uses`].
    more_uses: HashMap<(Table, String), i64>,
    /// The gates that `nft` is to write: the conditions of each, and the chain that it leads to.
    gates: BTreeMap<(Table, String), (String, String)>,
}

impl<'a> Draft<'a> {
    pub fn new(client: Client<'a>) -> Self {
        Self {
            client,
            batch: Batch::default(),
            active: HashSet::new(),
            sets: BTreeMap::new(),
            elements: BTreeMap::new(),
            heads: HashMap::new(),
            rules: HashMap::new(),
            more_uses: HashMap::new(),
            gates: BTreeMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.batch.is_empty() && self.gates.is_empty()
    }

    /// Makes or wakes the table. Returns whether it was active already.
    pub fn activate(&mut self, table: Table) -> Result<bool> {
        let was_active = !self.active.insert(table) || self.client.is_active(table)?;
        if !was_active {
            self.batch.activate(table);
        }
        Ok(was_active)
    }

    /// Adds to the batch what follows from the rest of it. Only [`Draft::commit`] may come after.
    pub fn finish(&mut self) -> Result<()> {
        self.write_gates()?;
        self.delete_unused_chains()
    }

    pub fn commit(self) -> Result<Vec<Echo>> {
        match self.client.0 {
            Some(socket) if !self.batch.is_empty() => self.batch.commit(socket),
            _ => Ok(Vec::new()),
        }
    }
}
