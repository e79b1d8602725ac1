//! The journals of the leases.

use std::path::Path;

use cni::{Code, Key, Result};
use journal::{RealDisk, Store};
use model::DhcpLease;

pub struct Leases(Store);

fn of_disk<T>(outcome: journal::Result<T>) -> Result<T> {
    outcome.map_err(|error| Code::IO_FAILURE.because(error))
}

impl Leases {
    pub fn below(state_directory: &Path) -> Self {
        Self(Store::new(RealDisk, state_directory.join(crate::PLUGIN)))
    }

    pub(crate) fn read(&self, key: &Key) -> Result<Option<DhcpLease>> {
        of_disk(
            self.0
                .open(key)
                .and_then(|journal| state::read_lease(&journal)),
        )
    }

    /// Those that can be read.
    pub(crate) fn all(&self) -> Result<Vec<DhcpLease>> {
        let names = of_disk(self.0.names())?;
        let read = |name: &String| self.read(&Key::parse(name)?).map_err(cni::warn).ok()?;
        Ok(names.iter().filter_map(read).collect())
    }

    pub(crate) fn write(&self, lease: &DhcpLease) -> Result<()> {
        of_disk(
            self.0
                .open(&lease.id.key())
                .and_then(|mut journal| state::write_lease(&mut journal, lease)),
        )
    }

    pub(crate) fn remove(&self, key: &Key) -> Result<()> {
        of_disk(self.0.open(key).and_then(|mut journal| journal.remove()))
    }
}
