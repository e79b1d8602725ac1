use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::lock::range;
use crate::{Disk, Error, RealDisk, Result};

const CELL: usize = size_of::<u64>();
/// They fill one page.
const CELLS: u64 = 512;
const READINGS: usize = 100;

/// A number that any process can raise without waiting for another. It is never synced.
///
/// The file is a row of cells, and the number is their sum. A writer takes the first cell that
/// nobody has locked, so even one that is frozen halfway holds nobody up.
pub struct Counter {
    path: PathBuf,
}

impl Counter {
    pub fn new(path: PathBuf) -> Self {
        Self { path }
    }

    pub fn increment(&self) -> Result<()> {
        self.raise_a_cell()
            .map_err(Error::on("count in", &self.path))
    }

    fn raise_a_cell(&self) -> io::Result<()> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600);
        let file = match (options.open(&self.path), self.path.parent()) {
            (Err(error), Some(directory)) if error.kind() == io::ErrorKind::NotFound => {
                RealDisk.make_directory(directory)?;
                options.open(&self.path)?
            }
            (opened, _) => opened?,
        };
        for cell in 0..CELLS {
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&range(libc::F_WRLCK, cell))) {
                Err(Errno::EAGAIN | Errno::EACCES) => continue,
                locked => locked?,
            };
            let (mut bytes, offset) = ([0; CELL], cell * CELL as u64);
            // A cell beyond the end of the file is zero.
            file.read_at(&mut bytes, offset)?;
            let raised = u64::from_le_bytes(bytes).saturating_add(1);
            return file.write_all_at(&raised.to_le_bytes(), offset);
        }
        Err(io::Error::other("every cell is locked"))
    }

    pub fn read(&self) -> Result<u64> {
        let mut sum = self.sum()?;
        // A read that meets a write may see half of it, which could make the number fall.
        for _ in 0..READINGS {
            let before = std::mem::replace(&mut sum, self.sum()?);
            if before == sum {
                break;
            }
        }
        Ok(sum)
    }

    fn sum(&self) -> Result<u64> {
        let bytes = RealDisk.read(&self.path);
        let bytes = bytes.map_err(Error::on("read", &self.path))?;
        let (cells, _) = bytes.as_deref().unwrap_or_default().as_chunks::<CELL>();
        let numbers = cells.iter().map(|cell| u64::from_le_bytes(*cell));
        Ok(numbers.fold(0, u64::saturating_add))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn writers_at_once_lose_no_count_and_a_reader_never_sees_it_fall() {
        let directory = tempfile::tempdir().unwrap();
        let counter = Counter::new(directory.path().join("run/count"));
        assert_eq!(counter.read().unwrap(), 0);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..1000).for_each(|_| counter.increment().unwrap()));
            }
            let readings = Vec::from_iter((0..1000).map(|_| counter.read().unwrap()));
            assert!(readings.is_sorted());
        });
        assert_eq!(counter.read().unwrap(), 8000);
    }

    #[test]
    fn a_frozen_writer_holds_nobody_up_and_its_count_is_kept() {
        let directory = tempfile::tempdir().unwrap();
        let counter = Counter::new(directory.path().join("count"));
        counter.increment().unwrap();
        let frozen = OpenOptions::new().write(true).open(&counter.path).unwrap();
        fcntl(&frozen, FcntlArg::F_OFD_SETLK(&range(libc::F_WRLCK, 0))).unwrap();

        counter.increment().unwrap();
        frozen.write_all_at(&2_u64.to_le_bytes(), 0).unwrap();

        assert_eq!(counter.read().unwrap(), 3);
    }
}
