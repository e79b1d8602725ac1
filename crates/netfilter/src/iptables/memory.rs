//! The rules that one process has read, while only its own commits have followed.
//!
//! The kernel searches a chain for every rule that is asked for by handle. A process that has asked for
//! many, as for every container on the host, lists each chain once instead.

use std::collections::{HashMap, HashSet};

use super::entry::Entry;
use crate::nft::Table;

/// A call for one container with a few ports asks for fewer, and would gain nothing.
const MOST_READ_SINGLY: usize = 64;

#[derive(Default)]
pub(super) struct Memory {
    reads: usize,
    pub chains: HashMap<(Table, String), Vec<Entry>>,
    /// The chains whose rules have been put in `rules`. A commit of ours changes no rule in place.
    pub listed: HashSet<(Table, String)>,
    pub rules: HashMap<(Table, u64), Entry>,
}

impl Memory {
    pub fn count_read(&mut self) {
        self.reads += 1;
    }

    pub fn is_in_use(&self) -> bool {
        self.reads > MOST_READ_SINGLY
    }

    /// For a chain that a commit of ours has changed.
    pub fn forget_chain(&mut self, table: Table, chain: &str) {
        self.chains.remove(&(table, chain.into()));
    }

    pub fn forget_all(&mut self) {
        *self = Self {
            reads: self.reads,
            ..Self::default()
        };
    }
}
