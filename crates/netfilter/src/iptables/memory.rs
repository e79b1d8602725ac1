//! The rules that one process has read, while only its own commits have followed.
//!
//! A command that covers the host makes a plan for each container. Each would read the shared rules
//! again, and have the kernel search a long chain for every rule that it asks for by handle.

use std::collections::{HashMap, HashSet};

use super::entry::Entry;
use crate::nft::Table;

/// A plugin makes fewer plans, and would gain nothing.
const PLANS_OF_A_COMMAND: usize = 32;

#[derive(Default)]
pub(super) struct Memory {
    plans: usize,
    pub chains: HashMap<(Table, String), Vec<Entry>>,
    /// The chains whose rules have been put in `rules`. A commit of ours changes no rule in place.
    pub listed: HashSet<(Table, String)>,
    pub rules: HashMap<(Table, u64), Entry>,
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
