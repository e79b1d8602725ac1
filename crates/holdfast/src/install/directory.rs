//! A runtime's directory of plugins, and the files that Holdfast's have replaced there.
//!
//! A runtime may start a plugin at any moment, and the power may go. So a name always leads to a
//! whole program, and a former file is on disk in its second place before it loses its first.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use deadline::Backoff;
use kernel::Release;

use crate::output;

/// The .deb sends other packages' files here too, so the name is fixed.
const FORMER: &str = ".before-holdfast";
const LOCK: &str = ".holdfast.lock";
const MODE: u32 = 0o755;

/// What has a plugin's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupant {
    Nothing,
    Foreign,
    Holdfast,
}

pub struct Directory {
    path: PathBuf,
    handle: File,
    _lock: Lock,
}

/// Makes installers take turns. Any user could lock the directory itself, but not this file.
struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    fn acquire(path: PathBuf) -> io::Result<Self> {
        let mut backoff = Backoff::new(deadline::for_locks());
        loop {
            let mut options = OpenOptions::new();
            let file = options.append(true).create(true).mode(0o600).open(&path)?;
            match file.try_lock() {
                // Its last holder may have removed it since it was opened.
                Ok(()) if file.metadata()?.nlink() == 0 => {}
                Ok(()) => return Ok(Self { path, _file: file }),
                Err(TryLockError::WouldBlock) if backoff.pause() => {}
                Err(TryLockError::WouldBlock) => {
                    return Err(io::Error::other(
                        "another holdfast install or uninstall holds it",
                    ));
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        remove(&self.path).unwrap_or_else(|error| output::warn(format_args!("{error:#}")));
    }
}

/// An installed file, which may then lose its name.
pub struct Program(File);

impl Program {
    /// The kernel lets nobody write to a file that a process runs, in whichever namespace.
    pub fn runs_though_replaced(&self) -> bool {
        let is_replaced = self.0.metadata().is_ok_and(|file| file.nlink() == 0);
        let reopen = || {
            OpenOptions::new()
                .write(true)
                .open(format!("/proc/self/fd/{}", self.0.as_raw_fd()))
        };
        is_replaced && reopen().is_err_and(|error| error.kind() == ErrorKind::ExecutableFileBusy)
    }
}

/// A program on disk beside its place. Unless it is put there, dropping it deletes it.
pub struct Draft(tempfile::TempPath);

impl Directory {
    pub fn create(path: &Path) -> Result<Self> {
        make_directories(path)?;
        Self::open(path)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let handle =
            File::open(path).with_context(|| format!("cannot open the directory {path:?}"))?;
        let lock = path.join(LOCK);
        deadline::set_limit(engine::Settings::load(plugins::VOCABULARY).timeout);
        Ok(Self {
            path: path.into(),
            handle,
            _lock: Lock::acquire(lock.clone()).with_context(|| format!("cannot lock {lock:?}"))?,
        })
    }

    pub fn open_program(&self, name: &str) -> Option<Program> {
        File::open(self.file(name)).ok().map(Program)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn former(&self, name: &str) -> PathBuf {
        self.path.join(FORMER).join(name)
    }

    fn draft_file(&self, name: &str) -> PathBuf {
        self.file(&format!(".{name}.new"))
    }

    fn pin_file(&self, name: &str) -> PathBuf {
        self.former(&format!("{name}.stays"))
    }

    pub fn occupant(&self, name: &str) -> Result<Occupant> {
        let file = self.file(name);
        match entry(&file)? {
            None => Ok(Occupant::Nothing),
            Some(found) if found.is_dir() => bail!("{file:?} is a directory: move it away"),
            // Seen from a pod, a link into the host's files may lead nowhere.
            Some(_) if !file.is_file() => Ok(Occupant::Foreign),
            Some(_) => Ok(match Release::of(&file)? {
                Release::None => Occupant::Foreign,
                Release::Earlier | Release::This | Release::Later => Occupant::Holdfast,
            }),
        }
    }

    /// Whether `name` is this program already, in a file of its own. Through a link, an installer
    /// that overwrites one plugin in place would change another.
    pub fn has(&self, name: &str, program: &[u8]) -> Result<bool> {
        let file = self.file(name);
        let is_alike = entry(&file)?.is_some_and(|found| {
            let is_own_file = found.is_file() && found.nlink() == 1;
            is_own_file && found.mode() & 0o7777 == MODE && found.len() == program.len() as u64
        });
        Ok(is_alike && read(&file)? == program)
    }

    pub fn draft(&self, name: &str, program: &[u8]) -> Result<Draft> {
        self.discard_draft(name)?;
        let path = self.draft_file(name);
        let write = || {
            let mut file = File::create_new(&path)?;
            let draft = Draft(tempfile::TempPath::try_from_path(&path)?);
            file.write_all(program)?;
            file.set_permissions(Permissions::from_mode(MODE))?;
            file.sync_all().map(|()| draft)
        };
        write().with_context(|| format!("cannot write {path:?}"))
    }

    /// An installer that was killed leaves its drafts.
    pub fn discard_draft(&self, name: &str) -> Result<()> {
        remove(&self.draft_file(name))
    }

    pub fn put(&self, name: &str, draft: Draft) -> Result<()> {
        let file = self.file(name);
        (draft.0.persist(&file)).with_context(|| format!("cannot replace {file:?}"))?;
        self.sync()
    }

    pub fn has_former(&self, name: &str) -> Result<bool> {
        Ok(entry(&self.former(name))?.is_some())
    }

    /// A second name keeps the file as it is, with its owner and label, and a symbolic link as a
    /// link. It takes the place of any that was kept before, which another installer has outdated.
    pub fn keep_as_former(&self, name: &str) -> Result<()> {
        let (file, former) = (self.file(name), self.former(name));
        self.among_formers(|| {
            remove(&former)?;
            fs::hard_link(&file, &former)
                .with_context(|| format!("cannot keep {file:?} as {former:?}"))
        })
    }

    pub fn restore(&self, name: &str) -> Result<()> {
        let (file, former) = (self.file(name), self.former(name));
        fs::rename(&former, &file).with_context(|| format!("cannot put {file:?} back"))?;
        self.sync()
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        remove(&self.file(name))?;
        self.sync()
    }

    /// Notes that Holdfast's file is needed although nothing can be put back in its place.
    pub fn pin(&self, name: &str) -> Result<()> {
        let pin = self.pin_file(name);
        self.among_formers(|| fs::write(&pin, "").with_context(|| format!("cannot write {pin:?}")))
    }

    pub fn is_pinned(&self, name: &str) -> Result<bool> {
        Ok(entry(&self.pin_file(name))?.is_some())
    }

    /// Drops all that is kept about `name`, and with the last name the place for it.
    pub fn forget(&self, name: &str) -> Result<()> {
        remove(&self.former(name))?;
        remove(&self.pin_file(name))?;
        let formers = self.path.join(FORMER);
        match fs::remove_dir(&formers) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
            other => (unless_absent(other).map(drop))
                .with_context(|| format!("cannot remove {formers:?}")),
        }
    }

    fn among_formers(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let formers = self.path.join(FORMER);
        make_directories(&formers)?;
        change()?;
        let synced = File::open(&formers).and_then(|directory| directory.sync_all());
        synced.with_context(|| format!("cannot sync {formers:?}"))?;
        self.sync()
    }

    fn sync(&self) -> Result<()> {
        (self.handle.sync_all()).with_context(|| format!("cannot sync {:?}", self.path))
    }
}

pub fn read(file: &Path) -> Result<Vec<u8>> {
    fs::read(file).with_context(|| format!("cannot read {file:?}"))
}

fn make_directories(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(MODE).create(path);
    made.with_context(|| format!("cannot make the directory {path:?}"))
}

fn entry(path: &Path) -> Result<Option<Metadata>> {
    unless_absent(path.symlink_metadata()).with_context(|| format!("cannot look at {path:?}"))
}

fn remove(path: &Path) -> Result<()> {
    let removed = unless_absent(fs::remove_file(path)).map(drop);
    removed.with_context(|| format!("cannot remove {path:?}"))
}

/// Unlike `if_present`, it reports a plain file that stands where a directory belongs.
fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
