//! The `HOLDFAST_*` variables. They exist because Nomad's built-in list cannot be edited.
//!
//! A bad value fails ADD. To everything else it is unset, so that no running container pays for it.

use std::env;
use std::path::{self, PathBuf};

use cni::Code;
use model::BackendKind;

use crate::locks::Loan;

pub(crate) const REPAIR: &str = "HOLDFAST_REPAIR";

// Holdfast's own programs tell each other these. They are not for operators.

/// Has STATUS say whether an ADD would succeed now.
pub const DIAGNOSE: &str = "HOLDFAST_INTERNAL_DIAGNOSE";
pub(crate) const LOCK: &str = "HOLDFAST_INTERNAL_LOCK";
pub(crate) const REPAIRING: &str = "HOLDFAST_INTERNAL_REPAIRING";

#[derive(Clone)]
pub struct Settings {
    pub(crate) state_directory: PathBuf,
    /// Whether CHECK repairs, whoever calls it.
    pub(crate) repair: Option<bool>,
    pub(crate) backend: Option<BackendKind>,
    /// What is wrong with the first bad value.
    pub(crate) problem: Option<cni::Error>,
    pub(crate) is_diagnosing: bool,
    /// The lock of a call of ours that this program runs beneath.
    pub(crate) loan: Option<Loan>,
    /// Whether that call is a repair.
    pub(crate) is_repairing: bool,
}

impl Settings {
    pub fn from_environment() -> Self {
        let timeout = deadline::configured()
            .map_err(|value| refuse(deadline::VARIABLE, &value, "whole seconds, from 1 to 65535"));
        let repair = choice(REPAIR, &[("always", true), ("never", false)]);
        let backend = choice("HOLDFAST_BACKEND", &BackendKind::NAMES);
        let directory = env::var_os("HOLDFAST_STATE_DIR").and_then(|one| path::absolute(one).ok());
        Self {
            state_directory: directory.unwrap_or("/var/lib/cni/holdfast".into()),
            repair: repair.clone().unwrap_or_default(),
            backend: backend.clone().unwrap_or_default(),
            problem: timeout.and(repair).and(backend).err(),
            is_diagnosing: env::var_os(DIAGNOSE).is_some(),
            loan: env::var(LOCK).ok().as_deref().and_then(Loan::parse),
            is_repairing: env::var_os(REPAIRING).is_some(),
        }
    }
}

fn choice<T: Copy>(name: &str, choices: &[(&str, T)]) -> cni::Result<Option<T>> {
    let value = env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy().to_ascii_lowercase();
    match choices.iter().find(|(word, _)| *word == value) {
        Some(&(_, chosen)) => Ok(Some(chosen)),
        None if value.is_empty() => Ok(None),
        None => {
            let words: Vec<_> = choices.iter().map(|&(word, _)| word).collect();
            Err(refuse(name, &value, &words.join(" or ")))
        }
    }
}

fn refuse(name: &str, value: &str, expected: &str) -> cni::Error {
    Code::INVALID_ENVIRONMENT.because(format_args!("{name} is {value:?}: expected {expected}"))
}
