//! What a transition has corrected, and what it has had to leave.

use model::{Difference, Mode};

use crate::error::Failures;
use crate::{Error, Result};

#[derive(Default)]
pub struct Report {
    pub corrected: Vec<Difference>,
    /// What is still so.
    pub left: Vec<Difference>,
    /// What a repair has left inside the container, as that one's own doing.
    pub changed: Vec<Difference>,
    /// Only a repair goes on past an error.
    pub errors: Vec<Error>,
    /// Whether it has no link, or its address has gone to another. No rule may then lead to it.
    pub is_unfit_for_rules: bool,
}

impl Report {
    /// Whether nothing is left but claims that wait their turn.
    pub(super) fn is_whole(&self) -> bool {
        self.errors.is_empty() && self.left.iter().all(Difference::is_a_waiting_claim)
    }

    /// Fails over anything but a claim that waits its turn.
    pub fn into_result(mut self) -> Result<()> {
        self.left
            .retain(|difference| !difference.is_a_waiting_claim());
        if !self.left.is_empty() {
            self.errors.push(Error::Differences(self.left));
        }
        Failures(self.errors).into_result()
    }

    pub(crate) fn append(&mut self, later: Self) {
        append_new(&mut self.corrected, later.corrected);
        append_new(&mut self.left, later.left);
        append_new(&mut self.changed, later.changed);
        self.errors.extend(later.errors);
        self.is_unfit_for_rules |= later.is_unfit_for_rules;
    }

    /// Sorts what a change of rules found. Waiting claims are as they were.
    pub(super) fn note_rules(&mut self, found: Vec<Difference>, mode: Mode) {
        let is_left = |one: &Difference| mode == Mode::Check || one.is_a_waiting_claim();
        let (left, corrected) = found.into_iter().partition(is_left);
        append_new(&mut self.left, left);
        append_new(&mut self.corrected, corrected);
    }
}

pub(super) fn append_new(list: &mut Vec<Difference>, mut found: Vec<Difference>) {
    found.retain(|one| !one.is_routine() && !list.iter().any(|known| one.repeats(known)));
    list.append(&mut found);
}
