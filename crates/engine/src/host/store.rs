//! The journals, as they were written. Few calls may afford to read them all.

use std::collections::HashMap;
use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;

use cni::{AttachmentId, Invocation, Key, digest};
use kernel::Release;
use model::Record;
use state::RecordFile;

use crate::error::best_effort;
use crate::host::notes;
use crate::{Host, Result};

pub(crate) fn open(host: &Host, key: &Key) -> journal::Result<(RecordFile, Option<Record>)> {
    let (file, record) = RecordFile::open(&host.store, key)?;
    // A file that was copied over another must not speak for it.
    let mut record = record.filter(|record| record.id.key() == *key);
    if let Some(record) = &mut record {
        record.is_partial |= file.journal.is_damaged();
        record.recognise_own_calls(|plugin| is_our_program(plugin).unwrap_or_default());
    }
    Ok((file, record))
}

pub fn keys(host: &Host) -> Result<Vec<Key>> {
    let names = host.store.names()?;
    Ok(names.iter().filter_map(|name| Key::parse(name)).collect())
}

/// Every record that can be read.
pub(crate) fn records(host: &Host) -> Result<Vec<Record>> {
    let read = |key: &Key| best_effort(open(host, key))?.1;
    Ok(keys(host)?.iter().filter_map(read).collect())
}

/// Whether the plugin's file is of this release, so that this program can do its work. So it does for
/// an earlier one's, which could not read its journal.
pub(crate) fn is_our_program(plugin: &Invocation) -> Result<bool> {
    let release = Release::of(&plugin.locate()?)?;
    Ok(matches!(release, Release::This | Release::Earlier))
}

/// Says which network each key is of. That never changes, so a line may be lost but is never wrong.
fn cache_path(host: &Host) -> PathBuf {
    host.store.root().join("networks")
}

fn network_digest(network: &str) -> String {
    digest(network, 8)
}

/// For a journal that has just been made.
pub(crate) fn note_network(host: &Host, key: &Key, id: &AttachmentId) {
    let path = cache_path(host);
    let line = notes::seal(&format!("{key} {}", network_digest(&id.network)));
    let file = OpenOptions::new().append(true).create(true).open(&path);
    let written = file.and_then(|mut file| file.write_all(line.as_bytes()));
    best_effort(written.map_err(journal::Error::on("write", &path)));
}

/// Every record of one network. Of other networks' journals, it reads only those
/// that are not cached.
pub(crate) fn records_of(host: &Host, network: &str) -> Result<Vec<Record>> {
    const SPARE_LINES: usize = 256;
    let path = cache_path(host);
    let text = best_effort(notes::read(&path)).unwrap_or_default();
    let cached: HashMap<_, _> =
        (notes::unseal(&text).filter_map(|line| line.split_once(' '))).collect();
    let wanted = network_digest(network);
    let keys = keys(host)?;
    let mut records = Vec::new();
    for key in &keys {
        let known = cached.get(&**key);
        if known.is_some_and(|known| *known != wanted) {
            continue;
        }
        let Some((_, Some(record))) = best_effort(open(host, key)) else {
            continue;
        };
        if known.is_none() {
            note_network(host, key, &record.id);
        }
        if record.id.network == network {
            records.push(record);
        }
    }
    if text.lines().count() > 2 * keys.len() + SPARE_LINES {
        let line = |key: &Key| Some(notes::seal(&format!("{key} {}", cached.get(&**key)?)));
        best_effort(notes::write(
            &path,
            &String::from_iter(keys.iter().filter_map(line)),
        ));
    }
    Ok(records)
}
