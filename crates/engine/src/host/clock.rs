//! Time that orders boots, whatever the wall clock does.

use std::time::SystemTime;

use model::{Record, Stamp};

use crate::error::best_effort;
use crate::host::locks::{self, Shared};
use crate::host::{notes, port_index, store};
use crate::{Host, Result};

const FILE: &str = "boots";
const BOOTS_KEPT: usize = 32;

/// The boots in which Holdfast has been called, each with the time of the first call. The file only
/// saves work: without it, the journals tell this boot's number.
pub(crate) struct Boots {
    list: Vec<(String, Stamp)>,
    number: u64,
}

pub(crate) fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

pub(crate) fn now(host: &Host) -> Result<Stamp> {
    stamp(boots(host)?.number)
}

/// When a record was first known to be dead, as far as that has been noted.
pub(crate) fn dead_since(host: &Host, record: &Record) -> Result<Option<Stamp>> {
    if record.dead_since.is_some() || record.placement.origin.boot_id == host.here.boot_id {
        return Ok(record.dead_since);
    }
    let mut starts = boots(host)?.list.iter().map(|&(_, start)| start);
    Ok(starts.find(|start| start.boot_number > record.placement.added.boot_number))
}

pub(crate) fn to_words(stamp: Stamp) -> String {
    format!(
        "{} {} {}",
        stamp.boot_number, stamp.uptime_ms, stamp.unix_seconds
    )
}

pub(crate) fn from_words(words: &str) -> Option<Stamp> {
    let mut numbers = words.split(' ').map(|word| word.parse().ok());
    Some(Stamp {
        boot_number: numbers.next()??,
        uptime_ms: numbers.next()??,
        unix_seconds: numbers.next()??,
    })
}

fn stamp(boot_number: u64) -> Result<Stamp> {
    let uptime_ms = kernel::machine::uptime()?.as_millis();
    Ok(Stamp {
        boot_number,
        uptime_ms: uptime_ms.try_into().unwrap_or(u64::MAX),
        unix_seconds: unix_seconds(),
    })
}

fn boots(host: &Host) -> Result<&Boots> {
    if let Some(boots) = host.boots.get() {
        return Ok(boots);
    }
    let boots = match with_this_boot(host, read(host)) {
        Ok(boots) => boots,
        Err(_) => {
            let _lock = locks::lock(host, Shared::Boots)?;
            with_this_boot(host, read(host)).or_else(|earlier| add_this_boot(host, earlier))?
        }
    };
    Ok(host.boots.get_or_init(|| boots))
}

fn read(host: &Host) -> Vec<(String, Stamp)> {
    let text = best_effort(notes::read(&host.store.root().join(FILE))).unwrap_or_default();
    let parse = |line: &str| {
        let (id, start) = line.split_once(' ')?;
        Some((id.into(), from_words(start)?))
    };
    notes::unseal(&text).filter_map(parse).collect()
}

/// Gives the list back if this boot is not in it.
fn with_this_boot(
    host: &Host,
    list: Vec<(String, Stamp)>,
) -> std::result::Result<Boots, Vec<(String, Stamp)>> {
    match list.iter().find(|(id, _)| *id == host.here.boot_id) {
        Some(&(_, start)) => Ok(Boots {
            list,
            number: start.boot_number,
        }),
        None => Err(list),
    }
}

fn add_this_boot(host: &Host, mut list: Vec<(String, Stamp)>) -> Result<Boots> {
    let number = match list.last() {
        Some((_, start)) => {
            // Nothing has been recorded in this boot yet.
            best_effort(port_index::start_empty(host));
            start.boot_number.saturating_add(1)
        }
        None => number_from_records(host)?,
    };
    list.drain(..list.len().saturating_sub(BOOTS_KEPT));
    list.push((host.here.boot_id.clone(), stamp(number)?));
    let line = |(id, start): &(String, Stamp)| notes::seal(&format!("{id} {}", to_words(*start)));
    let text: String = list.iter().map(line).collect();
    let root = host.store.root();
    best_effort(notes::make_directory(root).and_then(|()| notes::replace(&root.join(FILE), &text)));
    Ok(Boots { list, number })
}

fn number_from_records(host: &Host) -> Result<u64> {
    let records = store::records(host)?;
    let is_of_this_boot = |record: &&Record| record.placement.origin.boot_id == host.here.boot_id;
    let added = |record: &Record| record.placement.added.boot_number;
    if let Some(number) = records.iter().filter(is_of_this_boot).map(added).max() {
        return Ok(number);
    }
    let died = |record: &Record| record.dead_since.map_or(0, |since| since.boot_number);
    let latest = records.iter().map(|one| added(one).max(died(one))).max();
    Ok(latest.unwrap_or_default().saturating_add(1))
}
