//! The `HOLDFAST_*` variables of the environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;

use crate::general::Setting;
use crate::spelling;

pub(crate) const PREFIX: &str = "HOLDFAST_";
const FILE: &str = "CONFIG";
/// Only the command reads it, before there is a settings file to find.
const HOST_PID: &str = "HOST_PID";
/// Holdfast's own programs tell each other these.
const INTERNAL: &str = "INTERNAL_";

/// By their names without the prefix. One that is empty is unset.
pub(crate) struct Variables(BTreeMap<String, OsString>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownVariable {
    pub name: String,
    pub likely: Option<String>,
}

impl fmt::Display for UnknownVariable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is no setting, and is ignored", self.name)?;
        (self.likely.iter()).try_for_each(|likely| write!(f, ": did you mean {likely}?"))
    }
}

impl Variables {
    pub fn new(all: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let ours = all.into_iter().filter_map(|(name, value)| {
            let name = name.to_str()?.strip_prefix(PREFIX)?;
            (!value.is_empty()).then(|| (name.into(), value))
        });
        Self(ours.collect())
    }

    pub fn value_of(&self, setting: Setting) -> Option<&OsStr> {
        let value = self.0.get(&setting.key().to_ascii_uppercase())?;
        Some(value)
    }

    pub fn settings_file(&self) -> Option<PathBuf> {
        self.0.get(FILE).map(PathBuf::from)
    }

    pub fn unknown(&self) -> Vec<UnknownVariable> {
        let keys = Setting::ALL.map(|setting| setting.key().to_ascii_uppercase());
        let known = || keys.iter().map(String::as_str).chain([FILE, HOST_PID]);
        let is_unknown =
            |name: &&String| !name.starts_with(INTERNAL) && known().all(|one| one != *name);
        let unknown = self
            .0
            .keys()
            .filter(is_unknown)
            .map(|name| UnknownVariable {
                name: format!("{PREFIX}{name}"),
                likely: spelling::likely(name, known()).map(|one| format!("{PREFIX}{one}")),
            });
        unknown.collect()
    }
}
