//! What a device was like when the host lent it.
//!
//! The note is in `/run`, since it has to last as long as the device's own state, and no longer. When a
//! namespace ends, the kernel returns its hardware under any name, and whoever next wants it has to find it.

use std::path::{Path, PathBuf};

use cni::AttachmentId;
use kernel::{Link, LinkChange, Mac};
use serde::{Deserialize, Serialize};

use crate::host::notes;
use crate::{Host, Result};

const KIND: &str = "device";

#[derive(Serialize, Deserialize)]
pub(super) struct Note {
    pub name: String,
    pub holder: AttachmentId,
    /// Any other link ends with its namespace.
    pub is_hardware: bool,
    /// `None` if the reference plugins lent it.
    pub settings: Option<Settings>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Settings {
    pub alias: String,
    mac: Mac,
    mtu: u32,
    queue_length: u32,
    promiscuous: bool,
    all_multicast: bool,
    up: bool,
}

fn path(host: &Host, name: &str) -> PathBuf {
    notes::run_path(host, KIND, Path::new(name))
}

/// One that a kill has cut short says nothing, since its device had not been touched.
fn read(path: &Path) -> Result<Option<Note>> {
    Ok(serde_json::from_str(&notes::read(path)?).ok())
}

impl Note {
    pub fn of(host: &Host, name: &str) -> Result<Option<Self>> {
        read(&path(host, name))
    }

    /// Nested hosts may share a `/run`, and have notes of their own.
    pub fn all(host: &Host) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for file in notes::run_paths(KIND)? {
            all.extend(read(&file)?.filter(|note| file == path(host, &note.name)));
        }
        Ok(all)
    }

    pub fn held_by(host: &Host, id: &AttachmentId) -> Result<Option<Self>> {
        Ok(Self::all(host)?.into_iter().find(|note| note.holder == *id))
    }

    pub fn write(&self, host: &Host) -> Result<()> {
        notes::write(
            &path(host, &self.name),
            &serde_json::json!(self).to_string(),
        )
    }

    pub fn remove(&self, host: &Host) -> Result<()> {
        notes::remove(&path(host, &self.name))
    }
}

impl Settings {
    pub fn of(link: &Link) -> Self {
        Self {
            alias: link.alias.clone(),
            mac: link.mac,
            mtu: link.mtu,
            queue_length: link.queue_length,
            promiscuous: link.promiscuous,
            all_multicast: link.all_multicast,
            up: link.up,
        }
    }

    /// What gives them back to `link`, but for the alias.
    pub fn changes(&self, link: &Link) -> impl Iterator<Item = LinkChange<'static>> + use<> {
        let changes = [
            (self.mac != link.mac, LinkChange::Mac(self.mac)),
            (self.mtu != link.mtu, LinkChange::Mtu(self.mtu)),
            (
                self.queue_length != link.queue_length,
                LinkChange::QueueLength(self.queue_length),
            ),
            (
                self.promiscuous != link.promiscuous,
                LinkChange::Promiscuous(self.promiscuous),
            ),
            (
                self.all_multicast != link.all_multicast,
                LinkChange::AllMulticast(self.all_multicast),
            ),
            (self.up, LinkChange::Up),
        ];
        changes
            .into_iter()
            .filter_map(|(is_due, change)| is_due.then_some(change))
    }
}
