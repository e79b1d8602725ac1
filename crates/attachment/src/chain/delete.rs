//! DEL replays what was recorded, whatever the configuration says by now.

use cni::{CniResult, Invocation, Target};

use crate::attachment::Attachment;
use crate::error::{Failures, despite_the_disk};
use crate::{Action, Chain, Clues, Part, Result};

impl Attachment<'_> {
    /// Replays DEL for every recorded chain, and forgets each one that went well.
    pub fn undo_chains(&mut self, sandbox: &str) -> Result<()> {
        let (target, mut failures) = (self.target(sandbox), Failures::default());
        for chain in self.record.chains.clone().iter().rev() {
            if failures
                .keep(self.unlocked(|| chain.undo(0, &target)).flatten())
                .is_some()
            {
                self.record.chains.retain(|other| other != chain);
                failures.keep(despite_the_disk(self.save()));
            }
        }
        failures.into_result()
    }

    pub fn delete_chains(
        &mut self,
        target: &Target,
        previous: Option<&CniResult>,
        unrecorded: Vec<Invocation>,
    ) -> Result<()> {
        let sandbox = self.sandbox_for_deletion(target)?;
        let made_everything = self
            .record
            .chains
            .iter()
            .any(|chain| chain.input.is_none() && chain.result().is_some());
        let summary = self.record.summary(Part::Checkpoint);
        if self.record.chains.is_empty() && !unrecorded.is_empty() {
            let (chain, target) = (Chain::presumed(unrecorded, previous), self.target(&sandbox));
            self.unlocked(|| chain.undo(0, &target))??;
        }
        self.undo_chains(&sandbox)?;
        // A full disk may have kept the plugins from noting what they removed.
        self.remove(
            if made_everything {
                &Part::ALL
            } else {
                &[Part::Checkpoint]
            },
            &Clues::default(),
        )?;
        if let Some(summary) = summary {
            self.host.log(Action::Del, &target.id, &summary);
        }
        Ok(())
    }

    /// Foreign plugins delete by name, and fail on a path that is no namespace. So they get
    /// the recorded namespace if it is still there, and never one that is known to be another's.
    fn sandbox_for_deletion(&self, target: &Target) -> Result<String> {
        let placement = &self.record.placement;
        if self.host.namespace_of(&self.record)?.is_some() {
            return Ok(placement.sandbox.clone());
        }
        let is_ours = match target.find_namespace()? {
            Some(namespace) => {
                placement.cookie.is_none()
                    || (placement.origin.boot_id == self.host.boot_id
                        && placement.cookie == namespace.route_socket().cookie()?)
            }
            None => false,
        };
        Ok(if is_ours {
            target.sandbox.clone()
        } else {
            String::new()
        })
    }
}
