//! The rules of one chain, in order. A shared chain has rules for every container, so they can be
//! looked up by what they are about: a plan for many owners then need not search it for each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use cni::Key;

use super::{Rule, Target, Test};
use crate::{HostPort, Owner, Protocol};

/// Where a rule is kept, and so how to delete it.
#[derive(Clone, PartialEq)]
pub(super) enum Site {
    /// Not in the kernel yet.
    New,
    Handle(u64),
    /// The line of `iptables-save`.
    Line(String),
}

#[derive(Clone)]
pub(super) struct Entry {
    pub rule: Rule,
    pub site: Site,
}

/// Something that a rule is about.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// Its [`Rule::subject`].
    Address(IpAddr),
    JumpTo(String),
    /// A jump lists this port, or a goto has it.
    Port(Protocol, u16),
    /// A jump lists none, as in the oldest releases of portmap.
    AnyPort,
    /// Its comment starts with the key of one of this container's interfaces on one network.
    Container(String),
}

impl Topic {
    pub fn container(key: &Key) -> Self {
        Self::Container(key.reference_digest().into())
    }

    /// Those of the jumps that may let in one of `ports`, on any address.
    pub fn ports<'p>(ports: impl IntoIterator<Item = &'p HostPort>) -> Vec<Self> {
        let listed = (ports.into_iter()).map(|port| Self::Port(port.protocol, port.port));
        listed.chain([Self::AnyPort]).collect()
    }

    fn all_of(rule: &Rule) -> Vec<Self> {
        let mut topics = Vec::from_iter(rule.subject().map(Self::Address));
        topics.extend(Owner::named_in(&rule.comment).as_ref().map(Self::container));
        if let Some(chain) = rule.jumps_to() {
            topics.push(Self::JumpTo(chain.into()));
            let ports = rule.tests().find_map(|test| match test {
                Test::Ports(ports) => Some(ports),
                _ => None,
            });
            match rule.protocol().zip(ports) {
                Some((protocol, ports)) => {
                    topics.extend(ports.iter().map(|&port| Self::Port(protocol, port)));
                }
                None => topics.push(Self::AnyPort),
            }
        }
        if let (Target::Goto(_), Some(protocol)) = (&rule.target, rule.protocol()) {
            topics.extend(rule.tests().filter_map(|test| match *test {
                Test::Port(port) => Some(Self::Port(protocol, port)),
                _ => None,
            }));
        }
        topics
    }
}

/// Sorts a chain's rules.
type Rank = i64;

#[derive(Default)]
pub(super) struct Chain {
    entries: BTreeMap<Rank, Entry>,
    /// Made at the first look-up.
    by_topic: Option<HashMap<Topic, BTreeSet<Rank>>>,
}

impl FromIterator<Entry> for Chain {
    fn from_iter<T: IntoIterator<Item = Entry>>(entries: T) -> Self {
        Self {
            entries: (0..).zip(entries).collect(),
            by_topic: None,
        }
    }
}

impl Chain {
    pub fn len(&self) -> usize {
        self.entries.len()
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

    /// Puts a rule behind the first `position`. Only the two ends are quick.
    pub fn insert(&mut self, position: usize, entry: Entry) {
        let rank = if position >= self.len() {
            (self.entries.last_key_value()).map_or(0, |(last, _)| last + 1)
        } else if position == 0 {
            (self.entries.first_key_value()).map_or(0, |(first, _)| first - 1)
        } else {
            let mut entries: Vec<_> = std::mem::take(&mut self.entries).into_values().collect();
            entries.insert(position, entry);
            *self = entries.into_iter().collect();
            return;
        };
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
