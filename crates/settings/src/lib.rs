//! What an operator has set, in the settings file and in `HOLDFAST_*` variables.
//!
//! Reading never fails. A bad setting counts as unset and becomes a [`Problem`], which fails new
//! ADDs and nothing else, so that no running container pays for it.

mod file;
mod general;
mod overrides;
mod spelling;
mod variables;

use std::env;
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cni::Code;
use model::BackendKind;

pub use general::{Chosen, REPAIR_VARIABLE};
pub use overrides::{Override, Overrides, Vocabulary};
pub use spelling::Misspelling;
pub use variables::UnknownVariable;

use crate::variables::Variables;

/// The first that exists is read. Talos allows no file outside `/var`.
const FILES: [&str; 2] = ["/etc/holdfast/config.toml", "/var/etc/holdfast/config.toml"];

#[derive(Clone)]
pub struct Settings {
    pub state_directory: PathBuf,
    /// Whether CHECK repairs, whoever calls it.
    pub repair: Option<bool>,
    pub backend: Option<BackendKind>,
    /// For every wait.
    pub timeout: Option<Duration>,
    /// Those of the above that are set.
    pub chosen: Vec<Chosen>,
    pub overrides: Overrides,
    pub file: PathBuf,
    pub has_file: bool,
    pub problems: Vec<Problem>,
    /// These fail nothing: other software may use the same prefix, as Kubernetes does for a service.
    pub unknown_variables: Vec<UnknownVariable>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Variable(String),
    Line(PathBuf, usize),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Variable(name) => f.write_str(name),
            Self::Line(path, line) => write!(f, "{}:{line}", path.display()),
        }
    }
}

/// A bad setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The one network that it is about, if there is one.
    pub network: Option<String>,
    /// It names the place and the remedy.
    pub error: cni::Error,
}

impl Problem {
    fn of_all(error: cni::Error) -> Self {
        Self {
            network: None,
            error,
        }
    }
}

impl Source {
    fn refuses(&self, reason: impl fmt::Display) -> cni::Error {
        match self {
            Self::Variable(_) => Code::INVALID_ENVIRONMENT.because(reason),
            Self::Line(..) => Code::INVALID_CONFIG.because(format_args!("{self}: {reason}")),
        }
    }
}

impl Settings {
    /// `plugins` are those whose keys the file may set.
    pub fn load(plugins: &'static [Vocabulary]) -> Self {
        Self::from_parts(env::vars_os(), file::read, plugins)
    }

    /// The same, from these variables and a function that returns a file's content, if it is there.
    pub fn from_parts(
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        read: impl Fn(&Path) -> cni::Result<Option<Vec<u8>>>,
        plugins: &'static [Vocabulary],
    ) -> Self {
        let variables = Variables::new(variables);
        let look_at = |path: PathBuf| (read(&path), path);
        let (content, path) = match variables.settings_file() {
            Some(named) => look_at(named),
            None => (FILES.into_iter().map(|path| look_at(path.into())))
                .find(|(content, _)| *content != Ok(None))
                .unwrap_or((Ok(None), FILES[0].into())),
        };
        let mut settings = Self {
            state_directory: "/var/lib/cni/holdfast".into(),
            repair: None,
            backend: None,
            timeout: None,
            chosen: Vec::new(),
            overrides: Overrides::new(plugins),
            has_file: content != Ok(None),
            file: path,
            problems: Vec::new(),
            unknown_variables: variables.unknown(),
        };
        let (entries, error) = match content {
            Ok(Some(bytes)) => file::parse(&settings.file, &bytes),
            other => (Vec::new(), other.err()),
        };
        settings.problems.extend(error.map(Problem::of_all));
        for entry in entries {
            let taken = match entry.keys.first() {
                Some(key) if key.eq_ignore_ascii_case(overrides::TABLE) => {
                    settings.overrides.take(entry)
                }
                _ => settings.take_entry(entry).map_err(Problem::of_all),
            };
            settings.problems.extend(taken.err());
        }
        settings.take_variables(&variables);
        settings
    }

    /// The first bad setting that bears on this network.
    pub fn problem_of(&self, network: &str) -> Option<&cni::Error> {
        let bears_on_it = |problem: &&Problem| {
            (problem.network.as_ref()).is_none_or(|name| name.eq_ignore_ascii_case(network))
        };
        let problem = self.problems.iter().find(bears_on_it)?;
        Some(&problem.error)
    }
}
