//! What a bad disk does to a file.

use std::fs;
use std::path::Path;

use holdfast_integration::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    Deleted,
    /// Cut at this many hundredths of its length.
    Truncated(usize),
    /// Of the right length, but NUL from this many hundredths on.
    Zeroed(usize),
    /// One bit is wrong, this many hundredths of the way in.
    Flipped(usize),
}

impl Damage {
    /// What a crash leaves of a file that was not synced.
    pub const LOSSES: [Self; 3] = [Self::Deleted, Self::Truncated(0), Self::Zeroed(0)];

    pub fn inflict(self, host: &Host, file: &Path) {
        let Ok(mut bytes) = host.enter(|| fs::read(file)) else {
            return;
        };
        let length = bytes.len();
        let at = |hundredths| length * hundredths / 100;
        match self {
            Self::Deleted => return host.enter(|| fs::remove_file(file)).unwrap(),
            Self::Truncated(from) => bytes.truncate(at(from)),
            Self::Zeroed(from) => bytes[at(from)..].fill(0),
            Self::Flipped(place) => bytes.get_mut(at(place)).into_iter().for_each(|b| *b ^= 1),
        }
        host.write(file, bytes);
    }
}
