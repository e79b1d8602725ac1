//! Which entry of its list a call is about.
//!
//! A runtime does not say, and a plugin may stand in a list twice. So an entry is known by a digest of its
//! keys. One with other keys is a further entry, unless the list is being run again and has not yet reached
//! the plugin's old step: then the entry has been edited.

use crate::{Record, Step};

/// A plugin's place in a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub plugin: String,
    /// 0 for the plugin's first entry.
    pub occurrence: usize,
}

/// What tells one of a plugin's entries from another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListEntry {
    pub digest: String,
    /// Whether it comes after the plugin that makes the interface.
    pub follows_interface: bool,
}

impl Slot {
    pub fn first(plugin: &str) -> Self {
        Self {
            plugin: plugin.into(),
            occurrence: 0,
        }
    }
}

impl Record {
    /// For an ADD.
    pub fn slot_to_fill(&self, plugin: &str, entry: Option<&ListEntry>) -> Slot {
        self.choose_slot(plugin, entry, |slot| self.unreached.contains(slot))
    }

    /// For a CHECK or a repair, whose list may have been edited since ADD. Only a record that has been
    /// pieced together from such calls can lack an entry.
    pub fn slot_to_check(&self, plugin: &str, entry: Option<&ListEntry>) -> Slot {
        self.choose_slot(plugin, entry, |_| !self.is_partial)
    }

    fn choose_slot(
        &self,
        plugin: &str,
        entry: Option<&ListEntry>,
        is_open: impl Fn(&Slot) -> bool,
    ) -> Slot {
        let Some(entry) = entry else {
            return Slot::first(plugin);
        };
        let steps = || self.steps.iter().filter(|step| step.slot.plugin == plugin);
        let same = steps()
            .find(|step| (step.entry.as_ref()).is_some_and(|one| one.digest == entry.digest));
        match same.or_else(|| steps().find(|step| step.entry.is_none() || is_open(&step.slot))) {
            Some(step) => step.slot.clone(),
            None => Slot {
                occurrence: steps()
                    .map(|step| step.slot.occurrence + 1)
                    .max()
                    .unwrap_or(0),
                ..Slot::first(plugin)
            },
        }
    }

    /// Notes that the chosen steps are about to be run again.
    pub fn expect_again(&mut self, is_chosen: impl Fn(&Slot, &ListEntry) -> bool) {
        for step in &self.steps {
            let is_due = step
                .entry
                .as_ref()
                .is_some_and(|entry| is_chosen(&step.slot, entry));
            if is_due && !self.unreached.contains(&step.slot) {
                self.unreached.push(step.slot.clone());
            }
        }
    }

    /// The record without those of a plugin's steps that a whole run of the list has not reached.
    pub fn without_unreached(&self, is_of_the_list: impl Fn(&str) -> bool) -> Self {
        let mut record = self.clone();
        for slot in self
            .unreached
            .iter()
            .filter(|slot| is_of_the_list(&slot.plugin))
        {
            record.set_step(Step {
                slot: slot.clone(),
                entry: None,
                edits: Vec::new(),
            });
        }
        record
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Edit;

    fn entry(digest: &str) -> ListEntry {
        ListEntry {
            digest: digest.into(),
            follows_interface: true,
        }
    }

    /// Returns the occurrence that the entry gets.
    fn add(record: &mut Record, digest: &str) -> usize {
        let entry = Some(entry(digest));
        let slot = record.slot_to_fill("twice", entry.as_ref());
        let edits = vec![Edit::FilterSourceMac];
        record.replan(Step {
            slot: slot.clone(),
            entry,
            edits,
        });
        slot.occurrence
    }

    fn record() -> Record {
        let mut record = Record::new(cni::AttachmentId::new("net", "web", "eth0").unwrap());
        assert_eq!(["a", "b"].map(|digest| add(&mut record, digest)), [0, 1]);
        record
    }

    #[test]
    fn a_retry_keeps_its_slot_and_an_edited_entry_takes_over_its_own() {
        let mut record = record();
        assert_eq!(
            ["a", "b", "b"].map(|digest| add(&mut record, digest)),
            [0, 1, 1]
        );
        record.expect_again(|_, _| true);
        assert_eq!(
            ["a", "edited", "new"].map(|digest| add(&mut record, digest)),
            [0, 1, 2]
        );
    }

    #[test]
    fn a_whole_run_drops_the_entry_that_it_has_not_reached() {
        let mut record = record();
        record.expect_again(|_, _| true);
        add(&mut record, "b");
        let steps = record.without_unreached(|_| true).steps;
        assert!(steps.iter().map(|step| step.slot.occurrence).eq([1]));
    }

    #[test]
    fn check_adopts_a_further_entry_only_into_a_partial_record() {
        let mut record = record();
        let checked = |record: &Record, digest| {
            record
                .slot_to_check("twice", Some(&entry(digest)))
                .occurrence
        };
        assert_eq!(
            ["b", "edited"].map(|digest| checked(&record, digest)),
            [1, 0]
        );
        record.is_partial = true;
        assert_eq!(
            ["b", "third"].map(|digest| checked(&record, digest)),
            [1, 2]
        );
    }
}
