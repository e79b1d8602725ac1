//! A disk that keeps no more than [`Disk`] promises, and fails on request.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use holdfast_journal::Disk;

/// Counted in operations from when it is set. The one that it strikes may be done in part.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    None,
    /// That operation fails, and later ones work.
    Error(usize),
    /// The process dies in that operation, so no later one reaches the disk.
    Kill(usize),
}

/// Syncs that report success and do nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ignored {
    Nothing,
    FileSyncs,
    DirectorySyncs,
}

#[derive(Clone, Copy, PartialEq)]
enum Node {
    Directory,
    File(usize),
}

type Names = BTreeMap<PathBuf, Node>;

/// Names in one directory that change together: two for a rename, otherwise one.
type Naming = Vec<(PathBuf, Option<Node>)>;

enum Edit {
    Write { offset: usize, bytes: Vec<u8> },
    Resize(usize),
}

#[derive(Default)]
struct File {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Edit>,
}

struct State {
    files: Vec<File>,
    cached: Names,
    durable: Names,
    unsynced: Vec<Naming>,
    ignored: Ignored,
    fault: Fault,
    operations: usize,
    dice: fastrand::Rng,
}

#[derive(Clone)]
pub struct SimulatedDisk(Rc<RefCell<State>>);

impl SimulatedDisk {
    pub fn new(seed: u64, ignored: Ignored) -> Self {
        let root = Names::from([("/".into(), Node::Directory)]);
        Self(Rc::new(RefCell::new(State {
            files: Vec::new(),
            cached: root.clone(),
            durable: root,
            unsynced: Vec::new(),
            ignored,
            fault: Fault::None,
            operations: 0,
            dice: fastrand::Rng::with_seed(seed),
        })))
    }

    pub fn set_fault(&self, fault: Fault) {
        let mut state = self.0.borrow_mut();
        (state.fault, state.operations) = (fault, 0);
    }

    pub fn has_faulted(&self) -> bool {
        let state = self.0.borrow();
        matches!(state.fault, Fault::Error(n) | Fault::Kill(n) if state.operations > n)
    }

    /// Runs `look` with no fault, and without counting its operations.
    pub fn peek<T>(&self, look: impl FnOnce() -> T) -> T {
        let (fault, operations) = (self.0.borrow().fault, self.0.borrow().operations);
        self.set_fault(Fault::None);
        let seen = look();
        let mut state = self.0.borrow_mut();
        (state.fault, state.operations) = (fault, operations);
        seen
    }

    /// Each unsynced change meets its own fate, so a later one may outlive an earlier one.
    pub fn cut_power(&self) {
        let state = &mut *self.0.borrow_mut();
        for file in &mut state.files {
            for edit in file.unsynced.drain(..) {
                if let Some(remains) = edit.mangled(&mut state.dice) {
                    remains.apply(&mut file.durable);
                }
            }
            file.cached = file.durable.clone();
        }
        for naming in state.unsynced.drain(..).filter(|_| state.dice.bool()) {
            rename(&mut state.durable, &naming);
        }
        let named = state.durable.clone();
        let is_reachable = |path: &Path| path.ancestors().all(|step| named.contains_key(step));
        state.durable.retain(|path, _| is_reachable(path));
        state.cached = state.durable.clone();
    }

    /// `work` is told whether to stop part of the way.
    fn operate<T>(&self, work: impl FnOnce(&mut State, bool) -> io::Result<T>) -> io::Result<T> {
        let state = &mut *self.0.borrow_mut();
        let index = state.operations;
        state.operations += 1;
        match state.fault {
            Fault::Error(n) | Fault::Kill(n) if index == n => drop(work(state, true)),
            Fault::Kill(n) if index > n => {}
            _ => return work(state, false),
        }
        Err(io::Error::other("a simulated fault"))
    }

    /// For an operation that has no effect if it fails.
    fn atomically<T>(&self, work: impl FnOnce(&mut State) -> io::Result<T>) -> io::Result<T> {
        self.operate(|state, fails| {
            if fails {
                Err(ErrorKind::Other.into())
            } else {
                work(state)
            }
        })
    }
}

impl Edit {
    fn apply(&self, contents: &mut Vec<u8>) {
        match *self {
            Self::Resize(length) => contents.resize(length, 0),
            Self::Write { offset, ref bytes } => {
                let end = offset + bytes.len();
                contents.resize(contents.len().max(end), 0);
                contents.splice(offset..end, bytes.iter().copied());
            }
        }
    }

    /// Dropped, kept, torn, or of full length with NULs in part or in whole.
    fn mangled(mut self, dice: &mut fastrand::Rng) -> Option<Self> {
        if let Self::Write { bytes, .. } = &mut self {
            let cut = dice.usize(..=bytes.len());
            match dice.u8(..8) {
                0 => bytes.truncate(cut),
                1 => bytes.fill(0),
                2 => bytes.split_at_mut(cut).0.fill(0),
                3 => bytes.split_at_mut(cut).1.fill(0),
                _ => {}
            }
        }
        (dice.u8(..4) > 0).then_some(self)
    }
}

fn rename(names: &mut Names, naming: &Naming) {
    for (path, node) in naming {
        match node {
            Some(node) => names.insert(path.clone(), *node),
            None => names.remove(path),
        };
    }
}

impl State {
    fn name(&mut self, naming: Naming) {
        rename(&mut self.cached, &naming);
        self.unsynced.push(naming);
    }

    fn file(&mut self, path: &Path) -> io::Result<&mut File> {
        match self.cached.get(path) {
            Some(&Node::File(number)) => Ok(&mut self.files[number]),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    fn require_directory(&self, path: Option<&Path>) -> io::Result<()> {
        match path.and_then(|path| self.cached.get(path)) {
            Some(Node::Directory) => Ok(()),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    fn edit(&mut self, path: &Path, edit: Edit) -> io::Result<()> {
        let file = self.file(path)?;
        edit.apply(&mut file.cached);
        file.unsynced.push(edit);
        Ok(())
    }

    fn append(&mut self, path: &Path, bytes: &[u8], is_short: bool) -> io::Result<()> {
        let length = if is_short {
            self.dice.usize(..=bytes.len())
        } else {
            bytes.len()
        };
        let (offset, bytes) = (self.file(path)?.cached.len(), bytes[..length].to_vec());
        self.edit(path, Edit::Write { offset, bytes })
    }
}

impl Disk for SimulatedDisk {
    fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        self.atomically(|state| Ok(state.file(path).ok().map(|file| file.cached.clone())))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        self.atomically(|state| {
            let inside = state
                .cached
                .keys()
                .filter(|path| path.parent() == Some(directory));
            let names = inside.filter_map(|path| path.file_name()?.to_str());
            Ok(names.map(String::from).collect())
        })
    }

    fn make_directory(&self, path: &Path) -> io::Result<()> {
        self.atomically(|state| {
            for step in path.ancestors() {
                if !state.cached.contains_key(step) {
                    state.name(vec![(step.into(), Some(Node::Directory))]);
                }
            }
            Ok(())
        })
    }

    fn create(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.operate(|state, is_short| {
            state.require_directory(path.parent())?;
            if state.file(path).is_err() {
                state.name(vec![(path.into(), Some(Node::File(state.files.len())))]);
                state.files.push(File::default());
            }
            state.edit(path, Edit::Resize(0))?;
            state.append(path, bytes, is_short)
        })
    }

    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.operate(|state, is_short| state.append(path, bytes, is_short))
    }

    fn truncate(&self, path: &Path, length: u64) -> io::Result<()> {
        self.atomically(|state| state.edit(path, Edit::Resize(length as usize)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        assert_eq!(from.parent(), to.parent(), "only this is simulated");
        self.atomically(|state| {
            let node = *state.cached.get(from).ok_or(ErrorKind::NotFound)?;
            state.name(vec![(from.into(), None), (to.into(), Some(node))]);
            Ok(())
        })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.atomically(|state| {
            if state.cached.contains_key(path) {
                state.name(vec![(path.into(), None)]);
            }
            Ok(())
        })
    }

    fn sync_file(&self, path: &Path) -> io::Result<()> {
        self.operate(|state, fails| {
            let is_honoured = state.ignored != Ignored::FileSyncs;
            let is_error = matches!(state.fault, Fault::Error(_));
            let file = state.file(path)?;
            if fails && is_error {
                // As on Linux: what could not be written can still be read, and no later sync tries again.
                file.unsynced.clear();
            } else if is_honoured && !fails {
                for edit in file.unsynced.drain(..) {
                    edit.apply(&mut file.durable);
                }
            }
            Ok(())
        })
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        self.atomically(|state| {
            state.require_directory(Some(path))?;
            if state.ignored != Ignored::DirectorySyncs {
                let is_inside = |naming: &mut Naming| naming[0].0.parent() == Some(path);
                for naming in state.unsynced.extract_if(.., is_inside) {
                    rename(&mut state.durable, &naming);
                }
            }
            Ok(())
        })
    }
}
