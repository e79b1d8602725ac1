//! DHCP leases that are lost, or will be.

use std::collections::HashMap;

use anyhow::Result;
use dhcp::{Condition, Keys, Leases, Renewer};
use engine::Host;
use model::DhcpLease;

use super::{Finding, Severity};
use crate::inventory::Inventory;
use crate::output::count;

pub(super) fn check(host: &Host, inventory: &Inventory) -> Result<Vec<Finding>> {
    let leases = dhcp::survey(&Leases::below(host.state_directory()))?;
    let words = |lease: &DhcpLease| {
        let why = lease
            .problem
            .as_ref()
            .map_or(String::new(), |why| format!(": {why}"));
        format!("{} on {}{why}", lease.id, lease.address)
    };
    let those = |wanted| {
        Vec::from_iter(
            leases
                .iter()
                .filter(|(_, condition)| *condition == wanted)
                .map(|(lease, _)| words(lease)),
        )
    };
    let mut unattended = those(Condition::Unattended);

    // The reference's daemon keeps its leases to itself.
    let mut renewers = HashMap::new();
    for attachment in inventory
        .running()
        .filter(|one| leases.iter().all(|(lease, _)| lease.id != *one.id()))
    {
        if let Some(call) = attachment
            .record
            .external_ipam()
            .filter(|one| one.plugin == dhcp::PLUGIN)
        {
            let renewer = renewers
                .entry(Keys::socket(&call.config()?))
                .or_insert_with_key(|socket| dhcp::renewer_at(socket));
            unattended.extend((*renewer == Renewer::Nobody).then(|| attachment.id().to_string()));
        }
    }

    let finding = |details: Vec<String>, severity, kind, what: &str, cause, fix: &str| {
        (!details.is_empty()).then(|| Finding {
            severity,
            kind,
            summary: format!("{what} {}", count(details.len(), "DHCP lease")),
            details,
            cause,
            fix: fix.into(),
        })
    };
    let findings = [
        finding(
            unattended,
            Severity::Error,
            "dhcp-unattended",
            "nothing renews",
            "the DHCP daemon is not running, or has been replaced by one that does not know them",
            "systemctl enable --now holdfast-dhcp, or run Holdfast's `dhcp daemon` in another way",
        ),
        finding(
            those(Condition::Lost),
            Severity::Error,
            "dhcp-lost",
            "running containers have lost",
            "it has expired or been refused, so the address is off its link until the server grants it again",
            "see to the DHCP server; if that offers another address, have the container attached anew",
        ),
        finding(
            those(Condition::Failing),
            Severity::Warning,
            "dhcp-failing",
            "the daemon cannot renew",
            "the DHCP server is away, or its answers are of no use",
            "see to the DHCP server, and to the way there, before they expire",
        ),
    ];
    Ok(findings.into_iter().flatten().collect())
}
