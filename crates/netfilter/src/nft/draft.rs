//! Our tables as they will be once a batch has been sent: each object is read from the kernel at
//! most once, and a read sees the changes drafted before it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet, btree_map};

use cni::Key;

use super::model::{ChainHead, Shape};
use super::{
    Batch, Chain, Client, Echo, Listed, ListedRule, Position, Rule, Rules, Set, Table, Value,
    Verdict, layout,
};
use crate::{Error, Owner, Result, program};

/// The handle of an object that the kernel does not have yet.
const UNSENT: u64 = 0;
/// Starts the comment of a gate's second rule, which ends in a digest of the first.
const SEAL: &str = "they do not; their digest is";

/// What is known of a set's elements. `None` is a key known to be absent.
#[derive(Default)]
struct Elements {
    known: HashMap<Vec<u8>, Option<Listed>>,
    is_complete: bool,
    /// The keys that each owner has had. Made at the first search, so that one pass serves all.
    by_owner: Option<HashMap<Key, HashSet<Vec<u8>>>>,
}

fn file_under_owner(by_owner: &mut HashMap<Key, HashSet<Vec<u8>>>, element: &Listed) {
    if let Some(owner) = Owner::named_in(&element.comment) {
        by_owner
            .entry(owner)
            .or_default()
            .insert(element.key.clone());
    }
}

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

    fn sets(&mut self, table: Table) -> Result<&mut BTreeMap<String, Shape>> {
        Ok(match self.sets.entry(table) {
            btree_map::Entry::Occupied(known) => known.into_mut(),
            btree_map::Entry::Vacant(slot) => slot.insert(self.client.sets(table)?),
        })
    }

    pub fn shape(&mut self, table: Table, set: &str) -> Result<Option<Shape>> {
        Ok(self.sets(table)?.get(set).copied())
    }

    pub fn add_set(&mut self, table: Table, set: Set) -> Result<()> {
        self.sets(table)?.insert(set.name.into(), set.shape(table));
        let empty = Elements {
            is_complete: true,
            ..Elements::default()
        };
        self.elements.insert((table, set.name), empty);
        self.batch.add_set(table, set);
        Ok(())
    }

    /// No rule may still refer to it.
    pub fn delete_set(&mut self, table: Table, set: &'static str) -> Result<()> {
        // Before Linux 6.4, a deleted map holds on to its chains until the batch has ended.
        for element in self.elements(table, set)? {
            if let Value::Jump(_) = element.value {
                self.delete_element(table, set, &element.key)?;
            }
        }
        self.elements.remove(&(table, set));
        if self.sets(table)?.remove(set).is_some() {
            self.batch.delete_set(table, set);
        }
        Ok(())
    }

    pub fn element(
        &mut self,
        table: Table,
        set: &'static str,
        key: &[u8],
    ) -> Result<Option<Listed>> {
        if self.shape(table, set)?.is_none() {
            return Ok(None);
        }
        let elements = self.elements.entry((table, set)).or_default();
        Ok(match elements.known.get(key) {
            Some(known) => known.clone(),
            None if elements.is_complete => None,
            None => {
                let element = self.client.element(table, set, key)?;
                elements.known.insert(key.into(), element.clone());
                element
            }
        })
    }

    /// Reads these elements together, which costs less than asking for each in its turn.
    pub fn read_ahead<'k>(
        &mut self,
        table: Table,
        places: impl IntoIterator<Item = (&'static str, &'k [u8])>,
    ) -> Result<()> {
        let mut unknown = Vec::new();
        for (set, key) in places {
            let is_known = (self.elements.get(&(table, set)))
                .is_some_and(|elements| elements.is_complete || elements.known.contains_key(key));
            if !is_known && self.shape(table, set)?.is_some() {
                unknown.push((set, key));
            }
        }
        if unknown.is_empty() {
            return Ok(());
        }
        let found = self.client.elements_at(table, &unknown)?;
        for ((set, key), element) in unknown.into_iter().zip(found) {
            let elements = self.elements.entry((table, set)).or_default();
            elements.known.insert(key.into(), element);
        }
        Ok(())
    }

    fn all_elements(&mut self, table: Table, set: &'static str) -> Result<&mut Elements> {
        let exists = self.shape(table, set)?.is_some();
        let elements = self.elements.entry((table, set)).or_default();
        if exists && !elements.is_complete {
            for listed in self.client.elements(table, set)? {
                (elements.known.entry(listed.key.clone())).or_insert(Some(listed));
            }
            elements.is_complete = true;
        }
        Ok(elements)
    }

    pub fn elements(&mut self, table: Table, set: &'static str) -> Result<Vec<Listed>> {
        let known = self.all_elements(table, set)?.known.values();
        Ok(known.flatten().cloned().collect())
    }

    /// The keys of an owner's elements. The first call reads the whole set.
    pub fn keys_of(
        &mut self,
        table: Table,
        set: &'static str,
        owner: &Key,
    ) -> Result<Vec<Vec<u8>>> {
        let Elements {
            known, by_owner, ..
        } = self.all_elements(table, set)?;
        let by_owner = by_owner.get_or_insert_with(|| {
            let mut by_owner = HashMap::new();
            for element in known.values().flatten() {
                file_under_owner(&mut by_owner, element);
            }
            by_owner
        });
        let keys = by_owner.get(owner).into_iter().flatten();
        let elements = keys.filter_map(|key| known.get(key)?.as_ref());
        let owned = elements.filter(|one| Owner::named_in(&one.comment).as_ref() == Some(owner));
        Ok(owned.map(|one| one.key.clone()).collect())
    }

    /// Adds an element, in place of any with its key.
    pub fn put_element(&mut self, table: Table, set: &'static str, element: Listed) -> Result<()> {
        self.delete_element(table, set, &element.key)?;
        self.batch.add_element(table, set, &element);
        if let Value::Jump(chain) = &element.value {
            self.count_use(table, chain, 1);
        }
        let elements = self.elements.entry((table, set)).or_default();
        if let Some(by_owner) = &mut elements.by_owner {
            file_under_owner(by_owner, &element);
        }
        elements.known.insert(element.key.clone(), Some(element));
        Ok(())
    }

    pub fn delete_element(&mut self, table: Table, set: &'static str, key: &[u8]) -> Result<()> {
        let Some(element) = self.element(table, set, key)? else {
            return Ok(());
        };
        self.batch.delete_element(table, set, key);
        if let Value::Jump(chain) = &element.value {
            self.count_use(table, chain, -1);
        }
        let elements = self.elements.entry((table, set)).or_default();
        elements.known.insert(element.key, None);
        Ok(())
    }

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
                handle: UNSENT,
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

    fn count_use(&mut self, table: Table, chain: &str, change: i64) {
        if layout::goes_with_its_last_user(chain) {
            *self.more_uses.entry((table, chain.into())).or_default() += change;
        }
    }

    /// Has `nft` write the gates, and adds their seals to the batch. A gate leads nowhere new until
    /// the batch has been sent.
    fn write_gates(&mut self) -> Result<()> {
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

    fn delete_unused_chains(&mut self) -> Result<()> {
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

    pub fn commit(mut self) -> Result<Vec<Echo>> {
        self.write_gates()?;
        self.delete_unused_chains()?;
        match self.client.0 {
            Some(socket) if !self.batch.is_empty() => self.batch.commit(socket),
            _ => Ok(Vec::new()),
        }
    }
}
