use std::cell::{OnceCell, RefCell};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::statfs::{NSFS_MAGIC, statfs};

use crate::netlink::{Attributes, Request, Socket};
use crate::sysctl::{Procfs, Reading, Setting};
use crate::{During, Result, sys};

const CURRENT: &str = "/proc/thread-self/ns/net";
const NETNSA_NSID: u16 = 1;

/// Requests about single links, with the kernel's replies.
type Answers = Vec<(Request, Option<Vec<u8>>)>;

/// The way to the links, addresses and routes of one network namespace.
pub struct RouteSocket {
    pub(crate) socket: Socket,
    /// Set while it has a [snapshot](Self::snapshot).
    pub(crate) seen: RefCell<Option<Answers>>,
}

impl RouteSocket {
    /// A socket in the namespace that this thread is in.
    pub fn current() -> Result<Self> {
        Ok(Self {
            socket: Socket::route()?,
            seen: RefCell::default(),
        })
    }

    /// A number that no other namespace has in this boot, unlike a path or an
    /// inode. Linux has them from 5.14.
    pub fn cookie(&self) -> Result<Option<u64>> {
        sys::namespace_cookie(&self.socket)
            .unless(&[libc::ENOPROTOOPT])
            .during(|| "read the network namespace's cookie".into())
    }

    /// The ID by which links here refer to `other`, if any has a peer there.
    pub fn id_of(&self, other: &Namespace) -> Result<Option<i32>> {
        let mut message = NsidMessage::default();
        message
            .attributes
            .push(NsidAttribute::Fd(other.descriptor().cast_unsigned()));
        let reply = self
            .socket
            .get(&Request::new(libc::RTM_GETNSID, 0, &message))
            .during(|| "identify a network namespace".into())?;
        let id = Attributes::after(4, &reply).number(NETNSA_NSID);
        Ok(id.map(u32::cast_signed).filter(|&id| id >= 0))
    }

    /// Every such ID.
    pub fn namespace_ids(&self) -> Result<Vec<i32>> {
        let read = |payload: &[u8]| Attributes::after(4, payload).number(NETNSA_NSID);
        let request = Request::new(libc::RTM_GETNSID, 0, &NsidMessage::default());
        self.socket
            .dump(&request, |payload| read(payload).map(u32::cast_signed))
            .during(|| "list the network namespaces".into())
    }

    /// The ID by which links here refer to `other`, which is given one if it has none.
    pub fn assign_id(&self, other: &Namespace) -> Result<Option<i32>> {
        const ANY: i32 = -1;
        let mut message = NsidMessage::default();
        message.attributes = vec![
            NsidAttribute::Fd(other.descriptor().cast_unsigned()),
            NsidAttribute::Id(ANY),
        ];
        (self
            .socket
            .execute(&Request::new(libc::RTM_NEWNSID, 0, &message)))
        .or_done(&[libc::EEXIST])
        .during(|| "give a network namespace an ID".into())?;
        self.id_of(other)
    }
}

/// An open network namespace. It cannot end while this value lives.
pub struct Namespace {
    pub(crate) file: File,
    home: File,
    route_socket: RouteSocket,
    procfs: OnceCell<Procfs>,
}

impl Namespace {
    /// Opens the namespace at `path`; `None` if nothing is there, or something else is.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        const ABSENT: &[i32] = &[
            libc::ENOENT,
            libc::ENOTDIR,
            libc::ESRCH,
            libc::ENAMETOOLONG,
            libc::ELOOP,
        ];
        let open = || {
            // Look first: opening a pipe would block, and opening a device may act on it.
            if statfs(path)?.filesystem_type() != NSFS_MAGIC {
                return Ok(None);
            }
            let (file, home) = (File::open(path)?, File::open(CURRENT)?);
            // setns refuses the other kinds of namespace.
            let route_socket = visit(&file, &home, RouteSocket::current).unless(&[libc::EINVAL])?;
            Ok::<_, crate::Error>(route_socket.map(|route_socket| Self {
                file,
                home,
                route_socket,
                procfs: OnceCell::new(),
            }))
        };
        let opened = open()
            .unless(ABSENT)
            .during(|| format!("open the network namespace {path:?}"));
        Ok(opened?.flatten())
    }

    /// The one that this thread is in.
    pub fn current() -> Result<Self> {
        Self::open(Path::new(CURRENT))?
            .ok_or(nix::Error::ENOENT)
            .during(|| format!("open {CURRENT}"))
    }

    /// Makes an empty one, which only this value holds.
    pub fn create() -> Result<Self> {
        let create = || {
            let home = File::open(CURRENT)?;
            let (file, route_socket) = visit(&home, &home, || {
                unshare(CloneFlags::CLONE_NEWNET)?;
                Ok((File::open(CURRENT)?, RouteSocket::current()?))
            })?;
            Ok::<_, crate::Error>(Self {
                file,
                home,
                route_socket,
                procfs: OnceCell::new(),
            })
        };
        create().during(|| "make a network namespace".into())
    }

    /// Runs `work` with this thread inside. Sockets that it opens stay there.
    pub fn enter<T, E: From<crate::Error>>(
        &self,
        work: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        visit(&self.file, &self.home, || Ok(work()))?
    }

    /// Whether `path` leads to the namespace that this thread is in.
    pub fn is_current(path: &Path) -> bool {
        identity(fs::metadata(path)).is_some_and(|it| Some(it) == identity(fs::metadata(CURRENT)))
    }

    pub fn is_at(&self, path: &Path) -> bool {
        identity(self.file.metadata()).is_some_and(|it| Some(it) == identity(fs::metadata(path)))
    }

    /// Whether it is the namespace from which it was opened.
    pub fn is_home(&self) -> bool {
        identity(self.file.metadata()).is_some_and(|it| Some(it) == identity(self.home.metadata()))
    }

    pub fn route_socket(&self) -> &RouteSocket {
        &self.route_socket
    }

    /// Applies sysctls inside, as far as the kernel has them.
    pub fn configure(&self, settings: &[Setting]) -> Result<()> {
        self.with_sysctls(|procfs| {
            settings
                .iter()
                .try_for_each(|setting| setting.apply_if_possible_in(procfs))
        })
    }

    pub fn set_sysctl(&self, setting: &Setting) -> Result<()> {
        self.with_sysctls(|procfs| setting.apply_in(procfs))
    }

    /// `path` is below `/proc/sys/net`.
    pub fn read_sysctl(&self, path: &str) -> Result<Reading> {
        self.with_sysctls(|procfs| procfs.read(path))
    }

    fn with_sysctls<T>(&self, work: impl FnOnce(&Procfs) -> Result<T>) -> Result<T> {
        let procfs = self.procfs.get_or_init(Procfs::private);
        visit(&self.file, &self.home, || work(procfs))
    }

    /// Takes the lock under which plugins, the reference's too, choose routing tables in it.
    pub fn lock(&self) -> Result<NamespaceLock<'_>> {
        let attempt = || match self.file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
            Ok(()) => Ok(true),
        };
        let locked = deadline::poll(deadline::for_locks(), attempt).and_then(|is_locked| {
            let lock = is_locked.then(|| NamespaceLock(&self.file));
            lock.ok_or(io::ErrorKind::TimedOut.into())
        });
        locked.during(|| "lock the network namespace".into())
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

pub struct NamespaceLock<'a>(&'a File);

impl Drop for NamespaceLock<'_> {
    fn drop(&mut self) {
        // Should this fail, the lock goes with the file, a moment later.
        let _ = self.0.unlock();
    }
}

pub(crate) fn identity(metadata: io::Result<fs::Metadata>) -> Option<(u64, u64)> {
    metadata
        .ok()
        .map(|metadata| (metadata.dev(), metadata.ino()))
}

fn visit<T>(there: &File, home: &File, work: impl FnOnce() -> Result<T>) -> Result<T> {
    setns(there, CloneFlags::CLONE_NEWNET).during(|| "enter the network namespace".into())?;
    let outcome = work();
    setns(home, CloneFlags::CLONE_NEWNET).during(|| "return to the host's namespace".into())?;
    outcome
}
