//! Telling Holdfast's programs from others without running them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::sys::RELEASE_NOTE;
use crate::{During, Result};

/// A program's notes come straight after its headers.
const START: u64 = 4096;
/// The first release has no note, so it is known by its banner. None of its programs is larger.
const FIRST_RELEASE_SIZE: u64 = 64 << 20;

/// Which release of Holdfast a program is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    This,
    First,
    Another,
    /// It is not Holdfast's.
    None,
}

impl Release {
    pub fn of(program: &Path) -> Result<Self> {
        let read = File::open(program).and_then(Self::read);
        read.during(|| format!("read the program {program:?}"))
    }

    fn read(mut program: impl Read) -> io::Result<Self> {
        const GO_BUILD_ID: &[u8] = b"\x04\0\0\0Go\0\0";
        let mut bytes = Vec::with_capacity(START as usize);
        program.by_ref().take(START).read_to_end(&mut bytes)?;
        if !bytes.starts_with(b"\x7fELF") {
            return Ok(Self::None);
        }
        if let Some(after_name) = after(&bytes, &RELEASE_NOTE.name) {
            let is_this = after_name.starts_with(&RELEASE_NOTE.release);
            return Ok(if is_this { Self::This } else { Self::Another });
        }
        if after(&bytes, GO_BUILD_ID).is_some() {
            return Ok(Self::None);
        }
        program.take(FIRST_RELEASE_SIZE).read_to_end(&mut bytes)?;
        let has_banner = after(&bytes, b"+holdfast.").is_some();
        Ok(if has_banner { Self::First } else { Self::None })
    }
}

fn after<'a>(bytes: &'a [u8], mark: &[u8]) -> Option<&'a [u8]> {
    let start = bytes
        .windows(mark.len())
        .position(|window| window == mark)?;
    bytes.get(start + mark.len()..)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release_of(pieces: &[&[u8]]) -> Release {
        Release::read(&*pieces.concat()).unwrap()
    }

    #[test]
    fn a_program_that_links_this_crate_has_its_note() {
        let own = std::env::current_exe().unwrap();
        assert_eq!(Release::of(&own).unwrap(), Release::This);
    }

    #[test]
    fn other_releases_and_other_programs_are_told_apart() {
        let (elf, gap, banner) = (b"\x7fELF", &[0; 8192], b"v1.9.1+holdfast.0.1.0");
        assert_eq!(
            release_of(&[elf, &RELEASE_NOTE.name, b"99.0.0\0"]),
            Release::Another
        );
        assert_eq!(release_of(&[elf, gap, banner]), Release::First);
        assert_eq!(release_of(&[elf, gap]), Release::None);
        assert_eq!(release_of(&[b"#!/bin/sh\n", banner]), Release::None);
    }
}
