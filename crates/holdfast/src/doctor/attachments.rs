//! Attachments that wait for a port, have been left behind, or have a damaged journal.

use std::collections::BTreeMap;

use anyhow::Result;
use engine::Host;
use kernel::Occupants;
use model::Difference;

use super::{Finding, Severity};
use crate::inventory::{Attachment, Inventory, Standing};
use crate::output::count;

pub(super) fn check(host: &Host, inventory: &Inventory) -> Result<Vec<Finding>> {
    let (mut findings, occupants) = (Vec::new(), Occupants::default());
    for attachment in &inventory.attachments {
        let patient = Patient::new(inventory, attachment);
        if attachment.standing.should_work() {
            findings.extend(patient.displaced());
            if engine::is_abandoned_among(host, &attachment.record, &occupants)? {
                findings.push(patient.deserted());
            }
        } else if attachment.standing == Standing::Deleting && !ops::is_busy(host, attachment.id())?
        {
            findings.push(patient.half_deleted());
        }
    }
    findings.extend(shared_addresses(inventory));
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

/// Two on one network. On two networks, it is their subnets that are at fault.
fn shared_addresses(inventory: &Inventory) -> Option<Finding> {
    let mut holders: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for one in inventory
        .running()
        .filter(|one| one.standing == Standing::Live)
    {
        for address in one.record.spec().container_addresses() {
            holders
                .entry((&one.id().network, address))
                .or_default()
                .push(inventory.names.title(one.id()));
        }
    }
    holders.retain(|_, titles| titles.len() > 1);
    let words = |((_, address), titles): (_, Vec<String>)| {
        format!("{address} is on {}", titles.join(" and "))
    };
    (!holders.is_empty()).then(|| Finding {
        severity: Severity::Warning,
        kind: "shared-address",
        summary: "two containers have one address".into(),
        details: holders.into_iter().map(words).collect(),
        cause: "both were given it as a static one, as during a rolling update",
        fix: "stop one of them, or give it another address".into(),
    })
}

struct Patient<'a> {
    attachment: &'a Attachment,
    title: String,
    argument: String,
}

impl<'a> Patient<'a> {
    fn new(inventory: &Inventory, attachment: &'a Attachment) -> Self {
        Self {
            attachment,
            title: inventory.names.full_title(attachment.id()),
            argument: inventory.names.argument(attachment.id()),
        }
    }

    fn displaced(&self) -> Option<Finding> {
        let waits = &self.attachment.waits;
        let words = |(by, ports)| Difference::displaced(by, ports).to_string();
        (!waits.is_empty()).then(|| Finding {
            severity: Severity::Warning,
            kind: "displaced",
            summary: format!("{} waits for host ports that another container holds", self.title),
            details: waits.clone().into_iter().map(words).collect(),
            cause: "two containers have asked for one port, and this one gets it when the other goes",
            fix: "stop whichever of the two should not have the port, or move it to another".into(),
        })
    }

    fn deserted(&self) -> Finding {
        let sandbox = &self.attachment.record.placement.sandbox;
        Finding {
            severity: Severity::Warning,
            kind: "no-process",
            summary: format!("{} has no process", self.title),
            details: vec![format!("nothing runs in the namespace {sandbox}")],
            cause: "its task is between restarts, or the runtime lost track of it and left the namespace mounted",
            fix: format!(
                "holdfast gc --abandoned {}, if the runtime no longer lists it",
                self.argument
            ),
        }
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
