use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use deadline::Backoff;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::{Disk, Error, RealDisk, Result, if_present};

/// Numbered locks, each one byte of a single empty file, so that none leaves
/// anything to clean up. The kernel frees them when their holder dies.
pub struct Locks {
    directory: PathBuf,
    stand_in: PathBuf,
}

/// Held until dropped.
pub struct Lock {
    file: File,
    number: u64,
}

pub(crate) fn range(kind: i32, number: u64) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: (number % libc::off_t::MAX as u64) as libc::off_t,
        l_len: 1,
        l_pid: 0,
    }
}

impl Locks {
    /// Where the file cannot be made, the locks go on `stand_in`. Whoever can read that can hold them.
    pub fn new(directory: &Path, stand_in: &Path) -> Self {
        Self {
            directory: directory.into(),
            stand_in: stand_in.into(),
        }
    }

    /// Takes a lock, waiting a bounded time. `what` names it if that runs out.
    pub fn acquire(&self, number: u64, what: impl FnOnce() -> String) -> Result<Lock> {
        let mut backoff = Backoff::new(deadline::for_locks());
        let waited = loop {
            if let Some(lock) = self.try_acquire(number)? {
                return Ok(lock);
            }
            match self.open()? {
                Access::Write(file) => {
                    break deadline::queue_for_lock(&self.path(), move || {
                        fcntl(&file, FcntlArg::F_OFD_SETLKW(&range(libc::F_WRLCK, number)))?;
                        Ok(Lock { file, number })
                    });
                }
                Access::Read(_) if backoff.pause() => {}
                Access::Read(_) => break Err(io::ErrorKind::TimedOut.into()),
            }
        };
        waited.map_err(|cause| Error::Busy {
            what: what(),
            holder: self.holder_of(number),
            cause,
        })
    }

    /// The process that holds a lock, in words, if it is in sight. This reads every process's descriptors.
    pub fn holder_of(&self, number: u64) -> Option<String> {
        let file = self.open_to_read().ok()?.metadata().ok()?;
        let (major, minor) = (libc::major(file.dev()), libc::minor(file.dev()));
        let byte = range(libc::F_WRLCK, number).l_start;
        let ending = format!(" {major:02x}:{minor:02x}:{} {byte} {byte}", file.ino());
        let is_the_lock = |line: &str| {
            line.starts_with("lock:") && line.ends_with(&ending) && !line.contains("->")
        };
        // Processes and descriptors come and go, so an error means only that this is not the one.
        fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
            let id: u32 = process.file_name().to_str()?.parse().ok()?;
            let descriptors = fs::read_dir(process.path().join("fdinfo")).ok()?.flatten();
            let mut details = descriptors.filter_map(|one| fs::read_to_string(one.path()).ok());
            details.find(|text| text.lines().any(is_the_lock))?;
            let status = fs::read_to_string(process.path().join("status")).ok()?;
            let field = |name| {
                status
                    .lines()
                    .find_map(|line| line.strip_prefix(name))
                    .map(str::trim)
            };
            let stopped = if field("State:")?.starts_with(['T', 't']) {
                ", stopped"
            } else {
                ""
            };
            Some(format!("process {id} ({}{stopped})", field("Name:")?))
        })
    }

    pub fn try_acquire(&self, number: u64) -> Result<Option<Lock>> {
        let lock = self.open()?.try_lock(number);
        lock.map_err(Error::on("lock", &self.path()))
    }

    /// Takes a lock that any number may hold at once. It must be one that nobody acquires.
    pub fn share(&self, number: u64) -> Result<Lock> {
        let share = || {
            let file = self.open_to_read()?;
            fcntl(&file, FcntlArg::F_OFD_SETLK(&range(libc::F_RDLCK, number)))?;
            Ok(Lock { file, number })
        };
        share().map_err(Error::on("lock", &self.path()))
    }

    /// Whether anyone holds one of these locks. Asking takes and writes nothing.
    pub fn any_held(&self, numbers: &[u64]) -> Result<bool> {
        let ask = || {
            let file = self.open_to_read()?;
            for &number in numbers {
                if is_held(&file, range(libc::F_WRLCK, number))? {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        ask().map_err(Error::on("look at the locks in", &self.path()))
    }

    fn open(&self) -> Result<Access> {
        use io::ErrorKind::{NotFound, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let opened = match OpenOptions::new().write(true).open(self.path()) {
            Err(error) if error.kind() == NotFound => self.create(),
            other => other.map(Access::Write),
        };
        match opened {
            Err(error)
                if matches!(
                    error.kind(),
                    ReadOnlyFilesystem | StorageFull | QuotaExceeded
                ) =>
            {
                self.open_to_read().map(Access::Read)
            }
            other => other,
        }
        .map_err(Error::on("open", &self.path()))
    }

    fn create(&self) -> io::Result<Access> {
        // Those who had to do without the file would not see locks on it.
        let stand_in = if_present(File::open(&self.stand_in))?;
        let every_byte = libc::flock {
            l_len: 0,
            ..range(libc::F_WRLCK, 0)
        };
        if let Some(stand_in) = stand_in
            && !self.path().exists()
            && is_held(&stand_in, every_byte)?
        {
            return Ok(Access::Read(stand_in));
        }
        RealDisk.make_directory(&self.directory)?;
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(false).mode(0o600);
        options.open(self.path()).map(Access::Write)
    }

    /// The file, or else what stands in for it.
    fn open_to_read(&self) -> io::Result<File> {
        match File::open(self.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => File::open(&self.stand_in),
            other => other,
        }
    }

    fn path(&self) -> PathBuf {
        self.directory.join("locks")
    }
}

/// Whether a lock of somebody else's conflicts with `wanted`.
fn is_held(file: &File, mut wanted: libc::flock) -> io::Result<bool> {
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut wanted))?;
    Ok(i32::from(wanted.l_type) != libc::F_UNLCK)
}

/// How the file of locks could be opened.
enum Access {
    Write(File),
    /// On a full or read-only filesystem. The kernel then grants only shared locks, so whoever
    /// takes one looks for another holder, and gives way if there is one.
    Read(File),
}

impl Access {
    fn try_lock(self, number: u64) -> io::Result<Option<Lock>> {
        let (file, kind) = match self {
            Self::Write(file) => (file, libc::F_WRLCK),
            Self::Read(file) => (file, libc::F_RDLCK),
        };
        let lock = match fcntl(&file, FcntlArg::F_OFD_SETLK(&range(kind, number))) {
            Ok(_) => Lock { file, number },
            Err(Errno::EAGAIN | Errno::EACCES) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        };
        let is_shared = kind == libc::F_RDLCK && is_held(&lock.file, range(libc::F_WRLCK, number))?;
        Ok((!is_shared).then_some(lock))
    }
}

impl Lock {
    /// Whether anyone else holds the lock with that other number.
    pub fn sees_held(&self, number: u64) -> io::Result<bool> {
        is_held(&self.file, range(libc::F_WRLCK, number))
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
        let locks = Locks::new(&directory.path().join("run"), directory.path());
        assert!(!locks.any_held(&[7]).unwrap());
        let held = locks.acquire(7, String::new).unwrap();
        assert!(locks.any_held(&[8, 7]).unwrap());
        assert!(locks.try_acquire(7).unwrap().is_none());
        assert!(locks.try_acquire(8).unwrap().is_some());
        drop(held);
        assert!(locks.try_acquire(7).unwrap().is_some());
    }

    fn try_without_writing(locks: &Locks, number: u64) -> Option<Lock> {
        let access = Access::Read(locks.open_to_read().unwrap());
        access.try_lock(number).unwrap()
    }

    #[test]
    fn those_who_cannot_write_exclude_each_other_and_those_who_can() {
        let directory = tempfile::tempdir().unwrap();
        let locks = Locks::new(&directory.path().join("run"), directory.path());
        for file_exists in [false, true] {
            assert_eq!(locks.path().exists(), file_exists);
            let held = try_without_writing(&locks, 7).unwrap();
            assert!(locks.any_held(&[7]).unwrap());
            assert!(try_without_writing(&locks, 7).is_none());
            assert!(locks.try_acquire(7).unwrap().is_none());
            drop(held);
            let _held = locks.try_acquire(7).unwrap().unwrap();
            assert!(try_without_writing(&locks, 7).is_none());
        }
    }
}
