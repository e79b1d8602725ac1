//! Opens any entries as a journal of format 1, so that every input is spent on the migration.
#![no_main]

mod journal_file;

use journal_file::{framed, lines_with_checksums_mended, open_and_write};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut bytes = framed(br#"{"format":1}"#);
    bytes.extend(lines_with_checksums_mended(input).skip(1).flatten());
    open_and_write(&bytes);
});
