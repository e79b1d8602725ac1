use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::{Disk, Error, RealDisk, Result};

/// Numbered locks, each one byte of a single empty file, so that none leaves
/// anything to clean up. The kernel frees them when their holder dies.
pub struct Locks {
    directory: PathBuf,
}

/// Held until dropped.
pub struct Lock {
    file: File,
    number: u64,
}

fn range(kind: i32, number: u64) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: (number % libc::off_t::MAX as u64) as libc::off_t,
        l_len: 1,
        l_pid: 0,
    }
}

impl Locks {
    pub fn new(directory: &Path) -> Self {
        Self {
            directory: directory.into(),
        }
    }

    /// Takes a lock, waiting a bounded time. `what` names it if that runs out.
    pub fn acquire(&self, number: u64, what: impl FnOnce() -> String) -> Result<Lock> {
        if let Some(lock) = self.try_acquire(number)? {
            return Ok(lock);
        }
        let file = self.open()?;
        let wait = move || {
            fcntl(&file, FcntlArg::F_OFD_SETLKW(&range(libc::F_WRLCK, number)))?;
            Ok(Lock { file, number })
        };
        deadline::within(deadline::for_locks(), wait).map_err(|cause| Error::Busy {
            what: what(),
            cause,
        })
    }

    pub fn try_acquire(&self, number: u64) -> Result<Option<Lock>> {
        let file = self.open()?;
        match fcntl(&file, FcntlArg::F_OFD_SETLK(&range(libc::F_WRLCK, number))) {
            Ok(_) => Ok(Some(Lock { file, number })),
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
            Err(errno) => Err(Error::on("lock", &self.path())(errno.into())),
        }
    }

    /// Whether anyone holds one of these locks. Asking takes and writes nothing.
    pub fn any_held(&self, numbers: &[u64]) -> Result<bool> {
        let ask = || {
            let file = match File::open(self.path()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
                other => other?,
            };
            for &number in numbers {
                let mut holder = range(libc::F_WRLCK, number);
                fcntl(&file, FcntlArg::F_OFD_GETLK(&mut holder))?;
                if i32::from(holder.l_type) != libc::F_UNLCK {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        ask().map_err(Error::on("look at the locks in", &self.path()))
    }

    fn open(&self) -> Result<File> {
        let open = || {
            OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(self.path())
        };
        open()
            .or_else(|_| {
                RealDisk
                    .make_directory(&self.directory)
                    .and_then(|()| open())
            })
            .map_err(Error::on("open", &self.path()))
    }

    fn path(&self) -> PathBuf {
        self.directory.join("locks")
    }
}

impl AsFd for Lock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Lock {
    /// Closing is not enough while a forked child shares the descriptor. Should
    /// unlocking fail, the lock still goes when that child does.
    fn drop(&mut self) {
        let _ = fcntl(
            &self.file,
            FcntlArg::F_OFD_SETLK(&range(libc::F_UNLCK, self.number)),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_excludes_only_its_own_number_until_it_is_dropped() {
        let directory = tempfile::tempdir().unwrap();
        let locks = Locks::new(&directory.path().join("run"));
        assert!(!locks.any_held(&[7]).unwrap());
        let held = locks.acquire(7, String::new).unwrap();
        assert!(locks.any_held(&[8, 7]).unwrap());
        assert!(locks.try_acquire(7).unwrap().is_none());
        assert!(locks.try_acquire(8).unwrap().is_some());
        drop(held);
        assert!(locks.try_acquire(7).unwrap().is_some());
    }
}
