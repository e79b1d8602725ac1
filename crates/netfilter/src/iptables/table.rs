//! A table as it will be once its edits have been made. Each chain is read when it is first needed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use kernel::LegacyTable;

use super::chain::Chain;
use super::entry::{Entry, Site};
use super::index::{Index, Slot};
use super::layout::BUILT_IN;
use super::listing::Listing;
use super::reader::Reader;
use super::{Rule, Tool, Topic, forward_jumps};
use crate::Flavour;
use crate::nft::{Client, Hook};
use crate::{Error, Result};

pub(crate) struct Table<'a> {
    pub tool: Tool,
    pub name: &'static str,
    pub(super) client: Client<'a>,
    pub(super) chains: BTreeMap<String, Chain>,
    exists: BTreeMap<String, bool>,
    /// Whether all of it has been read, as iptables-legacy has to be.
    is_whole: bool,
    /// What the kernel holds for iptables-legacy, once it has been asked.
    legacy: Option<Option<LegacyTable>>,
    /// Each search goes over all of that, and a plan asks the same for each of its owners.
    mentions: BTreeMap<Vec<u8>, bool>,
    index: Option<&'a Index>,
    /// The last rule in FORWARD that a missing jump is to stay behind.
    pub last_drop: Option<Rule>,
    pub(super) new_chains: BTreeSet<String>,
    pub(super) deleted_chains: BTreeSet<String>,
    pub(super) deleted_rules: Vec<Entry>,
    /// How many of the rules in `chains` are new.
    added: usize,
}

/// The tables that one plan has looked at.
pub(crate) struct Tables<'a> {
    pub(super) client: Client<'a>,
    pub(super) index: &'a Index,
    pub(super) all: BTreeMap<(Tool, &'static str), Table<'a>>,
}

impl<'a> Tables<'a> {
    pub fn new(client: Client<'a>, index: &'a Index) -> Self {
        index.doubt();
        Self {
            client,
            index,
            all: BTreeMap::new(),
        }
    }

    pub fn get(&mut self, tool: Tool, name: &'static str) -> &mut Table<'a> {
        (self.all.entry((tool, name))).or_insert_with(|| Table {
            index: Some(self.index),
            ..Table::new(self.client, tool, name)
        })
    }

    pub fn have_edits(&self) -> bool {
        self.all.values().any(Table::has_edits)
    }
}

impl<'a> Table<'a> {
    pub fn new(client: Client<'a>, tool: Tool, name: &'static str) -> Self {
        Self {
            tool,
            name,
            client,
            chains: BTreeMap::new(),
            exists: BTreeMap::new(),
            is_whole: false,
            legacy: None,
            mentions: BTreeMap::new(),
            index: None,
            last_drop: None,
            new_chains: BTreeSet::new(),
            deleted_chains: BTreeSet::new(),
            deleted_rules: Vec::new(),
            added: 0,
        }
    }

    /// A table with nothing in it, that never asks the kernel.
    #[cfg(test)]
    pub fn saved_as(tool: Tool, name: &'static str, saved: &str) -> Self {
        let mut table = Self::new(Client(None), tool, name);
        table.take_in(saved);
        table
    }

    /// The same table as the kernel has it now.
    pub(super) fn reread(&self) -> Self {
        Self::new(self.client, self.tool, self.name)
    }

    /// The hook of one of iptables' built-in chains.
    pub(super) fn hook_of(&self, chain: &str) -> Option<Hook> {
        use libc::{NF_IP_PRI_FILTER, NF_IP_PRI_NAT_DST, NF_IP_PRI_NAT_SRC, NF_IP_PRI_RAW};
        Some(match (self.name, chain) {
            ("filter", "FORWARD") => Hook::filter(libc::NF_INET_FORWARD, NF_IP_PRI_FILTER),
            ("raw", "PREROUTING") => Hook::filter(libc::NF_INET_PRE_ROUTING, NF_IP_PRI_RAW),
            ("nat", "PREROUTING") => Hook::nat(libc::NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST),
            ("nat", "OUTPUT") => Hook::nat(libc::NF_INET_LOCAL_OUT, NF_IP_PRI_NAT_DST),
            ("nat", "POSTROUTING") => Hook::nat(libc::NF_INET_POST_ROUTING, NF_IP_PRI_NAT_SRC),
            _ => return None,
        })
    }

    pub fn has_edits(&self) -> bool {
        !(self.new_chains.is_empty()
            && self.deleted_chains.is_empty()
            && self.deleted_rules.is_empty())
            || self.added > 0
    }

    /// False if no chain's name and no comment holds `text`. That saves a program's run on
    /// iptables-legacy. Reading a chain of iptables-nft costs less than asking would.
    pub fn may_mention(&mut self, text: &str) -> Result<bool> {
        self.may_hold(text.as_bytes())
    }

    /// The same for rules about any of these addresses.
    pub fn may_mention_any(&mut self, addresses: &[IpAddr]) -> Result<bool> {
        for &address in addresses {
            if self.tool.family.has(address) && self.may_hold(&kernel::octets(address))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn may_hold(&mut self, bytes: &[u8]) -> Result<bool> {
        if self.tool.flavour == Flavour::Nft || self.is_whole {
            return Ok(true);
        }
        if let Some(&known) = self.mentions.get(bytes) {
            return Ok(known);
        }
        let is_mentioned = self.legacy()?.is_some_and(|table| table.mentions(bytes));
        self.mentions.insert(bytes.into(), is_mentioned);
        Ok(is_mentioned)
    }

    fn legacy(&mut self) -> Result<Option<&LegacyTable>> {
        if self.legacy.is_none() {
            self.legacy = Some(kernel::legacy_table(self.tool.family, self.name)?);
        }
        Ok(self.legacy.iter().flatten().next())
    }

    fn read_whole(&mut self) -> Result<()> {
        if self.tool.flavour == Flavour::Legacy && !self.is_whole {
            self.take_in(&self.tool.save(self.name)?);
        }
        Ok(())
    }

    fn take_in(&mut self, saved: &str) {
        for line in saved.lines() {
            if let Some(declaration) = line.strip_prefix(':') {
                let name = declaration.split(' ').next().unwrap_or_default();
                self.exists.insert(name.into(), true);
            } else if let Some(rule) = Rule::parse(line) {
                let (chain, site) = (rule.chain.clone(), Site::Line(line.into()));
                self.chains
                    .entry(chain)
                    .or_default()
                    .insert(usize::MAX, Entry { rule, site });
            }
        }
        self.is_whole = true;
    }

    /// Whether only the jumps to the plugins' chains are read of this one.
    pub(super) fn has_only_jumps(&self, chain: &str) -> bool {
        (self.tool.flavour, self.name, chain) == (Flavour::Nft, "filter", BUILT_IN)
    }

    /// The index, if it has a place for this chain.
    fn slot_of(&self, chain: &str) -> Option<(&'a Index, Slot)> {
        self.index.zip(Slot::of(self.tool, self.name, chain))
    }

    /// As much of a chain as has been read. Only an indexed one is left partial.
    fn open(&mut self, chain: &str) -> Result<&mut Chain> {
        self.read_whole()?;
        if !self.is_whole && !self.chains.contains_key(chain) {
            let indexed = self.slot_of(chain);
            let listing = match indexed {
                Some((index, slot)) => index.listing(self.client, slot)?,
                None => None,
            };
            let read = match listing {
                hints if self.has_only_jumps(chain) => {
                    let handles = hints.as_ref().map(Listing::handles).unwrap_or_default();
                    let jumps = forward_jumps::find(self.client, self.tool, &handles)?;
                    self.note_in_index(chain, hints, &jumps);
                    jumps
                }
                Some(listing) => Chain::indexed(listing),
                None => {
                    let listed = Chain::from_iter(self.list(chain)?);
                    self.note_in_index(chain, None, &listed);
                    listed
                }
            };
            self.chains.insert(chain.into(), read);
        }
        Ok(self.chains.entry(chain.into()).or_default())
    }

    fn note_in_index(&self, chain: &str, known: Option<Listing>, read: &Chain) {
        if let Some((index, slot)) = self.slot_of(chain) {
            let listing = Listing::of(read.iter());
            if known.as_ref() != Some(&listing) {
                index.note(slot, listing);
            }
        }
    }

    fn list(&self, chain: &str) -> Result<Vec<Entry>> {
        self.reader().list(chain)
    }

    fn reader(&self) -> Reader<'a> {
        Reader {
            client: self.client,
            index: self.index,
            table: self.tool.nft_table(self.name),
            family: self.tool.family,
        }
    }

    fn entries(&mut self, chain: &str) -> Result<&mut Chain> {
        if self.open(chain)?.is_partial() {
            self.read_in_full(chain)?;
        }
        self.open(chain)
    }

    /// A chain of which at least the rules about `topics` have been read.
    fn entries_about(&mut self, chain: &str, topics: &[Topic]) -> Result<&mut Chain> {
        let reader = self.reader();
        let read = |handle| reader.rule(chain, handle);
        match self.open(chain)?.read_about(topics, read)? {
            true => self.open(chain),
            false => self.entries(chain),
        }
    }

    /// Lists a chain of which only some rules have been read, and keeps its edits.
    pub(super) fn read_in_full(&mut self, chain: &str) -> Result<()> {
        if self.is_whole {
            return Ok(());
        }
        let deleted: HashSet<_> = self.deleted_rules.iter().map(Entry::handle).collect();
        let mut stored = self.list(chain)?;
        stored.retain(|entry| !deleted.contains(&entry.handle()));
        self.open(chain)?.complete(stored);
        Ok(())
    }

    /// A chain that does not exist has none.
    pub fn rules(&mut self, chain: &str) -> Result<impl Iterator<Item = &Rule> + Clone + use<'_>> {
        Ok(self.entries(chain)?.iter().map(|entry| &entry.rule))
    }

    /// The rules of a chain that are about any of `topics`, found without a search.
    pub fn rules_about(
        &mut self,
        chain: &str,
        topics: &[Topic],
    ) -> Result<impl Iterator<Item = &Rule> + Clone + use<'_>> {
        let entries = self.entries_about(chain, topics)?.about(topics);
        Ok(entries.into_iter().map(|entry| &entry.rule))
    }

    /// Whether its chain has a rule that acts like `rule`.
    pub fn has_like(&mut self, rule: &Rule) -> Result<bool> {
        let is_like = |actual: &Rule| actual.acts_like(rule);
        Ok(match Topic::of_action(rule) {
            Some(topic) => self.rules_about(&rule.chain, &[topic])?.any(is_like),
            None => self.rules(&rule.chain)?.any(is_like),
        })
    }

    pub fn has_chain(&mut self, chain: &str) -> Result<bool> {
        self.read_whole()?;
        if let Some(&known) = self.exists.get(chain) {
            return Ok(known);
        }
        let exists = self.chains.get(chain).is_some_and(Chain::has_rules)
            || !self.is_whole
                && (self.client.chain(self.tool.nft_table(self.name), chain)?).is_some();
        self.exists.insert(chain.into(), exists);
        Ok(exists)
    }

    pub fn ensure_chain(&mut self, chain: &str) -> Result<()> {
        if self.tool.flavour == Flavour::Nft && self.client.0.is_none() && !self.is_whole {
            return Err(Error::NoNftables("iptables-nft"));
        }
        if !self.has_chain(chain)? {
            self.exists.insert(chain.into(), true);
            self.chains.entry(chain.into()).or_default();
            if !self.deleted_chains.remove(chain) {
                self.new_chains.insert(chain.into());
            }
        }
        Ok(())
    }

    pub fn append(&mut self, rule: &Rule) -> Result<()> {
        self.insert(usize::MAX, rule)
    }

    /// Puts a rule behind the first `position` of its chain.
    pub fn insert(&mut self, position: usize, rule: &Rule) -> Result<()> {
        self.ensure_chain(&rule.chain)?;
        let entries = match position {
            0 | usize::MAX => self.open(&rule.chain)?,
            _ => self.entries(&rule.chain)?,
        };
        let (rule, site) = (rule.clone(), Site::New);
        entries.insert(position, Entry { rule, site });
        self.added += 1;
        Ok(())
    }

    /// Deletes the rules of a chain that `doomed` picks, and returns them.
    pub fn delete(&mut self, chain: &str, doomed: impl FnMut(&Rule) -> bool) -> Result<Vec<Rule>> {
        let deleted = self.entries(chain)?.remove(None, doomed);
        Ok(self.note_deleted(deleted))
    }

    /// Likewise, among the rules that are about any of `topics`.
    pub fn delete_about(
        &mut self,
        chain: &str,
        topics: &[Topic],
        doomed: impl FnMut(&Rule) -> bool,
    ) -> Result<Vec<Rule>> {
        let deleted = self
            .entries_about(chain, topics)?
            .remove(Some(topics), doomed);
        Ok(self.note_deleted(deleted))
    }

    fn note_deleted(&mut self, deleted: Vec<Entry>) -> Vec<Rule> {
        let rules = deleted.iter().map(|entry| entry.rule.clone()).collect();
        for entry in deleted {
            match entry.site {
                Site::New => self.added -= 1,
                Site::Handle(_) | Site::Line(_) => self.deleted_rules.push(entry),
            }
        }
        rules
    }

    /// Deletes a chain, its rules, and the jumps to it in `parent`.
    pub fn delete_chain(&mut self, chain: &str, parent: &str) -> Result<()> {
        if self.has_chain(chain)? {
            self.delete_about(parent, &[Topic::JumpTo(chain.into())], |_| true)?;
            self.delete(chain, |_| true)?;
            self.exists.insert(chain.into(), false);
            if !self.new_chains.remove(chain) {
                self.deleted_chains.insert(chain.into());
            }
        }
        Ok(())
    }
}
