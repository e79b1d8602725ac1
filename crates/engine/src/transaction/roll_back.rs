//! Puts the record and the host back as a failed ADD found them.

use model::{Mode, Part, Scope};

use super::Transaction;
use crate::Result;
use crate::error::despite_the_disk;
use crate::notes::Flag;
use crate::reconcile::{self, Options};
use crate::teardown::{self, Removal};

impl Transaction<'_, '_> {
    /// What cannot be undone stays in the record, for DEL.
    pub(super) fn roll_back(mut self) -> Result<()> {
        let Some(start) = self.start else {
            return Ok(());
        };
        let (was_alive, had_link) = (start.was_alive, start.had_link());
        let removal = Removal::rollback(&self.target.sandbox);
        let mut fresh = self.touched.clone();
        // Adjustments add up, so going back to the former ones takes undoing them all.
        fresh.retain(|&part| !self.before.has(part) || part.is_an_adjustment());
        if had_link && fresh.contains(&Part::Interface) {
            // A container that was running without a journal keeps what it had.
            fresh.retain(|part| !part.gives_addresses());
            return teardown::remove(self.attachment, &fresh, &removal);
        }
        let attempted = self.attachment.record.clone();
        if !was_alive {
            // A dead attachment goes back to having its addresses, and nothing in the kernel.
            fresh.extend(self.touched.iter().filter(|&&part| part != Part::Leases));
        }
        let is_new = |part: &Part| !was_alive || !self.before.has(*part);
        if let Err(error) = teardown::remove(self.attachment, &fresh, &removal) {
            if fresh.iter().any(is_new) {
                // No repair may complete what the runtime knows to have failed.
                Flag::Deleted.set(&self.attachment.key);
            }
            return Err(error);
        }

        self.attachment.record = self.before.clone();
        despite_the_disk(self.attachment.save())?;
        if was_alive {
            let edits = self
                .before
                .edits()
                .filter(|edit| self.touched.contains(&edit.part()));
            let former_ports = Vec::from_iter(attempted.host_ports());
            let options = Options {
                former_ports: Some(&former_ports),
                ..Options::new(Mode::Repair, self.namespace)
            };
            reconcile::converge(self.attachment, &Scope::of(edits), options)?.into_result()?;
        }
        self.free_unused_leases(attempted)
    }
}
