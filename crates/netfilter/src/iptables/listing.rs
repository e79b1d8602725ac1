//! The index of one chain: the handles of its rules, by what they are about.

use std::cell::{Cell, OnceCell};
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use super::entry::Entry;
use super::{Rule, Topic};
use crate::nft::Position;

/// Sorting the records costs about as much as so many searches through them.
const SEARCHES_BEFORE_SORTING: usize = 32;

/// A checksum of a topic, and the handle of a rule that is about it.
pub(super) type Record = [u8; 12];

pub(super) fn checksum(value: impl Hash) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    value.hash(&mut hasher);
    (hasher.finish() as u32).to_ne_bytes()
}

fn records_of(rule: &Rule, handle: u64) -> impl Iterator<Item = Record> + use<> {
    Topic::all_of(rule).into_iter().map(move |topic| {
        let ([a, b, c, d], [e, f, g, h, i, j, k, l]) = (checksum(topic), handle.to_ne_bytes());
        [a, b, c, d, e, f, g, h, i, j, k, l]
    })
}

fn handle_in(&[_, _, _, _, handle @ ..]: &Record) -> u64 {
    u64::from_ne_bytes(handle)
}

fn sum_in(&[a, b, c, d, ..]: &Record) -> u32 {
    u32::from_ne_bytes([a, b, c, d])
}

#[derive(Clone, Debug, Default)]
pub(super) struct Listing(Rc<Records>);

#[derive(Clone, Debug, Default)]
struct Records {
    /// In the order of the rules.
    all: Vec<Record>,
    searches: Cell<usize>,
    /// Each checksum with its record's place, sorted.
    places: OnceCell<Vec<(u32, usize)>>,
}

impl From<Vec<Record>> for Listing {
    fn from(all: Vec<Record>) -> Self {
        Self(Rc::new(Records {
            all,
            ..Records::default()
        }))
    }
}

impl PartialEq for Listing {
    fn eq(&self, other: &Self) -> bool {
        self.records() == other.records()
    }
}

impl Listing {
    pub fn of<'e>(entries: impl Iterator<Item = &'e Entry>) -> Self {
        let stored = entries.filter_map(|entry| Some(records_of(&entry.rule, entry.handle()?)));
        Vec::from_iter(stored.flatten()).into()
    }

    pub fn records(&self) -> &[Record] {
        &self.0.all
    }

    pub fn len(&self) -> usize {
        self.records().len()
    }

    pub fn handles(&self) -> Vec<u64> {
        let mut handles = Vec::from_iter(self.records().iter().map(handle_in));
        handles.dedup();
        handles
    }

    /// The handles of the rules that may be about any of `topics`, each behind a number that sorts it.
    pub fn about(&self, topics: &[Topic]) -> Vec<(usize, u64)> {
        let mut wanted = Vec::from_iter(topics.iter().map(checksum).map(u32::from_ne_bytes));
        wanted.sort_unstable();
        wanted.dedup();
        self.0.searches.update(|searches| searches + 1);
        let places = match self.0.searches.get() > SEARCHES_BEFORE_SORTING {
            true => self.look_up(&wanted),
            false => self.search(&wanted),
        };
        let with_handle = |at| Some((at, handle_in(self.records().get(at)?)));
        places.into_iter().filter_map(with_handle).collect()
    }

    fn search(&self, wanted: &[u32]) -> Vec<usize> {
        // One bit rules out nearly all the records.
        let bit = |sum: u32| 1_u64.rotate_left(sum);
        let bits = wanted.iter().fold(0, |bits, &sum| bits | bit(sum));
        let mut places = Vec::new();
        for (at, sum) in self.records().iter().map(sum_in).enumerate() {
            if bits & bit(sum) != 0 && wanted.binary_search(&sum).is_ok() {
                places.push(at);
            }
        }
        places
    }

    fn look_up(&self, wanted: &[u32]) -> Vec<usize> {
        let sorted = self.0.places.get_or_init(|| {
            let mut places = Vec::from_iter(self.records().iter().map(sum_in).zip(0..));
            places.sort_unstable();
            places
        });
        let places_of = |&sum: &u32| {
            let from = sorted
                .iter()
                .skip(sorted.partition_point(|one| one.0 < sum));
            from.map_while(move |&(one, at)| (one == sum).then_some(at))
        };
        let mut places = Vec::from_iter(wanted.iter().flat_map(places_of));
        places.sort_unstable();
        places
    }

    /// `deleted` is sorted. `None` if the place of a rule cannot be told.
    pub fn edited(self, deleted: &[u64], added: &[Added]) -> Option<Self> {
        let mut records = Rc::unwrap_or_clone(self.0).all;
        if !deleted.is_empty() {
            records.retain(|record| deleted.binary_search(&handle_in(record)).is_err());
        }
        for &(rule, position, handle) in added {
            let is = |handle| move |record: &Record| handle_in(record) == handle;
            let at = match position {
                Position::First => 0,
                Position::Before(next) => records.iter().position(is(next))?,
                Position::After(previous) => records.iter().rposition(is(previous))? + 1,
                Position::Last => records.len(),
            };
            records.splice(at..at, records_of(rule, handle?));
        }
        Some(records.into())
    }
}

/// A rule that a commit has added, with its handle if the kernel has told it.
pub(super) type Added<'r> = (&'r Rule, Position, Option<u64>);

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::iptables::entry::Site;
    use crate::iptables::layout::PORTS;

    fn jump(to: &str) -> Rule {
        Rule::new(PORTS).jump(to)
    }

    pub fn listing(targets: &[(&str, u64)]) -> Listing {
        let entries = Vec::from_iter(targets.iter().map(|&(to, handle)| Entry {
            rule: jump(to),
            site: Site::Handle(handle),
        }));
        Listing::of(entries.iter())
    }

    #[test]
    fn rules_are_found_by_topic_in_their_order_however_often_it_is_asked() {
        let listing = listing(&[("a", 9), ("b", 5), ("c", 7), ("a", 2)]);
        let topics = ["c", "a", "none", "a"].map(|chain| Topic::JumpTo(chain.into()));
        let first = listing.about(&topics);
        assert!(first.is_sorted());
        assert_eq!(Vec::from_iter(first.iter().map(|one| one.1)), [9, 7, 2]);
        for _ in 0..2 * SEARCHES_BEFORE_SORTING {
            assert_eq!(listing.about(&topics), first);
        }
    }

    #[test]
    fn edits_leave_what_a_new_listing_would_give() {
        let [w, x, y, z] = ["w", "x", "y", "z"].map(jump);
        let added = [
            (&w, Position::Last, Some(4)),
            (&x, Position::First, Some(5)),
            (&y, Position::After(1), Some(6)),
            (&z, Position::Before(3), Some(7)),
        ];
        let before = listing(&[("a", 1), ("b", 2), ("c", 3)]);
        let after = [("x", 5), ("a", 1), ("y", 6), ("z", 7), ("c", 3), ("w", 4)];
        assert_eq!(before.clone().edited(&[2], &added), Some(listing(&after)));
        for unknown in [
            (&w, Position::Last, None),
            (&w, Position::After(8), Some(4)),
        ] {
            assert_eq!(before.clone().edited(&[], &[unknown]), None);
        }
    }
}
