//! ADD and CHECK: the frame that every part shares, and what each plugin puts in it.

mod bridge;
mod delegated_ipam;
mod firewall;
mod host_local;
mod portmap;

use cni::Target;
use deadline::Backoff;
use journal::{Disk, RealDisk};
use kernel::Namespace;

pub use bridge::{BridgeRequest, Ipam};
pub use firewall::FirewallRequest;

use crate::attachment::{Attachment, NOMAD_ALLOCATION, addresses_inside};
use crate::error::{Failures, best_effort, despite_the_disk, summarise};
use crate::host::Flag;
use crate::pass::{Aim, Pass};
use crate::{Action, Clues, Displacement, Error, Host, Part, Record, Result, settings};

/// The parts that one plugin's call covers: `bridge` does host-local's work too.
fn span(part: Part) -> Vec<Part> {
    if part == Part::Interface {
        vec![Part::Leases, part]
    } else {
        vec![part]
    }
}

/// Two calls may each need the other's attachment. Both let go of everything and start again.
fn until_uncontended<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    let mut backoff = Backoff::new(deadline::for_locks());
    loop {
        match call() {
            Err(Error::Contended(_)) if backoff.pause() => {}
            outcome => return outcome,
        }
    }
}

impl Host {
    pub(crate) fn refuse_bad_settings(&self, target: &Target) -> Result<()> {
        // An ADD around this one would have refused by now, so this is part of a repair.
        let (Err(refusal), false) = (settings::validate(), cni::is_delegated()) else {
            return Ok(());
        };
        // On a new host, this may be the first event.
        let root = self.store.root();
        best_effort(
            RealDisk
                .make_directory(root)
                .map_err(journal::Error::on("make", root)),
        );
        self.log(Action::Fail, &target.id, &refusal.message);
        Err(refusal.into())
    }

    /// Runs `work` on the locked attachment, and takes back what it did if it fails.
    pub(crate) fn add<T>(
        &self,
        target: &Target,
        namespace: Option<&Namespace>,
        part: Part,
        mut work: impl FnMut(&mut Attachment) -> Result<T>,
    ) -> Result<T> {
        self.refuse_bad_settings(target)?;
        until_uncontended(|| {
            let mut attachment = self.open_attachment(&target.id)?.readable()?;
            let before = attachment.record.clone();
            attachment.place(target, namespace)?;
            let was_alive = !self.is_gone(&attachment.key, &before)?;
            if !was_alive && matches!(part, Part::Interface | Part::Leases) {
                // The rest of the chain will say what it wants this time.
                attachment.withdraw_rules()?;
            }
            match work(&mut attachment) {
                Ok(made) => {
                    self.set_flag(Flag::Deleted, &attachment.key, false);
                    attachment
                        .record
                        .summary(part)
                        .inspect(|summary| self.log(Action::Add, &target.id, summary));
                    Ok(made)
                }
                Err(error) if attachment.has_written => {
                    let undone = attachment.take_back(part, before, was_alive, namespace);
                    if !matches!(error, Error::Contended(_)) {
                        self.log(Action::Fail, &target.id, &error.to_string());
                    }
                    Err(undone
                        .err()
                        .into_iter()
                        .fold(error, |error, undo| Error::Several(vec![error, undo])))
                }
                Err(error) => Err(error),
            }
        })
    }

    /// Compares one part with the kernel, and mends it first if repair is on.
    /// `complete` fills in what the journal lacks from the call's own input.
    pub(crate) fn check(
        &self,
        target: &Target,
        namespace: Option<&Namespace>,
        part: Part,
        mut complete: impl FnMut(&mut Attachment, &mut Pass) -> Result<()>,
    ) -> Result<()> {
        best_effort(settings::validate());
        until_uncontended(|| {
            let mut attachment = self.open_attachment(&target.id)?.readable()?;
            let mut pass = Pass::new(Aim::Repair, namespace);
            pass.inherited = !attachment.record.has(part);
            complete(&mut attachment, &mut pass)?;
            let mut differences = attachment.observe(&pass, &span(part))?;
            let journal_is_stale = pass.inherited
                || attachment.is_damaged()
                || !attachment.is_placed_in(&target.sandbox, namespace)?;
            if (journal_is_stale || !differences.is_empty())
                && attachment.repairs(target)
                && attachment.may_repair(part, &pass)?
            {
                let repaired = attachment.repair(target, &mut pass, &span(part));
                differences = match repaired.and(attachment.observe(&pass, &span(part))) {
                    Err(error @ Error::Contended(_)) => return Err(error),
                    Err(error) => {
                        return Err(Error::Several(vec![error, Error::Differences(differences)]));
                    }
                    Ok(remaining) => remaining,
                };
            }
            if differences.is_empty() {
                Ok(())
            } else {
                Err(Error::Differences(differences))
            }
        })
    }

    /// Whether CHECK may mend this attachment, for a plugin that keeps no record.
    pub fn repairs(&self, target: &Target) -> bool {
        self.peek(&target.id).repairs(target)
    }
}

impl Attachment<'_> {
    /// After a failed CHECK, Nomad attaches a new namespace and leaves its task in the old one. So
    /// for Nomad, CHECK repairs.
    pub fn repairs(&self, target: &Target) -> bool {
        let asked = self
            .record
            .checkpoint
            .as_ref()
            .is_some_and(|checkpoint| checkpoint.repair);
        settings::repair().unwrap_or(asked || target.args.get(NOMAD_ALLOCATION).is_some())
            && !self.is_deleted()
    }

    /// A finished DEL leaves no tombstone. So without a record, repair needs other proof that there
    /// was none.
    fn may_repair(&self, part: Part, pass: &Pass) -> Result<bool> {
        let has_link = pass.inherited_link.is_some() || self.link()?.is_some();
        if matches!(part, Part::Interface | Part::Leases)
            && (!pass.inherited || self.holds_a_lease()?)
        {
            return Ok(true);
        }
        let Some(namespace) = pass.namespace.filter(|_| !has_link) else {
            return Ok(has_link);
        };
        let present = addresses_inside(namespace, &self.record.id.ifname)?;
        Ok(part != Part::Interface
            && self
                .record
                .addresses()
                .iter()
                .any(|address| present.contains(address)))
    }

    /// Mends `parts` in the namespace of `target`, and logs what was wrong.
    fn repair(&mut self, target: &Target, pass: &mut Pass, parts: &[Part]) -> Result<()> {
        self.prepare_repair(target, pass.namespace)?;
        self.converge(pass, parts)?;
        self.log_repair(&mut pass.differences);
        Ok(())
    }

    pub fn prepare_repair(&mut self, target: &Target, namespace: Option<&Namespace>) -> Result<()> {
        if namespace.is_some() {
            self.place(target, namespace)?;
        }
        // A failing disk is no reason to leave a container cut off. Its rules name their owner
        // regardless.
        despite_the_disk(self.commit_changes())
    }

    /// Logs the differences that a repair met, less the lost ports, which it leaves.
    pub fn log_repair(&self, differences: &mut Vec<String>) {
        let losses: Vec<_> = self
            .record
            .displaced
            .iter()
            .map(Displacement::describe)
            .collect();
        differences.retain(|difference| !losses.contains(difference));
        if !differences.is_empty() {
            self.host
                .log(Action::Repair, &self.record.id, &summarise(differences));
        }
    }

    /// Removes the rules that lead to the attachment's addresses, which are about to change or
    /// lapse.
    pub fn withdraw_rules(&mut self) -> Result<()> {
        let parts: Vec<_> = [Part::Ports, Part::Forwarding]
            .into_iter()
            .filter(|&part| self.record.has(part))
            .collect();
        self.remove_rules(&parts, &Clues::default(), &[])?;
        parts.into_iter().for_each(|part| self.record.forget(part));
        // A `checkpoint` around us is at work on its own part.
        self.record
            .checkpoint
            .take_if(|_| self.record.chains.is_empty());
        Ok(())
    }

    /// Returns the attachment to how it was `before` a failed ADD of `part`.
    fn take_back(
        &mut self,
        part: Part,
        before: Record,
        was_alive: bool,
        namespace: Option<&Namespace>,
    ) -> Result<()> {
        let (parts, mut failures) = (span(part), Failures::default());
        let clues = Clues {
            sandbox: self.record.placement.sandbox.clone(),
            ..Clues::default()
        };
        if !before.has(part) {
            // A container that was running without a journal keeps what it had.
            let was_running = part == Part::Interface && was_alive && self.link()?.is_some();
            return if was_running {
                Ok(())
            } else {
                self.remove(&parts, &clues)
            };
        }
        if !was_alive {
            failures.keep(self.remove_rules(&parts, &clues, &[]));
            if part == Part::Interface {
                failures.keep(self.remove_interface(&clues, &[])?);
            }
        }
        let attempted = std::mem::replace(&mut self.record, before);
        failures.keep(despite_the_disk(self.save()));
        if was_alive {
            failures.keep(self.converge(&mut Pass::new(Aim::Repair, namespace), &parts));
        }
        if let Some(leases) = attempted.leases.filter(|_| parts.contains(&Part::Leases)) {
            failures.keep(self.trim_leases(&leases.directory, &[]));
        }
        failures.into_result()
    }
}
