//! The event log: who got and lost what, and why.

use cni::{AttachmentId, Target};
use journal::{Cursor, EventLog};
use model::{Edit, Part, Placement, Record, summarise};
use serde::{Deserialize, Serialize};

use crate::error::best_effort;
use crate::host::clock;
use crate::{Counter, Host, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Add,
    /// An ADD was refused or undone, or something could not be reclaimed.
    Fail,
    Del,
    Repair,
    /// Nomad's CHECK found that the container has changed its own side.
    Change,
    /// It has to wait for host ports that another holds.
    Displace,
    /// It was removed without a DEL.
    Reclaim,
    /// It was running without a journal, and has been given one.
    Adopt,
    /// It was left to the reference plugins.
    HandBack,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub unix_seconds: u64,
    pub action: Action,
    #[serde(flatten)]
    pub id: AttachmentId,
    /// The job or pod, if the runtime named one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload: Option<String>,
    pub detail: String,
}

/// Whom an event is about.
pub struct Subject<'a> {
    id: &'a AttachmentId,
    workload: Option<String>,
}

impl<'a> From<&'a Record> for Subject<'a> {
    fn from(record: &'a Record) -> Self {
        Self {
            id: &record.id,
            workload: record.placement.workload_name(),
        }
    }
}

/// For an ADD, which may fail before there is a record.
impl<'a> From<&'a Target> for Subject<'a> {
    fn from(target: &'a Target) -> Self {
        let mut placement = Placement::default();
        placement.note_workload(&target.args);
        Self {
            id: &target.id,
            workload: placement.workload_name(),
        }
    }
}

/// The events after `cursor`, oldest first.
pub fn events(host: &Host, cursor: &mut Cursor) -> Result<Vec<Event>> {
    Ok(EventLog::new(host.store.root()).read(cursor)?)
}

/// Logs an event, and counts it.
pub fn log<'a>(host: &Host, action: Action, subject: impl Into<Subject<'a>>, detail: &str) {
    const LONGEST: usize = 1000;
    let Subject { id, workload } = subject.into();
    if let Some(counter) = counter_of(action) {
        counter.increment(host);
    }
    // A call that found no state must not create any.
    if host.store.root().is_dir() {
        let event = Event {
            unix_seconds: clock::unix_seconds(),
            action,
            id: id.clone(),
            workload,
            detail: detail.chars().take(LONGEST).collect(),
        };
        best_effort(EventLog::new(host.store.root()).append(&event));
    }
}

fn counter_of(action: Action) -> Option<Counter> {
    match action {
        Action::Fail => Some(Counter::Failures),
        Action::Repair => Some(Counter::Repairs),
        Action::Reclaim => Some(Counter::Reclaims),
        // Each plugin of a list logs its own `Add`: see `verbs/add.rs`.
        Action::Add
        | Action::Change
        | Action::Del
        | Action::Displace
        | Action::Adopt
        | Action::HandBack => None,
    }
}

/// Each of a record's addresses, after a space.
pub fn address_words(record: &Record) -> String {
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
            let ports = record.ports();
            let mappings = Vec::from_iter(ports.iter().flat_map(|one| &one.mappings));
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
        _ => step.slot.plugin.clone(),
    })
}

pub(crate) fn log_repair(host: &Host, record: &Record, corrected: &[impl std::fmt::Display]) {
    if !corrected.is_empty() {
        log(host, Action::Repair, record, &summarise(corrected, "; "));
    }
}
