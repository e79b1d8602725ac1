use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// A file of this size becomes the older of the two that are kept.
const SIZE_LIMIT: u64 = 1 << 20;

/// A log of JSON lines for people to read. It is never synced, and nothing depends on it.
pub struct EventLog {
    current: PathBuf,
    older: PathBuf,
}

/// How far a reader has come: an inode and an offset into it.
#[derive(Default)]
pub struct Cursor(Option<(u64, u64)>);

impl EventLog {
    pub fn new(directory: &Path) -> Self {
        Self {
            current: directory.join("events.log"),
            older: directory.join("events.log.1"),
        }
    }

    pub fn append(&self, event: &impl Serialize) -> Result<()> {
        let append = || {
            let mut line = serde_json::to_vec(event)?;
            line.push(b'\n');
            let mut file = OpenOptions::new()
                .append(true)
                .create(true)
                .mode(0o600)
                .open(&self.current)?;
            file.write_all(&line)?;
            // Only the writer that crosses the limit rotates, so two cannot both do it.
            let end = file.stream_position()?;
            let start = end.saturating_sub(line.len() as u64);
            if start / SIZE_LIMIT != end / SIZE_LIMIT {
                fs::rename(&self.current, &self.older)?;
            }
            Ok(())
        };
        append().map_err(Error::on("append to", &self.current))
    }

    /// The events after `cursor`, oldest first. Damaged lines are passed over.
    pub fn read<T: DeserializeOwned>(&self, cursor: &mut Cursor) -> Result<Vec<T>> {
        let mut read = || {
            let mut files = Vec::new();
            for path in [&self.older, &self.current] {
                match File::open(path) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => return Err(error),
                    Ok(file) => files.push((file.metadata()?.ino(), file)),
                }
            }
            let place = cursor.0.and_then(|(inode, offset)| {
                Some((files.iter().position(|file| file.0 == inode)?, offset))
            });
            let (first, mut offset) = place.unwrap_or_default();
            let mut events = Vec::new();
            for (inode, mut file) in files.into_iter().skip(first) {
                let mut bytes = Vec::new();
                file.seek(SeekFrom::Start(offset))?;
                file.read_to_end(&mut bytes)?;
                for line in bytes
                    .split_inclusive(|&byte| byte == b'\n')
                    .filter(|line| line.ends_with(b"\n"))
                {
                    events.extend(serde_json::from_slice(line).ok());
                    offset += line.len() as u64;
                }
                cursor.0 = Some((inode, offset));
                offset = 0;
            }
            Ok(events)
        };
        read().map_err(Error::on("read", &self.current))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_stays_bounded_and_a_follower_misses_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let (log, mut cursor) = (EventLog::new(directory.path()), Cursor::default());
        for number in 0..50_u32 {
            log.append(&(number, "x".repeat(100_000))).unwrap();
            let seen: Vec<(u32, String)> = log.read(&mut cursor).unwrap();
            assert_eq!(
                seen.iter().map(|event| event.0).collect::<Vec<_>>(),
                [number]
            );
        }
        let kept: Vec<(u32, String)> = log.read(&mut Cursor::default()).unwrap();
        assert!((10..=22).contains(&kept.len()), "{}", kept.len());
    }
}
