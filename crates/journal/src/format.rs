//! The bytes of a journal file.
//!
//! Each line is `{"crc32":"<checksum of the entry>","entry":<entry>}`. The first
//! entry gives the format. Each later one sets or removes top-level members of
//! one JSON object, the record, and counts whole or not at all.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The format that this release writes, and the newest that it reads.
pub const FORMAT: u64 = 2;

/// The members of a record, each as it stands in the file.
pub type Members = BTreeMap<String, Box<RawValue>>;

/// The first entry. Its framing and this key are the same in every format.
#[derive(Serialize, Deserialize)]
struct Header {
    format: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Entry {
    /// New values of members; `null` removes one.
    Set(Members),
    /// The file's name has reached the disk, so later commits need not sync the directory.
    Linked,
}

pub(crate) fn header(format: u64) -> serde_json::Result<Vec<u8>> {
    line(&Header { format })
}

pub(crate) fn line(entry: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let entry = serde_json::to_string(entry)?;
    Ok(format!(
        "{{\"crc32\":\"{:08x}\",\"entry\":{entry}}}\n",
        crc32fast::hash(entry.as_bytes())
    )
    .into())
}

/// The entry of a line, if its checksum is right.
fn unframe(line: &[u8]) -> Option<&[u8]> {
    let (checksum, rest) = line.strip_prefix(b"{\"crc32\":\"")?.split_at_checked(8)?;
    let entry = rest.strip_prefix(b"\",\"entry\":")?.strip_suffix(b"}\n")?;
    (checksum == format!("{:08x}", crc32fast::hash(entry)).as_bytes()).then_some(entry)
}

fn format_in(entry: &[u8]) -> Option<u64> {
    let header: Header = serde_json::from_slice(entry).ok()?;
    Some(header.format)
}

/// What the longest valid prefix of a file says.
#[derive(Clone, Default)]
pub(crate) struct Replay {
    pub format: u64,
    pub members: Members,
    /// The prefix's size in lines and bytes.
    pub lines: usize,
    pub length: usize,
    pub linked: bool,
}

impl Replay {
    /// Fails, with the reason, on a file that only a newer release can read.
    pub fn of(bytes: &[u8]) -> Result<Self, String> {
        let mut replay = Self::default();
        let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let first = lines.next().unwrap_or_default();
        replay.format = match unframe(first).and_then(format_in) {
            Some(format @ 1..=FORMAT) => format,
            Some(0) | None => return Ok(replay),
            Some(format) => {
                return Err(format!(
                    "it is format {format}, and this release reads up to {FORMAT}"
                ));
            }
        };
        replay.count(first.len());
        for (entry, length) in lines.map_while(|line| Some((unframe(line)?, line.len()))) {
            match serde_json::from_slice(entry) {
                Ok(entry) => replay.apply(entry, length),
                // No format has a second header.
                Err(_) if format_in(entry).is_some() => break,
                Err(error) => return Err(error.to_string()),
            }
        }
        Ok(replay)
    }

    pub fn apply(&mut self, entry: Entry, length: usize) {
        match entry {
            Entry::Set(changes) => {
                self.members.extend(changes);
                self.members.retain(|_, value| value.get() != "null");
            }
            Entry::Linked => self.linked = true,
        }
        self.count(length);
    }

    fn count(&mut self, length: usize) {
        self.lines += 1;
        self.length += length;
    }

    /// The members to set so that the record becomes `wanted`.
    pub fn changes_to(&self, mut wanted: Members) -> Members {
        for name in self.members.keys() {
            wanted.entry(name.clone()).or_default();
        }
        wanted.retain(|name, value| {
            value.get() != self.members.get(name).map_or("null", |old| old.get())
        });
        wanted
    }
}
