//! Repairing many attachments at once, as after a flush: links one by one, rules in groups.

use std::mem::take;
use std::path::Path;

use cni::AttachmentId;
use kernel::Namespace;
use kernel::sysctl::Setting;

use crate::attachment::Seized;
use crate::flows::StaleFlows;
use crate::host::Guarded;
use crate::inspect::reconcile_loopback;
use crate::pass::{Aim, Pass, Rules};
use crate::{Depth, Error, Host, Part, Result};

/// So many share one change of the rules, and stay locked until it is made.
const GROUP: usize = 64;

/// The outcome of a repair.
#[derive(Debug, Default)]
pub struct Repair {
    pub mended: Vec<String>,
    /// What is still wrong afterwards.
    pub remaining: Vec<String>,
}

/// One attachment's repair so far.
struct Job<'h> {
    /// `None` if there is nothing more to do.
    seized: Option<Seized<'h>>,
    outcome: Result<Repair>,
}

impl Host {
    /// Repairs attachments in the order given, which should be newest first, since the newest has
    /// the right to a port. A path beside one is a new, empty namespace to rebuild it in.
    ///
    /// An attachment that a call is at work on gets [`Error::Contended`]. One that is dead, or that
    /// a DEL has begun on, is left alone.
    pub fn repair(
        &self,
        attachments: &[(AttachmentId, Option<String>)],
        depth: Depth,
    ) -> Result<Vec<Result<Repair>>> {
        let (mut flows, mut outcomes, mut with_delegates) =
            (StaleFlows::default(), Vec::new(), Vec::new());
        for group in attachments.chunks(GROUP) {
            let start = |(id, sandbox): &(_, Option<String>)| {
                self.repair_links(id, sandbox.as_deref())
                    .unwrap_or_else(|error| Job {
                        seized: None,
                        outcome: Err(error),
                    })
            };
            let mut jobs: Vec<_> = group.iter().map(start).collect();
            // Together they fail if two want one port, or if any one fails. Alone, each has its own
            // outcome.
            if self.repair_rules(&mut jobs, &mut flows).is_err() {
                jobs.iter_mut()
                    .for_each(|job| job.repair_rules_alone(&mut flows));
            }
            for (
                Job {
                    seized,
                    mut outcome,
                },
                (_, new_sandbox),
            ) in jobs.into_iter().zip(group)
            {
                if let (Some(Seized { attachment, .. }), Ok(repair)) = (&seized, &mut outcome) {
                    attachment.log_repair(&mut repair.mended);
                    let asks_delegates = depth == Depth::Delegates || new_sandbox.is_some();
                    if asks_delegates
                        && !attachment.record.chains.is_empty()
                        && attachment.record.displaced.is_empty()
                    {
                        with_delegates.push((outcomes.len(), attachment.record.id.clone()));
                    }
                }
                outcomes.push(outcome);
            }
        }
        // One walk over the tracked flows serves them all.
        flows.clear(self)?;
        // Last, and each under its own lock alone, since a delegate may take its time.
        for (number, id) in with_delegates {
            if let Some(outcome @ Ok(_)) = outcomes.get_mut(number) {
                *outcome =
                    self.repair_delegates(&id, outcome.as_mut().map(take).unwrap_or_default());
            }
        }
        Ok(outcomes)
    }

    fn seize_for_repair(&self, id: &AttachmentId) -> Result<Seized<'_>> {
        self.seize(id)?
            .ok_or_else(|| Error::Contended(id.to_string()))
    }

    fn repair_links(&self, id: &AttachmentId, new_sandbox: Option<&str>) -> Result<Job<'_>> {
        let mut seized = self.seize_for_repair(id)?;
        let attachment = &mut seized.attachment;
        let namespace = match new_sandbox {
            Some(path) => Some(open_new_namespace(Path::new(path))?),
            None => self.namespace_of(&attachment.record)?,
        };
        if attachment.record.is_empty()
            || attachment.is_deleted()
            || (namespace.is_none() && self.is_gone(&attachment.key, &attachment.record)?)
        {
            return Ok(Job {
                seized: None,
                outcome: Ok(Repair::default()),
            });
        }
        let origin = &attachment.record.placement.origin;
        if origin.boot_id == self.boot_id && origin.host != self.cookie {
            return Err(Error::Refused(format!(
                "{id} was attached from another host namespace: repair it from there"
            )));
        }
        let target = attachment.target(new_sandbox.unwrap_or(&attachment.record.placement.sandbox));
        let mut pass = Pass::new(Aim::Repair, namespace.as_ref());
        pass.rules = Rules::Later;
        reconcile_loopback(&mut pass)?;
        if new_sandbox.is_some()
            || attachment.record.dead_since.is_some()
            || attachment.is_damaged()
        {
            attachment.prepare_repair(&target, pass.namespace)?;
        }
        attachment.reconcile(
            &mut pass,
            &[Part::Leases, Part::Interface, Part::Checkpoint],
        )?;

        // A pass that mends either succeeds or fails, except over this part.
        let remaining = attachment.observe(&pass, &[Part::Checkpoint])?;
        let mut mended = take(&mut pass.differences);
        mended.retain(|difference| !remaining.contains(difference));
        Ok(Job {
            seized: Some(seized),
            outcome: Ok(Repair { mended, remaining }),
        })
    }

    /// Mends the rules of all `jobs` with one plan.
    fn repair_rules(&self, jobs: &mut [Job], flows: &mut StaleFlows) -> Result<()> {
        let _lock = self.lock(Guarded::Rules)?;
        let mut pass = Pass::new(Aim::Repair, None);
        pass.rules = Rules::Into(Box::new(self.plan_to_mend()?));
        let found: Vec<_> = jobs
            .iter_mut()
            .map(|job| job.reconcile_rules(&mut pass, flows))
            .collect::<Result<_>>()?;
        if let Rules::Into(plan) = pass.rules {
            self.apply(*plan)?;
        }
        pass.deferred.iter().try_for_each(Setting::apply)?;
        jobs.iter_mut()
            .zip(found)
            .for_each(|(job, found)| job.note(Ok(found)));
        Ok(())
    }

    fn repair_delegates(&self, id: &AttachmentId, mut repair: Repair) -> Result<Repair> {
        let mut seized = self.seize_for_repair(id)?;
        let attachment = &mut seized.attachment;
        if let Some(namespace) = self
            .namespace_of(&attachment.record)?
            .filter(|_| !attachment.is_deleted())
        {
            let sandbox = attachment.record.placement.sandbox.clone();
            repair
                .mended
                .extend(attachment.verify_chains(&sandbox, &namespace, true)?);
            repair.remaining = attachment.observe(
                &Pass::new(Aim::Observe, Some(&namespace)),
                &[Part::Checkpoint],
            )?;
        }
        Ok(repair)
    }
}

impl Job<'_> {
    /// Returns the differences.
    fn reconcile_rules(&mut self, pass: &mut Pass, flows: &mut StaleFlows) -> Result<Vec<String>> {
        let Some(Seized { attachment, .. }) = &mut self.seized else {
            return Ok(Vec::new());
        };
        pass.stale_flows = take(flows);
        let outcome = attachment.repair_interface_rules(pass);
        let outcome =
            outcome.and_then(|()| attachment.reconcile(pass, &[Part::Forwarding, Part::Ports]));
        *flows = take(&mut pass.stale_flows);
        outcome.map(|()| take(&mut pass.differences))
    }

    fn repair_rules_alone(&mut self, flows: &mut StaleFlows) {
        let found = self.reconcile_rules(&mut Pass::new(Aim::Repair, None), flows);
        self.note(found);
    }

    fn note(&mut self, found: Result<Vec<String>>) {
        match (&mut self.outcome, found) {
            (Ok(repair), Ok(found)) => repair.mended.extend(found),
            (Ok(_), Err(error)) => self.outcome = Err(error),
            (Err(_), _) => {}
        }
    }
}

fn open_new_namespace(path: &Path) -> Result<Namespace> {
    if Namespace::is_current(path) {
        return Err(Error::Refused(format!(
            "{path:?} is the host's own network namespace"
        )));
    }
    Namespace::open(path)?
        .ok_or_else(|| Error::Refused(format!("{path:?} is not a network namespace")))
}
