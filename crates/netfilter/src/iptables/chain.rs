//! The rules of one chain, in order. A shared chain has rules for every container, so they can be
//! looked up by what they are about: a plan for many owners then need not search it for each.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::Rule;
use super::entry::{Entry, Site, Topic};
use super::listing::Listing;
use crate::Result;

/// Sorts a chain's rules.
type Rank = i64;

#[derive(Default)]
pub(super) struct Chain {
    entries: BTreeMap<Rank, Entry>,
    /// Made at the first look-up.
    by_topic: Option<HashMap<Topic, BTreeSet<Rank>>>,
    /// While its rules are read one by one: where they are, and the handles of those that have been.
    partial: Option<(Listing, HashSet<u64>)>,
}

impl FromIterator<Entry> for Chain {
    fn from_iter<T: IntoIterator<Item = Entry>>(entries: T) -> Self {
        Self {
            entries: (0..).zip(entries).collect(),
            ..Self::default()
        }
    }
}

impl Chain {
    /// One of which no rule has been read yet.
    pub fn indexed(listing: Listing) -> Self {
        Self {
            partial: Some((listing, HashSet::new())),
            ..Self::default()
        }
    }

    pub fn is_partial(&self) -> bool {
        self.partial.is_some()
    }

    /// Whether it is known to have a rule.
    pub fn has_rules(&self) -> bool {
        !self.entries.is_empty() || self.indexed_ranks() > 0
    }

    /// The ranks below this are kept for the rules that the index has.
    fn indexed_ranks(&self) -> Rank {
        (self.partial.as_ref()).map_or(0, |(listing, _)| listing.len() as Rank)
    }

    /// Has `read` fetch the rules about `topics` that are still unread. Returns false if the chain has
    /// to be listed instead, since one of them has gone.
    pub fn read_about(
        &mut self,
        topics: &[Topic],
        mut read: impl FnMut(u64) -> Result<Option<Entry>>,
    ) -> Result<bool> {
        let Some((listing, known)) = &mut self.partial else {
            return Ok(true);
        };
        let mut unread = listing.about(topics);
        unread.retain(|&(_, handle)| known.insert(handle));
        for (rank, handle) in unread {
            let Some(entry) = read(handle)? else {
                return Ok(false);
            };
            self.put(rank as Rank, entry);
        }
        Ok(true)
    }

    /// Takes a listing in place of the stored rules that have been read. The new ones keep their end.
    pub fn complete(&mut self, stored: Vec<Entry>) {
        let mut whole = Self::from_iter(stored);
        let [first, last] = self.new_at_each_end();
        for entry in first.into_iter().rev() {
            whole.insert(0, entry.clone());
        }
        for entry in last {
            whole.insert(usize::MAX, entry.clone());
        }
        *self = whole;
    }

    /// The new rules that go ahead of all stored ones, and those that go behind. A partial chain has
    /// no others.
    pub fn new_at_each_end(&self) -> [Vec<&Entry>; 2] {
        [self.entries.range(..0), self.entries.range(0..)].map(|end| {
            let entries = end.map(|(_, entry)| entry);
            entries.filter(|entry| entry.site == Site::New).collect()
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.entries.values()
    }

    /// The rules that are about any of `topics`, in order.
    pub fn about(&mut self, topics: &[Topic]) -> Vec<&Entry> {
        let ranks = self.ranks_about(topics);
        let entries = ranks.iter().filter_map(|rank| self.entries.get(rank));
        entries.collect()
    }

    fn ranks_about(&mut self, topics: &[Topic]) -> BTreeSet<Rank> {
        let by_topic = self.by_topic.get_or_insert_with(|| {
            let mut by_topic = HashMap::new();
            for (&rank, entry) in &self.entries {
                file_under_topics(&mut by_topic, rank, &entry.rule);
            }
            by_topic
        });
        let ranks = topics.iter().filter_map(|topic| by_topic.get(topic));
        ranks.flatten().copied().collect()
    }

    /// Puts a rule behind the first `position`. Only the two ends are quick, and a partial chain
    /// takes it nowhere else.
    pub fn insert(&mut self, position: usize, entry: Entry) {
        let rank = if position == 0 {
            (self.entries.first_key_value()).map_or(0, |(&first, _)| first.min(0)) - 1
        } else if position >= self.entries.len() {
            let next = (self.entries.last_key_value()).map_or(0, |(last, _)| last + 1);
            next.max(self.indexed_ranks())
        } else {
            let mut entries: Vec<_> = std::mem::take(&mut self.entries).into_values().collect();
            entries.insert(position, entry);
            *self = entries.into_iter().collect();
            return;
        };
        self.put(rank, entry);
    }

    fn put(&mut self, rank: Rank, entry: Entry) {
        if let Some(by_topic) = &mut self.by_topic {
            file_under_topics(by_topic, rank, &entry.rule);
        }
        self.entries.insert(rank, entry);
    }

    /// Removes the rules that `doomed` picks, from those about `topics` or else from all.
    pub fn remove(
        &mut self,
        topics: Option<&[Topic]>,
        mut doomed: impl FnMut(&Rule) -> bool,
    ) -> Vec<Entry> {
        let ranks = match topics {
            Some(topics) => self.ranks_about(topics),
            None => self.entries.keys().copied().collect(),
        };
        let mut removed = Vec::new();
        for rank in ranks {
            if (self.entries.get(&rank)).is_some_and(|entry| doomed(&entry.rule))
                && let Some(entry) = self.entries.remove(&rank)
            {
                self.forget(rank, &entry.rule);
                removed.push(entry);
            }
        }
        removed
    }

    fn forget(&mut self, rank: Rank, rule: &Rule) {
        if let Some(by_topic) = &mut self.by_topic {
            for topic in Topic::all_of(rule) {
                by_topic.entry(topic).or_default().remove(&rank);
            }
        }
    }
}

fn file_under_topics(by_topic: &mut HashMap<Topic, BTreeSet<Rank>>, rank: Rank, rule: &Rule) {
    for topic in Topic::all_of(rule) {
        by_topic.entry(topic).or_default().insert(rank);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A number stands for a stored rule.
    fn entry(name: &str) -> Entry {
        Entry {
            rule: Rule::new("X").jump(name),
            site: name.parse().map_or(Site::New, Site::Handle),
        }
    }

    fn names(chain: &Chain) -> String {
        chain.iter().filter_map(|one| one.rule.jumps_to()).collect()
    }

    #[test]
    fn new_rules_keep_their_end_however_much_of_the_chain_is_read() {
        let stored = Vec::from(["1", "2", "3"].map(entry));
        let mut chain = Chain::indexed(Listing::of(stored.iter()));
        for (position, name) in [(usize::MAX, "y"), (0, "b"), (0, "a"), (usize::MAX, "z")] {
            chain.insert(position, entry(name));
        }
        let read = |handle: u64| Ok(Some(entry(&handle.to_string())));
        assert!(
            chain
                .read_about(&[Topic::JumpTo("3".into())], read)
                .unwrap()
        );
        assert_eq!(names(&chain), "ab3yz");
        for _ in 0..2 {
            chain.complete(stored.clone());
            assert_eq!(names(&chain), "ab123yz");
        }
    }

    #[test]
    fn a_rule_that_has_gone_calls_for_a_listing() {
        let mut chain = Chain::indexed(Listing::of([entry("1")].iter()));
        let topics = [Topic::JumpTo("1".into())];
        assert!(!chain.read_about(&topics, |_| Ok(None)).unwrap());
    }
}
