//! Opens any bytes as a journal. That must not panic, and whatever was there, the next record
//! that is committed must be the one that is read back.
#![no_main]

#[expect(dead_code, reason = "no fault is injected here")]
#[path = "../../crates/journal/tests/crash/simulated.rs"]
mod simulated;

use std::path::Path;

use holdfast_journal::{Disk, Error, Store};
use serde_json::{Value, json};
use simulated::{Ignored, SimulatedDisk};
use state::RecordFile;

const FILE: &str = "/state/attachments/it.jsonl";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    open(input);
    open(&with_checksums_mended(input));
});

/// A fuzzer would almost never get a changed line past its checksum.
fn with_checksums_mended(input: &[u8]) -> Vec<u8> {
    const OPENING: usize = r#"{"crc32":"00000000","entry":"#.len();
    let mend = |line: &[u8]| {
        let entry = line.get(OPENING..line.len().checked_sub(1)?)?;
        let opening = format!(r#"{{"crc32":"{:08x}","entry":"#, crc32fast::hash(entry));
        Some([opening.as_bytes(), entry, b"}\n"].concat())
    };
    let lines = input.split(|&byte| byte == b'\n');
    lines.filter_map(mend).flatten().collect()
}

fn open(bytes: &[u8]) {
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
        assert_eq!(RecordFile::open(&store, "it").unwrap().1, Some(record));
    }

    let next = json!({"id": "next"});
    file.journal.write(&next).unwrap();
    file.journal.commit().unwrap();
    let (journal, read) = store.open::<Value>("it").unwrap();
    assert!(!journal.is_damaged());
    assert_eq!(read, Some(next));
}
