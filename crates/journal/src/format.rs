//! The bytes of a journal file.
//!
//! Each line is `{"crc32":"<checksum of the entry>","entry":<entry>}`. The first
//! entry gives the format. Each later one sets or removes top-level members of
//! one JSON object, the record, and counts whole or not at all.
//!
//! A file may be written over another's blocks. Its header then has a nonce, and each later checksum starts
//! from the one before it, so that nothing of the old contents can pass for an entry.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The format that this release writes, and the newest that it reads.
pub const FORMAT: u64 = 3;

/// The members of a record, each as it stands in the file.
pub type Members = BTreeMap<String, Box<RawValue>>;

/// The first entry. Its framing and this key are the same in every format.
#[derive(Serialize, Deserialize)]
struct Header {
    format: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    nonce: Option<u64>,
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
    line(&Header {
        format,
        nonce: None,
    })
}

pub(crate) fn line(entry: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let entry = serde_json::to_string(entry)?;
    Ok(format!(
        "{{\"crc32\":\"{:08x}\",\"entry\":{entry}}}\n",
        crc32fast::hash(entry.as_bytes())
    )
    .into())
}

/// The entry of a line and its checksum, if that is right. Spaces may pad the line.
fn unframe(line: &[u8], seed: u32) -> Option<(&[u8], u32)> {
    let (written, rest) = line.strip_prefix(b"{\"crc32\":\"")?.split_at_checked(8)?;
    let rest = rest.strip_suffix(b"\n")?.trim_ascii_end();
    let entry = rest.strip_prefix(b"\",\"entry\":")?.strip_suffix(b"}")?;
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(entry);
    let checksum = hasher.finalize();
    (written == format!("{checksum:08x}").as_bytes()).then_some((entry, checksum))
}

fn header_in(entry: &[u8]) -> Option<Header> {
    serde_json::from_slice(entry).ok()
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
    /// Whether what follows the prefix is another file's, and no damage.
    pub is_recycled: bool,
}

impl Replay {
    /// Fails, with the reason, on a file that only a newer release can read.
    pub fn of(bytes: &[u8]) -> Result<Self, String> {
        let mut replay = Self::default();
        let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let first = lines.next().unwrap_or_default();
        let header =
            unframe(first, 0).and_then(|(entry, checksum)| Some((header_in(entry)?, checksum)));
        let Some((
            Header {
                format: format @ 1..,
                nonce,
            },
            mut last_checksum,
        )) = header
        else {
            return Ok(replay);
        };
        if format > FORMAT {
            return Err(format!(
                "it is format {format}, and this release reads up to {FORMAT}"
            ));
        }
        replay.format = format;
        replay.is_recycled = nonce.is_some();
        replay.count(first.len());
        for line in lines {
            let Some((entry, checksum)) = unframe(line, nonce.map_or(0, |_| last_checksum)) else {
                break;
            };
            last_checksum = checksum;
            match serde_json::from_slice(entry) {
                Ok(entry) => replay.apply(entry, line.len()),
                // No format has a second header.
                Err(_) if header_in(entry).is_some() => break,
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

#[cfg(test)]
mod tests {
    use super::*;

    /// A file with a nonce that sets the member `n` to each of `values` in turn.
    fn recycled(nonce: u64, values: &[u8]) -> Vec<String> {
        let header = format!(r#"{{"format":3,"nonce":{nonce}}}"#);
        let entries = values
            .iter()
            .map(|value| format!(r#"{{"set":{{"n":{value}}}}}"#));
        let mut hasher = crc32fast::Hasher::new();
        let line = |entry: String| {
            hasher.update(entry.as_bytes());
            let checksum = hasher.clone().finalize();
            format!(
                "{:<127}\n",
                format!(r#"{{"crc32":"{checksum:08x}","entry":{entry}}}"#)
            )
        };
        [header].into_iter().chain(entries).map(line).collect()
    }

    #[test]
    fn the_old_contents_of_recycled_blocks_are_never_replayed() {
        let value = |lines: &[&[String]]| {
            let replay = Replay::of(lines.concat().concat().as_bytes()).unwrap();
            replay.members.get("n").map(|value| value.get().to_owned())
        };
        let (old, new, retried) = (
            recycled(1, &[1, 2, 3]),
            recycled(2, &[1, 5, 6]),
            recycled(2, &[1, 7]),
        );
        assert_eq!(value(&[&new]).as_deref(), Some("6"));
        assert_eq!(value(&[&new[..1], &old[1..]]), None);
        assert_eq!(value(&[&new[..2], &old[2..]]).as_deref(), Some("1"));
        assert_eq!(value(&[&retried, &new[3..]]).as_deref(), Some("7"));
    }
}
