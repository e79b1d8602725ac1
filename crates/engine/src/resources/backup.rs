//! The file in which the reference plugins keep the settings that they replace on an interface.
//! Ours read and write it too, so that either's DEL can put them back, with or without a journal.

use std::path::{Path, PathBuf};

use cni::AttachmentId;
use kernel::Mac;
use model::LinkSetting;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::host::notes;

/// The longest that a filesystem takes.
const NAME_LIMIT: usize = 255;

pub(crate) struct Backup {
    directory: PathBuf,
    file: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Contents {
    mac: Option<Mac>,
    promisc: Option<bool>,
    mtu: Option<u32>,
    allmulti: Option<bool>,
    #[serde(rename = "txQLen")]
    queue_length: Option<u32>,
}

impl Backup {
    pub fn of(directory: &Path, id: &AttachmentId) -> Self {
        let mut name = format!("{}_{}.json", id.container, id.ifname);
        if name.len() > NAME_LIMIT {
            name = format!("{}.json", cni::digest(name, 64));
        }
        Self {
            directory: directory.into(),
            file: directory.join(name),
        }
    }

    /// A file that makes no sense says nothing, as for the reference.
    pub fn read(&self) -> Result<Vec<LinkSetting>> {
        let text = notes::read(&self.file)?;
        let saved: Contents = serde_json::from_str(&text).unwrap_or_default();
        let settings = [
            saved.mac.map(LinkSetting::Mac),
            saved.promisc.map(LinkSetting::Promiscuous),
            saved.mtu.map(LinkSetting::Mtu),
            saved.allmulti.map(LinkSetting::AllMulticast),
            saved.queue_length.map(LinkSetting::QueueLength),
        ];
        Ok(settings.into_iter().flatten().collect())
    }

    pub fn write(&self, settings: &[LinkSetting]) -> Result<()> {
        let mut saved = Contents::default();
        for &setting in settings {
            match setting {
                LinkSetting::Mac(mac) => saved.mac = Some(mac),
                LinkSetting::Promiscuous(on) => saved.promisc = Some(on),
                LinkSetting::Mtu(mtu) => saved.mtu = Some(mtu),
                LinkSetting::AllMulticast(on) => saved.allmulti = Some(on),
                LinkSetting::QueueLength(length) => saved.queue_length = Some(length),
            }
        }
        notes::make_directory(&self.directory)?;
        notes::write(&self.file, &serde_json::json!(saved).to_string())
    }

    pub fn remove(&self) -> Result<()> {
        notes::remove(&self.file)
    }
}
