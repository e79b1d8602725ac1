//! Format 3, which this release writes.
//!
//! It only adds to format 2, which is therefore read here too. There a plugin has one step, with no entry.

use std::collections::BTreeMap;

use journal::Members;
use kernel::Mac;
use model::{Record, Slot};
use serde::{Deserialize, Serialize};
use serde_json::value::to_raw_value;

use crate::common::*;
use crate::convert::Convert;
use crate::edits::Edit;

/// Each step is a member of its own, so that a later plugin does not write it again.
const STEP_PREFIX: &str = "plugin.";

/// The members besides those.
const FIXED: [&str; 12] = [
    "id",
    "placement",
    "dead_since",
    "partial",
    "claimed",
    "displaced",
    "chains",
    "deferred",
    "rebuild",
    "own_mac",
    "search_path",
    "unreached",
];

/// Whether a member of this name has a meaning.
pub(crate) fn defines(name: &str) -> bool {
    name.starts_with(STEP_PREFIX) || FIXED.contains(&name)
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Step {
    /// Its place in the chain.
    place: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    entry: Option<ListEntry>,
    edits: Vec<Edit>,
}

/// Such as `portmap` for a plugin's first entry in the list, and `portmap/1` for its second.
fn name_of(Slot { plugin, occurrence }: &Slot) -> String {
    match occurrence {
        0 => plugin.clone(),
        _ => format!("{plugin}/{occurrence}"),
    }
}

fn slot_named(name: &str) -> Slot {
    let numbered = || {
        let (plugin, occurrence) = name.rsplit_once('/')?;
        let slot = Slot {
            plugin: plugin.into(),
            occurrence: occurrence.parse().ok()?,
        };
        (name_of(&slot) == name).then_some(slot)
    };
    numbered().unwrap_or_else(|| Slot::first(name))
}

/// Reads a record, and leaves the members that it does not know.
pub(crate) fn take(members: &mut Members) -> serde_json::Result<Record> {
    let slots = members
        .keys()
        .filter_map(|name| name.strip_prefix(STEP_PREFIX));
    let mut steps = Vec::new();
    for name in slots.map(String::from).collect::<Vec<_>>() {
        let Step {
            place,
            entry,
            edits,
        } = crate::take(members, &format!("{STEP_PREFIX}{name}"))?;
        let step = model::Step {
            slot: slot_named(&name),
            entry: entry.convert(),
            edits: edits.convert(),
        };
        steps.push((place, step));
    }
    let unreached: Option<Vec<String>> = crate::take(members, "unreached")?;
    steps.sort_by_key(|&(place, _)| place);
    let displaced: Option<Vec<Displacement>> = crate::take(members, "displaced")?;
    let chains: Option<Vec<Chain>> = crate::take(members, "chains")?;
    Ok(Record {
        id: crate::take::<AttachmentId>(members, "id")?.convert(),
        placement: crate::take::<Placement>(members, "placement")?.convert(),
        dead_since: crate::take::<Option<Stamp>>(members, "dead_since")?.convert(),
        is_partial: crate::take::<Option<bool>>(members, "partial")?.unwrap_or_default(),
        steps: steps.into_iter().map(|(_, step)| step).collect(),
        unreached: unreached
            .iter()
            .flatten()
            .map(|name| slot_named(name))
            .collect(),
        claimed: crate::take::<Option<ClaimTimes>>(members, "claimed")?.convert(),
        displaced: displaced.unwrap_or_default().convert(),
        chains: chains.unwrap_or_default().convert(),
        is_deferred: crate::take::<Option<bool>>(members, "deferred")?.unwrap_or_default(),
        rebuild: crate::take::<Option<Rebuild>>(members, "rebuild")?.convert(),
        own_mac: crate::take::<Option<OwnMac>>(members, "own_mac")?.convert(),
        search_path: crate::take(members, "search_path")?,
    })
}

/// A member that is `null` is not written.
pub(crate) fn members(record: Record) -> serde_json::Result<Members> {
    fn raw<Disk: Serialize>(
        value: impl Convert<Disk>,
    ) -> serde_json::Result<Box<serde_json::value::RawValue>> {
        to_raw_value(&value.convert())
    }
    fn unless_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
        (!items.is_empty()).then_some(items)
    }
    let Record {
        id,
        placement,
        dead_since,
        is_partial,
        steps,
        unreached,
        claimed,
        displaced,
        chains,
        is_deferred,
        rebuild,
        own_mac,
        search_path,
    } = record;
    let fixed = [
        ("id", raw::<AttachmentId>(id)?),
        ("placement", raw::<Placement>(placement)?),
        ("dead_since", raw::<Option<Stamp>>(dead_since)?),
        ("partial", to_raw_value(&is_partial.then_some(true))?),
        ("claimed", raw::<Option<ClaimTimes>>(claimed)?),
        (
            "displaced",
            raw::<Option<Vec<Displacement>>>(unless_empty(displaced))?,
        ),
        ("chains", raw::<Option<Vec<Chain>>>(unless_empty(chains))?),
        ("deferred", to_raw_value(&is_deferred.then_some(true))?),
        ("rebuild", raw::<Option<Rebuild>>(rebuild)?),
        ("own_mac", raw::<Option<OwnMac>>(own_mac)?),
        ("search_path", to_raw_value(&search_path)?),
        (
            "unreached",
            to_raw_value(&unless_empty(unreached.iter().map(name_of).collect()))?,
        ),
    ];
    let mut members = Members::from(fixed.map(|(name, value)| (name.into(), value)));
    for (place, model::Step { slot, entry, edits }) in steps.into_iter().enumerate() {
        let step = Step {
            place,
            entry: entry.convert(),
            edits: edits.convert(),
        };
        members.insert(
            format!("{STEP_PREFIX}{}", name_of(&slot)),
            to_raw_value(&step)?,
        );
    }
    Ok(members)
}

disk_struct!(
    ListEntry = model::ListEntry {
        digest: String,
        follows_interface: bool
    }
);

disk_struct!(Placement = model::Placement {
    origin: Origin,
    added: Stamp,
    sandbox: String,
    cookie: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    foreign_veth: Option<u32>,
    workload: BTreeMap<String, String>,
});

disk_struct!(Rebuild = model::Rebuild {
    is_in_place: bool,
    replayed: usize,
    failure: Option<String>,
});

disk_struct!(
    OwnMac = model::OwnMac {
        mac: Mac,
        machine: String,
    }
);

disk_struct!(Origin = model::Origin {
    boot_id: String,
    host: Option<u64>,
    tag: Tag,
});

disk_enum!(Tag = model::Tag { Nowhere, OnHost, InNamespace(id: i32) });

disk_struct!(
    ClaimTimes = model::ClaimTimes {
        first: Stamp,
        latest: Stamp,
    }
);

disk_struct!(Chain = model::Chain {
    input: Option<CniResult>,
    calls: Vec<Call>,
    former: Option<CniResult>,
});

disk_struct!(Call = model::Call {
    configured: Invocation,
    sent: Option<Invocation>,
    result: Option<CniResult>,
    in_process: bool,
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_member_that_is_written_is_defined() {
        let id = cni::AttachmentId::new("net", "web", "eth0").unwrap();
        let written = members(Record::new(id)).unwrap();
        let mut fixed = FIXED;
        fixed.sort_unstable();
        assert_eq!(Vec::from_iter(written.keys()), fixed);
    }
}
