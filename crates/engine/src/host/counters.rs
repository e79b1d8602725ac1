//! How often things have happened since the boot.
//!
//! They are kept in `/run`. A full disk then cannot hide the failures that it causes, and a power cut
//! cannot set a count back part of the way, which Prometheus would read as a leap.

use std::path::Path;

use crate::error::best_effort;
use crate::host::notes;
use crate::{Host, Result};

#[derive(Clone, Copy)]
pub enum Counter {
    Adds,
    Failures,
    Repairs,
    Reclaims,
}

impl Counter {
    pub fn read(self, host: &Host) -> Result<u64> {
        Ok(self.file(host).read()?)
    }

    pub(crate) fn increment(self, host: &Host) {
        best_effort(self.file(host).increment());
    }

    fn file(self, host: &Host) -> journal::Counter {
        let kind = match self {
            Self::Adds => "count-adds",
            Self::Failures => "count-failures",
            Self::Repairs => "count-repairs",
            Self::Reclaims => "count-reclaims",
        };
        journal::Counter::new(notes::run_path(host, kind, Path::new("")))
    }
}
