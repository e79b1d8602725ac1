//! An attachment's record on disk. Each format has types of its own, so that the types in memory are
//! free to change. `docs/journal.md` describes the formats.
//!
//! A released format never changes. A member of the record that this release does not know is kept.
//! Anything else that it cannot read, under a good checksum, is taken for a newer format.

#[macro_use]
mod convert;
mod common;
mod dhcp;
mod edits;
mod format1;
mod format3;
mod link_kind;
mod migrate;

use journal::{Disk, Error, Journal, Members, RealDisk, Result, Store};
use model::Record;
use serde::de::DeserializeOwned;

pub use crate::dhcp::{read_lease, write_lease};

/// One attachment's journal. It is migrated by the first write.
pub struct RecordFile<D = RealDisk> {
    pub journal: Journal<D>,
    unknown: Members,
}

impl<D: Disk + Clone> RecordFile<D> {
    /// The file need not exist. To write to it, hold the attachment's lock from before this call.
    pub fn open(store: &Store<D>, name: &str) -> Result<(Self, Option<Record>)> {
        let journal = store.open(name)?;
        let mut unknown = journal.members().clone();
        let record = match journal.format() {
            _ if unknown.is_empty() => Ok(None),
            1 => take_format1(&mut unknown).map(Some),
            _ => format3::take(&mut unknown).map(Some),
        };
        let record = record.map_err(|error| Error::NewerFormat {
            path: journal.path().into(),
            why: error.to_string(),
        })?;
        Ok((Self { journal, unknown }, record))
    }

    pub fn write(&mut self, record: &Record) -> Result<()> {
        let mut members = format3::members(record.clone())
            .map_err(|error| Error::on("write the journal", self.journal.path())(error.into()))?;
        members.extend(self.unknown.clone());
        self.journal.write(members)
    }
}

fn take_format1(members: &mut Members) -> serde_json::Result<Record> {
    let old = format1::Record::take(members)?;
    // Kept through the migration, it would be read as something else.
    match members.keys().find(|name| format3::defines(name)) {
        Some(name) => Err(serde::de::Error::custom(format_args!(
            "format 1 has no {name:?}"
        ))),
        None => Ok(migrate::from_format1(old)),
    }
}

/// Removes a member and reads it. One that is absent reads as `null`.
fn take<T: DeserializeOwned>(members: &mut Members, name: &str) -> serde_json::Result<T> {
    let member = members.remove(name);
    serde_json::from_str(member.as_ref().map_or("null", |member| member.get()))
        .map_err(|error| serde::de::Error::custom(format_args!("in {name:?}, {error}")))
}
