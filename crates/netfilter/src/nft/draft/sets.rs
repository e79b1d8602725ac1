//! A draft's sets and maps, and their elements.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};

use cni::Key;

use super::Draft;
use crate::nft::model::Shape;
use crate::nft::{Listed, Set, Table, Value};
use crate::{Owner, Result};

/// What is known of a set's elements. `None` is a key known to be absent.
#[derive(Default)]
pub(super) struct Elements {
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

impl Draft<'_> {
    fn sets(&mut self, table: Table) -> Result<&mut BTreeMap<String, Shape>> {
        Ok(match self.sets.entry(table) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(self.client.sets(table)?),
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
}
