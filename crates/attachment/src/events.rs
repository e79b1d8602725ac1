//! The event log: who got and lost what, and why.

use cni::AttachmentId;
use journal::{Cursor, EventLog};
use serde::{Deserialize, Serialize};

use crate::error::best_effort;
use crate::time::unix_seconds;
use crate::{Host, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Add,
    /// An ADD failed and was undone.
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

impl Host {
    pub(crate) fn log(&self, action: Action, id: &AttachmentId, detail: &str) {
        const LONGEST: usize = 1000;
        // A call that found no state must not create any.
        if self.store.root().is_dir() {
            let event = Event {
                unix_seconds: unix_seconds(),
                action,
                id: id.clone(),
                detail: detail.chars().take(LONGEST).collect(),
            };
            best_effort(EventLog::new(self.store.root()).append(&event));
        }
    }

    /// The events after `cursor`, oldest first.
    pub fn events(&self, cursor: &mut Cursor) -> Result<Vec<Event>> {
        Ok(EventLog::new(self.store.root()).read(cursor)?)
    }
}
