//! What the targets that read a journal share.

#[expect(dead_code, reason = "no fault is injected here")]
#[path = "../../crates/journal/tests/crash/simulated.rs"]
mod simulated;

use std::path::Path;

use holdfast_journal::{Disk, Error, FORMAT, Store};
use simulated::{Ignored, SimulatedDisk};
use state::RecordFile;

const FILE: &str = "/state/attachments/it.jsonl";

/// The line that has this entry.
pub fn framed(entry: &[u8]) -> Vec<u8> {
    let opening = format!(r#"{{"crc32":"{:08x}","entry":"#, crc32fast::hash(entry));
    [opening.as_bytes(), entry, b"}\n"].concat()
}

/// A fuzzer would almost never get a changed line past its checksum.
pub fn lines_with_checksums_mended(input: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    const OPENING: usize = r#"{"crc32":"00000000","entry":"#.len();
    let mend = |line: &[u8]| Some(framed(line.get(OPENING..line.len().checked_sub(1)?)?));
    input.split(|&byte| byte == b'\n').filter_map(mend)
}

/// Opens these bytes as a journal. Its record must survive being written in today's format, and
/// whatever was there, the next record that is committed must be the one that is read back.
pub fn open_and_write(bytes: &[u8]) {
    let (disk, file) = (SimulatedDisk::new(0, Ignored::Nothing), Path::new(FILE));
    disk.make_directory(file.parent().unwrap()).unwrap();
    disk.create(file, bytes).unwrap();
    let store = Store::new(disk.clone(), "/state".into());

    let opened = RecordFile::open(&store, "it");
    assert_eq!(disk.read(file).unwrap().unwrap(), bytes, "reading wrote");
    let (mut file, record) = match opened {
        Err(Error::NewerFormat { .. }) => return,
        other => other.unwrap(),
    };
    if let Some(record) = record {
        record.addresses();
        record.spec();
        file.write(&record).unwrap();
        let (written, read) = RecordFile::open(&store, "it").unwrap();
        assert_eq!((written.journal.format(), read), (FORMAT, Some(record)));
    }

    let next = r#"{"id":"next"}"#;
    file.journal
        .write(serde_json::from_str(next).unwrap())
        .unwrap();
    file.journal.commit().unwrap();
    let journal = store.open("it").unwrap();
    assert!(!journal.is_damaged());
    assert_eq!(serde_json::to_string(journal.members()).unwrap(), next);
}
