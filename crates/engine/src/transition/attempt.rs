//! The transitions of one ADD, which are undone together if it fails.

use std::collections::BTreeSet;
use std::path::PathBuf;

use model::{Mode, Part, Record, Scope};

use super::{Kernel, Policy, Write, transition};
use crate::Result;

pub(crate) struct Attempt {
    /// The record as the ADD found it.
    pub found: Record,
    /// The latest that it has set out for.
    wanted: Option<Record>,
    /// The parts that it has changed, in the record or on the host.
    touched: BTreeSet<Part>,
}

/// What an ADD found on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    /// Nothing but any leases.
    Dead,
    Live,
    /// A link that its record lacks.
    Unrecorded,
}

impl Attempt {
    pub fn on(found: Record) -> Self {
        Self {
            found,
            wanted: None,
            touched: BTreeSet::new(),
        }
    }

    pub fn touch(&mut self, part: Part) {
        self.touched.insert(part);
    }

    pub fn advance(
        &mut self,
        kernel: &mut impl Kernel,
        next: Record,
        policy: Policy,
    ) -> Result<()> {
        let record = &*kernel.record();
        let differs = |&part: &Part| record.edits_for(&[part]).ne(next.edits_for(&[part]));
        self.touched.extend(Part::HELD.into_iter().filter(differs));
        self.wanted = Some(next.clone());
        transition(kernel, next, policy)?.into_result()
    }

    /// Where the attachment may hold leases that `record` has taken the place of.
    pub fn lease_directories(&self, record: &Record) -> Vec<PathBuf> {
        let may_have_others = self.touched.iter().any(|part| part.gives_addresses());
        let leases = [record, &self.found].into_iter().filter_map(Record::leases);
        leases
            .filter(|_| may_have_others)
            .map(|leases| leases.directory.clone())
            .collect()
    }

    /// What cannot be undone stays in the record, for DEL.
    pub fn undo(&self, kernel: &mut impl Kernel, presence: Presence) -> Result<()> {
        let mut touched = Vec::from_iter(self.touched.iter().copied());
        let lease_directories = &self.lease_directories(kernel.record());
        let removal = Policy::removal(Mode::Repair, Write::IfPossible);
        match presence {
            Presence::Live => {
                let scope = Scope::of(self.found.edits_for(&touched));
                let policy = Policy {
                    scope: &scope,
                    abandoned: self.wanted.as_ref(),
                    lease_directories,
                    ..removal
                };
                transition(kernel, self.found.clone(), policy)?.into_result()
            }
            // It keeps its interface and its addresses.
            Presence::Unrecorded => {
                touched.retain(|&part| !part.gives_addresses() && !self.found.has(part));
                let next = kernel.record().without(&touched);
                transition(kernel, next, removal).map(drop)
            }
            // It goes back to having its addresses, and nothing in the kernel.
            Presence::Dead => {
                touched.retain(|&part| part != Part::Leases);
                if touched.contains(&Part::Interface) {
                    touched.extend(Part::ADJUSTMENTS);
                }
                let bare = kernel.record().without(&touched);
                transition(
                    kernel,
                    bare,
                    Policy {
                        write: Write::Later,
                        ..removal
                    },
                )?;
                transition(
                    kernel,
                    self.found.clone(),
                    Policy {
                        lease_directories,
                        ..removal
                    },
                )
                .map(drop)
            }
        }
    }

    /// Whether `record` has something that the ADD has made, and that a repair would complete.
    pub fn has_remains_in(&self, record: &Record, presence: Presence) -> bool {
        let is_new = |&&part: &&Part| presence == Presence::Dead || !self.found.has(part);
        self.touched
            .iter()
            .filter(is_new)
            .any(|&part| record.has(part))
    }
}
