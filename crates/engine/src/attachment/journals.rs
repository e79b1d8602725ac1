//! The records that speak for their attachments.

use std::path::Path;

use cni::Key;
use kernel::Namespace;
use model::Record;
use state::RecordFile;

use crate::attachment::tags;
use crate::error::best_effort;
use crate::host::store;
use crate::{Host, Result};

pub fn open(host: &Host, key: &Key) -> journal::Result<(RecordFile, Option<Record>)> {
    let (file, record) = store::open(host, key)?;
    Ok((
        file,
        record.filter(|record| !is_outlived(host, key, record)),
    ))
}

/// Whether it is another boot's, while the attachment has a link. That was made without this journal, as
/// when the disk was mounted late.
fn is_outlived(host: &Host, key: &Key, record: &Record) -> bool {
    let has_link = || -> Result<bool> {
        if record.standalone().is_none() {
            return Ok(tags::link_of(host, key, None)?.is_some());
        }
        let namespace = Namespace::open(Path::new(&record.placement.sandbox))?;
        let link = namespace.map(|one| one.route_socket().link_known_as(&tags::inner_name(key)));
        Ok(link.transpose()?.flatten().is_some())
    };
    record.placement.origin.boot_id != host.here.boot_id
        && best_effort(has_link()).unwrap_or_default()
}

/// `None` also if the journal cannot be read.
pub fn read(host: &Host, key: &Key) -> Option<Record> {
    best_effort(open(host, key))?.1
}

/// Every record that can be read.
pub fn records(host: &Host) -> Result<Vec<Record>> {
    Ok(store::keys(host)?
        .iter()
        .filter_map(|key| read(host, key))
        .collect())
}
