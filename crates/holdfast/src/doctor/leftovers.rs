//! What dead containers and the reference plugins have left on the host.

use std::collections::BTreeSet;

use anyhow::Result;
use engine::Host;
use model::Liveness;

use super::{Finding, Severity};
use crate::gc::{self, Trace};
use crate::inventory::Inventory;
use crate::output::count;

pub(super) fn check(host: &Host, inventory: &Inventory) -> Result<Vec<Finding>> {
    let traces = gc::traces(host, inventory)?;
    let titles = |fits: fn(&Trace) -> bool| -> Vec<_> {
        let fitting = traces.iter().filter(|trace| fits(trace));
        fitting.map(|trace| trace.title(inventory)).collect()
    };
    let dead = titles(|trace| trace.is_dead());
    let unjournaled =
        titles(|trace| trace.journaled.is_none() && trace.leftover.liveness == Liveness::Live);
    let stale = stale_ports(host)?;
    let findings = [
        Finding {
            severity: Severity::Warning,
            kind: "dead",
            summary: format!("{} not released", count(dead.len(), "dead attachment")),
            details: dead,
            cause: "no DEL came; each keeps its address for a week, unless another container needs it",
            fix: "holdfast gc, if they will not come back".into(),
        },
        Finding {
            severity: Severity::Warning,
            kind: "no-journal",
            summary: format!("{} with no journal, which cannot be repaired", count(unjournaled.len(), "attachment")),
            details: unjournaled,
            cause: "the reference plugins made them, or their journals were lost",
            fix: "holdfast adopt; release any that the runtime no longer lists with `holdfast gc --force ID`".into(),
        },
        Finding {
            severity: Severity::Warning,
            kind: "stale-port",
            summary: "rules of the reference plugins send host ports to addresses that no container has".into(),
            details: stale,
            cause: "their DEL never came; a new container on such a port replaces the rule",
            fix: "holdfast gc --force NETWORK/ID, while its lease is there; otherwise a firewall reload".into(),
        },
    ];
    Ok(findings
        .into_iter()
        .filter(|finding| !finding.details.is_empty())
        .collect())
}

fn stale_ports(host: &Host) -> Result<Vec<String>> {
    let holders = host.netfilter()?.plan().reference_ports()?;
    if holders.is_empty() {
        return Ok(Vec::new());
    }
    let Some(links) = engine::unmanaged_addresses(host)? else {
        return Ok(Vec::new());
    };
    let stale: BTreeSet<_> = (holders.iter())
        .filter_map(|holder| {
            let target = holder
                .target
                .map(|to| to.ip())
                .filter(|target| !links.contains_key(target))?;
            Some(format!("{} to {target}, for {}", holder.port, holder.name))
        })
        .collect();
    Ok(stale.into_iter().collect())
}
