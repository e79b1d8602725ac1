//! What is wrong with the attachments in the journal.

use anyhow::Result;
use engine::{Depth, Host};
use model::{Difference, Part, Problem};

use super::{Finding, Severity};
use crate::inventory::{Attachment, Inventory, Standing};
use crate::output::count;
use crate::summary::workload;

pub(super) const BROKEN: &str = "broken";

pub(super) fn check(host: &Host, inventory: &Inventory) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for attachment in &inventory.attachments {
        let patient = Patient::new(inventory, attachment);
        if attachment.standing.should_work() {
            findings.extend(patient.broken(host));
            findings.extend(patient.displaced());
            findings.extend(patient.deserted(host)?);
        } else if attachment.standing == Standing::Deleting
            && !engine::is_busy(host, attachment.id())?
        {
            findings.push(patient.half_deleted());
        }
    }
    if !inventory.damage.is_empty() {
        findings.push(Finding {
            severity: Severity::Warning,
            kind: "damaged-journal",
            summary: format!(
                "{} cannot be read in full",
                count(inventory.damage.len(), "journal")
            ),
            details: inventory.damage.clone(),
            cause: "a power cut or a failing disk damaged the file, or a newer release wrote it",
            fix: "holdfast repair, or the next ADD or DEL if none of it can be read".into(),
        });
    }
    findings.extend(inventory.docker_failure.iter().map(|error| Finding {
        severity: Severity::Warning,
        kind: "docker",
        summary: "cannot tell whether Docker has restarted the dead allocations".into(),
        details: vec![format!("{error:#}")],
        cause: "dockerd is starting, stopping or stuck",
        fix: "run this again once `docker info` answers".into(),
    }));
    Ok(findings)
}

struct Patient<'a> {
    attachment: &'a Attachment,
    title: String,
    argument: String,
}

impl<'a> Patient<'a> {
    fn new(inventory: &Inventory, attachment: &'a Attachment) -> Self {
        let job = workload(&attachment.record).map(|name| format!(" ({name})"));
        Self {
            attachment,
            title: inventory.names.title(attachment.id()) + &job.unwrap_or_default(),
            argument: inventory.names.argument(attachment.id()),
        }
    }

    fn broken(&self, host: &Host) -> Option<Finding> {
        let (cause, details) = match self.attachment.examine(host, Depth::Delegates) {
            Ok(found) => {
                let found = found.filter(|found| !found.is_empty())?;
                (
                    self.likely_cause(&found),
                    found.iter().map(ToString::to_string).collect(),
                )
            }
            Err(error) => (
                "it could not be compared with its journal",
                vec![format!("{error:#}")],
            ),
        };
        Some(Finding {
            severity: Severity::Error,
            kind: BROKEN,
            summary: format!("{} is broken", self.title),
            details,
            cause,
            fix: format!("holdfast repair {}", self.argument),
        })
    }

    fn likely_cause(&self, found: &[Difference]) -> &'static str {
        let has = |part| found.iter().any(|one| one.resource.part() == part);
        let is_a_rule = |one: &Difference| matches!(one.problem, Problem::Rule(_));
        if self.attachment.new_sandbox.is_some() {
            "Docker restarted the allocation's pause container, and calls no plugin when it does"
        } else if self.attachment.standing == Standing::CutOff {
            "its interface was deleted, or the link that it stood on"
        } else if found.iter().all(Difference::is_a_sysctl) {
            "a sysctl was reset, as by `sysctl --system` or a network manager"
        } else if has(Part::Ports) || has(Part::Forwarding) || found.iter().all(is_a_rule) {
            "the firewall was flushed, reloaded or edited"
        } else if has(Part::Interface) {
            "a link, address or route was changed after ADD"
        } else if Part::ADJUSTMENTS.into_iter().any(has) {
            "a setting, rate limit or routing rule was changed after ADD"
        } else if has(Part::Leases) {
            "lease files were removed or overwritten"
        } else {
            "something that another plugin set up has changed"
        }
    }

    fn displaced(&self) -> Option<Finding> {
        let waits = &self.attachment.waits;
        let words = |(by, ports)| Difference::displaced(by, ports).to_string();
        (!waits.is_empty()).then(|| Finding {
            severity: Severity::Warning,
            kind: "displaced",
            summary: format!("{} has lost host ports to a newer container", self.title),
            details: waits.clone().into_iter().map(words).collect(),
            cause: "the newest ADD wins a host port, and the older container gets it back when that one goes",
            fix: format!(
                "holdfast gc --force {}, if it should be gone; otherwise restart it on another \
                 port",
                self.argument
            ),
        })
    }

    fn deserted(&self, host: &Host) -> Result<Option<Finding>> {
        let record = &self.attachment.record;
        let Some(namespace) = engine::namespace_of(host, record)? else {
            return Ok(None);
        };
        Ok((!namespace.has_process()?).then(|| Finding {
            severity: Severity::Warning,
            kind: "no-process",
            summary: format!("{} has no process", self.title),
            details: vec![format!("nothing runs in the namespace {}", record.placement.sandbox)],
            cause: "its task is between restarts, or the runtime lost track of it and left the namespace mounted",
            fix: format!("holdfast gc --force {}, if the runtime no longer lists it", self.argument),
        }))
    }

    fn half_deleted(&self) -> Finding {
        Finding {
            severity: Severity::Warning,
            kind: "half-deleted",
            summary: format!("{} is half deleted", self.title),
            details: Vec::new(),
            cause: "a DEL began and has not finished, so nothing will repair it",
            fix: format!(
                "holdfast gc --force {}, unless the runtime is still at it",
                self.argument
            ),
        }
    }
}
