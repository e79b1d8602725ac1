//! Who claims which host port, so that a call reads only the journals that bear on its own ports.
//!
//! It lives in `/run`, in a file for every 256 port numbers. It may name too many, since the records
//! decide. If it is lost, it is rebuilt from them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use cni::Key;
use netfilter::HostPort;

use crate::error::best_effort;
use crate::host::locks::{self, Shared};
use crate::host::{notes, store};
use crate::{Host, Result};

/// Holds the ID of the boot whose claims are all indexed.
const COMPLETE: &str = "complete";

/// The claimants of each port, by its text.
type Bucket = BTreeMap<String, BTreeSet<Key>>;
pub(crate) type Buckets = BTreeMap<u16, Bucket>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// Under the host's lock.
    Write,
}

pub(crate) struct PortIndex<'h> {
    host: &'h Host,
    directory: PathBuf,
    access: Access,
    source: Option<Source>,
    buckets: Buckets,
    changed: BTreeSet<u16>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Files,
    /// `/run` would not take it.
    Memory,
}

fn directory(host: &Host) -> PathBuf {
    // Nested hosts may share a `/run`.
    let subject = host.here.host.unwrap_or_default().to_string();
    notes::run_path(host, "ports", Path::new(&subject))
}

fn is_complete(host: &Host, directory: &Path) -> Result<bool> {
    Ok(notes::read(&directory.join(COMPLETE))? == host.here.boot_id)
}

/// For a boot in which nothing has been recorded yet.
pub(crate) fn start_empty(host: &Host) -> Result<()> {
    let directory = directory(host);
    if is_complete(host, &directory)? {
        return Ok(());
    }
    write_all(host, &directory, &Buckets::new())
}

fn write_all(host: &Host, directory: &Path, buckets: &Buckets) -> Result<()> {
    notes::make_directory(directory)?;
    for name in notes::list(directory)? {
        notes::remove(&directory.join(name))?;
    }
    for (&number, bucket) in buckets {
        write_bucket(directory, number, bucket)?;
    }
    notes::write(&directory.join(COMPLETE), &host.here.boot_id)
}

fn write_bucket(directory: &Path, number: u16, bucket: &Bucket) -> Result<()> {
    let path = directory.join(number.to_string());
    let mut text = String::new();
    for (port, keys) in bucket {
        keys.iter()
            .for_each(|key| text.extend([&**key, " ", port, "\n"]));
    }
    if text.is_empty() {
        notes::remove(&path)
    } else {
        notes::replace(&path, &text)
    }
}

fn read_bucket(directory: &Path, number: u16) -> Result<Bucket> {
    let mut bucket = Bucket::new();
    for line in notes::read(&directory.join(number.to_string()))?.lines() {
        if let Some((key, port)) = line.split_once(' ') {
            bucket
                .entry(port.into())
                .or_default()
                .extend(Key::parse(key));
        }
    }
    Ok(bucket)
}

fn number_of(port: HostPort) -> u16 {
    port.port / 256
}

fn from_records(host: &Host) -> Result<Buckets> {
    let mut buckets = Buckets::new();
    for record in store::records(host)? {
        if record.placement.origin.is_on_same_host(&host.here) {
            let key = record.id.key();
            for port in record.host_ports() {
                let bucket = buckets.entry(number_of(port)).or_default();
                bucket
                    .entry(port.to_string())
                    .or_default()
                    .insert(key.clone());
            }
        }
    }
    Ok(buckets)
}

impl<'h> PortIndex<'h> {
    pub fn new(host: &'h Host, access: Access) -> Self {
        Self {
            host,
            directory: directory(host),
            access,
            source: None,
            buckets: Buckets::new(),
            changed: BTreeSet::new(),
        }
    }

    pub fn forbid_writing(&mut self) {
        self.access = Access::Read;
    }

    pub fn claimants(&mut self, port: HostPort) -> Result<BTreeSet<Key>> {
        let source = match self.source {
            Some(source) => source,
            None => self.open()?,
        };
        self.source = Some(source);
        let number = number_of(port);
        if source == Source::Files && !self.buckets.contains_key(&number) {
            self.buckets
                .insert(number, read_bucket(&self.directory, number)?);
        }
        let bucket = self.buckets.get(&number);
        Ok(bucket
            .and_then(|bucket| bucket.get(&port.to_string()))
            .cloned()
            .unwrap_or_default())
    }

    fn open(&mut self) -> Result<Source> {
        let host = self.host;
        if is_complete(host, &self.directory)? {
            return Ok(Source::Files);
        }
        let _lock = match (self.access, host.unwritten_ports.get()) {
            (Access::Write, _) => None,
            (Access::Read, None) => Some(locks::lock(host, Shared::Rules)?),
            (Access::Read, Some(known)) => {
                self.buckets.clone_from(known);
                return Ok(Source::Memory);
            }
        };
        self.buckets = from_records(host)?;
        if best_effort(write_all(host, &self.directory, &self.buckets)).is_some() {
            return Ok(Source::Files);
        }
        host.unwritten_ports.get_or_init(|| self.buckets.clone());
        Ok(Source::Memory)
    }

    /// For a port whose claimants have been asked for.
    pub fn set(&mut self, port: HostPort, keys: BTreeSet<Key>) {
        let bucket = self.buckets.entry(number_of(port)).or_default();
        let known = bucket.entry(port.to_string()).or_default();
        if *known != keys {
            *known = keys;
            self.changed.insert(number_of(port));
        }
    }

    /// If that fails, the next call rebuilds the index.
    pub fn write(&mut self) {
        if self.source != Some(Source::Files) {
            return;
        }
        let changed = std::mem::take(&mut self.changed);
        let mut buckets = self
            .buckets
            .iter()
            .filter(|(number, _)| changed.contains(number));
        let written =
            buckets.try_for_each(|(&number, bucket)| write_bucket(&self.directory, number, bucket));
        if best_effort(written).is_none() {
            best_effort(notes::remove(&self.directory.join(COMPLETE)));
        }
    }
}
