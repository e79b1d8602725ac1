//! Telling Holdfast's programs from others without running them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::sys::RELEASE_NOTE;
use crate::{During, Result};

/// A program's notes come straight after its headers.
const START: u64 = 4096;

/// Which release of Holdfast a program is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Earlier,
    This,
    Later,
    /// It is not Holdfast's.
    None,
}

impl Release {
    pub fn of(program: &Path) -> Result<Self> {
        let read = File::open(program).and_then(Self::read);
        read.during(|| format!("read the program {program:?}"))
    }

    fn read(program: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::with_capacity(START as usize);
        program.take(START).read_to_end(&mut bytes)?;
        let note = after(&bytes, &RELEASE_NOTE.name).filter(|_| bytes.starts_with(b"\x7fELF"));
        Ok(match note {
            Some(release) if release.starts_with(&RELEASE_NOTE.release) => Self::This,
            Some(release) if numbers(release) < numbers(&RELEASE_NOTE.release) => Self::Earlier,
            Some(_) => Self::Later,
            None => Self::None,
        })
    }
}

/// Those of a version such as `0.10.2`, which a NUL ends.
fn numbers(version: &[u8]) -> Vec<u32> {
    let version = String::from_utf8_lossy(version);
    let words = version.split(['.', '\0']).take(3);
    words.map_while(|word| word.parse().ok()).collect()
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
        let (elf, name, release) = (b"\x7fELF", &RELEASE_NOTE.name, b"99.0.0\0");
        assert_eq!(release_of(&[elf, name, release]), Release::Later);
        assert_eq!(release_of(&[elf, name, b"0.100.0\0"]), Release::Later);
        assert_eq!(release_of(&[elf, name, b"0.2.0\0"]), Release::Earlier);
        assert_eq!(release_of(&[elf, &[0; 8192]]), Release::None);
        assert_eq!(release_of(&[b"#!/bin/sh\n", name, release]), Release::None);
    }
}
