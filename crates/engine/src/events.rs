//! The event log: who got and lost what, and why.

use cni::AttachmentId;
use journal::{Cursor, EventLog};
use model::{Edit, Part, Record};
use serde::{Deserialize, Serialize};

use crate::error::best_effort;
use crate::{Host, Result, clock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Add,
    /// An ADD was refused or undone, or something could not be reclaimed.
    Fail,
    Del,
    Repair,
    /// It lost host ports to a newer ADD.
    Displace,
    /// It was removed without a DEL.
    Reclaim,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub unix_seconds: u64,
    pub action: Action,
    #[serde(flatten)]
    pub id: AttachmentId,
    pub detail: String,
}

/// The events after `cursor`, oldest first.
pub fn events(host: &Host, cursor: &mut Cursor) -> Result<Vec<Event>> {
    Ok(EventLog::new(host.store.root()).read(cursor)?)
}

pub(crate) fn log(host: &Host, action: Action, id: &AttachmentId, detail: &str) {
    const LONGEST: usize = 1000;
    // A call that found no state must not create any.
    if host.store.root().is_dir() {
        let event = Event {
            unix_seconds: clock::unix_seconds(),
            action,
            id: id.clone(),
            detail: detail.chars().take(LONGEST).collect(),
        };
        best_effort(EventLog::new(host.store.root()).append(&event));
    }
}

/// Each of a record's addresses, after a space.
pub(crate) fn address_words(record: &Record) -> String {
    let addresses = record.addresses().into_iter();
    addresses.map(|address| format!(" {address}")).collect()
}

/// A few words on one part, if the record has it.
pub(crate) fn summary(record: &Record, part: Part) -> Option<String> {
    const PORTS_SHOWN: usize = 20;
    let has_part = |edit: &Edit| edit.part() == part;
    let step = (record.steps.iter()).find(|step| step.edits.iter().any(has_part))?;
    let addresses = address_words(record);
    Some(match part {
        Part::Leases => format!("lease{addresses}"),
        Part::Interface => {
            let name = record
                .host_end()
                .map_or(&*record.id.ifname, |(name, _)| name);
            let spec = record.spec();
            match spec.bridge().or(spec.stacked().map(|one| &one.parent)) {
                Some(below) => format!("{name} on {below}{addresses}"),
                None => format!("{name}{addresses}"),
            }
        }
        Part::Forwarding => format!("forwarding for{addresses}"),
        Part::Ports => {
            let mappings = &record.ports()?.mappings;
            let shown = mappings.iter().take(PORTS_SHOWN);
            let shown: String =
                (shown.map(|one| format!(" {}/{}", one.host_port, one.protocol))).collect();
            let more = if mappings.len() > PORTS_SHOWN {
                " ..."
            } else {
                ""
            };
            format!("ports{shown}{more}")
        }
        _ => step.plugin.clone(),
    })
}
