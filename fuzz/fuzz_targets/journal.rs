//! Opens any bytes as a journal.
#![no_main]

mod journal_file;

use journal_file::{lines_with_checksums_mended, open_and_write};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    open_and_write(input);
    open_and_write(&Vec::from_iter(
        lines_with_checksums_mended(input).flatten(),
    ));
});
