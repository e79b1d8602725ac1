//! Small named notes about a lease directory, kept in `/run`.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use crate::Result;
use crate::error::best_effort;
use crate::host::notes;

/// Once `/run` has refused a write, the notes are kept in memory until the call ends.
pub(super) struct Index {
    directory: PathBuf,
    unwritten: RefCell<HashMap<String, String>>,
    is_writable: Cell<bool>,
    /// Whether the files are from before a [`Index::clear`] that could not remove them.
    is_outdated: bool,
}

impl Index {
    pub fn new(directory: PathBuf) -> Self {
        Self {
            directory,
            unwritten: RefCell::default(),
            is_writable: Cell::new(true),
            is_outdated: false,
        }
    }

    /// Empty if there is none.
    pub fn read(&self, name: &str) -> Result<String> {
        match self.unwritten.borrow().get(name) {
            Some(text) => Ok(text.clone()),
            None if self.is_outdated => Ok(String::new()),
            None => notes::read(&self.directory.join(name)),
        }
    }

    /// With `None`, removes the note.
    pub fn write(&self, name: &str, text: Option<&str>) {
        let path = self.directory.join(name);
        let write = || text.map_or_else(|| notes::remove(&path), |text| notes::write(&path, text));
        if !self.is_writable.get() || best_effort(write()).is_none() {
            self.is_writable.set(false);
            let mut unwritten = self.unwritten.borrow_mut();
            unwritten.insert(name.into(), text.unwrap_or_default().into());
        }
    }

    pub fn clear(&mut self) {
        self.unwritten.get_mut().clear();
        let removed = match self.directory.exists() {
            true => fs::remove_dir_all(&self.directory),
            false => Ok(()),
        };
        let made = removed.and_then(|()| fs::create_dir_all(&self.directory));
        let made = made.map_err(journal::Error::on("make the index", &self.directory));
        self.is_outdated = best_effort(made).is_none();
        self.is_writable.set(!self.is_outdated);
    }
}
