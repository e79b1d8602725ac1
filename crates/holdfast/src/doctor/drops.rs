//! What the kernel says stops a new connection to a published port.

use anyhow::Result;
use engine::Host;

use super::{Finding, Severity};
use crate::inventory::Inventory;
use crate::why;

pub(super) const KIND: &str = "forward-drop";

pub(super) fn check(host: &Host, inventory: &Inventory) -> Result<Vec<Finding>> {
    let mut findings: Vec<Finding> = Vec::new();
    for (way, failure) in why::drops(host, inventory)? {
        let summary = format!("a probe from another host is {}", failure.cause);
        match findings.iter_mut().find(|one| one.summary == summary) {
            Some(finding) => finding.details.push(way),
            None => findings.push(Finding {
                severity: Severity::Warning,
                kind: KIND,
                summary,
                details: failure.details.into_iter().chain([way]).collect(),
                cause: "the firewall does not let new connections through to a published port",
                fix: format!(
                    "{}, unless only some clients are to pass: `holdfast why --wait` traces a real one",
                    failure.command.unwrap_or("accept them there".into())
                ),
            }),
        }
    }
    Ok(findings)
}
