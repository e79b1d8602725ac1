//! Whether the next ADD would find a disk to write to, an address and a bridge port.

use std::collections::BTreeSet;

use anyhow::Result;
use engine::Host;
use ops::RangeUse;

use super::{Finding, Severity};
use crate::inventory::Inventory;

const NEARLY_FULL_PERCENT: u128 = 90;

pub(super) fn check(host: &Host, inventory: &Inventory) -> Result<Vec<Finding>> {
    let mut findings = Vec::from_iter(engine::can_record(host).err().map(|error| Finding {
        severity: Severity::Error,
        kind: "unavailable",
        summary: "no ADD can succeed".into(),
        details: vec![error.to_string()],
        cause: "the journal's disk is full or read-only",
        fix: "free or remount the disk".into(),
    }));
    findings.extend(
        ops::range_use(host, inventory.records())?
            .iter()
            .filter_map(crowded),
    );

    let bridges = inventory
        .records()
        .filter_map(|record| record.spec().bridge().cloned());
    for bridge in &BTreeSet::from_iter(bridges) {
        findings.extend(
            engine::bridge_has_room(host, bridge)
                .err()
                .map(|error| Finding {
                    severity: Severity::Error,
                    kind: "bridge",
                    summary: format!("the bridge {bridge} can take no further container"),
                    details: vec![error.to_string()],
                    cause: "it has all the ports that Linux allows, or another link has its name",
                    fix: "put further containers on a network with another bridge".into(),
                }),
        );
    }
    Ok(findings)
}

/// The dead do not count, since an ADD takes their addresses when it needs them.
fn crowded(used: &RangeUse) -> Option<Finding> {
    let (live, capacity) = (u128::from(used.live), used.set.capacity());
    let mut details = vec![format!(
        "{live} of its {capacity} addresses are held, in {}",
        used.directory.display()
    )];
    let (severity, how) = if used.set.is_for_one_container() {
        return None;
    } else if live >= capacity {
        details.push(engine::full_range(&used.set).to_string());
        (Severity::Error, "full")
    } else if live * 100 >= capacity.saturating_mul(NEARLY_FULL_PERCENT) {
        (Severity::Warning, "nearly full")
    } else {
        return None;
    };
    Some(Finding {
        severity,
        kind: "range",
        summary: format!(
            "the range {} of the network {} is {how}",
            used.set, used.network
        ),
        details,
        cause: "live containers hold them, or namespaces that were left mounted",
        fix: format!(
            "widen the range, or look for strays with `holdfast ls --network {}` and `holdfast gc --abandoned --dry-run`",
            used.network
        ),
    })
}

pub(super) fn stuck_lock(host: &Host) -> Result<Vec<Finding>> {
    let finding = |holder| Finding {
        severity: Severity::Error,
        kind: "lock",
        summary: "no ADD, DEL or repair can change the host's rules".into(),
        details: vec![format!("{holder} holds their lock")],
        cause: "a plugin or holdfast was stopped, or hangs, in the middle of a change",
        fix: "let that process go on with `kill -CONT`, or end it: its work is safe to cut short"
            .into(),
    };
    Ok(Vec::from_iter(
        engine::stuck_on_the_rules(host)?.map(finding),
    ))
}
