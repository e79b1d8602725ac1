//! What a call takes from its surroundings: the operator's settings, and what a call of ours that it
//! runs beneath has told it.

use std::env;
use std::ops::Deref;

use crate::host::locks::Loan;

// Holdfast's own programs tell each other these. They are not for operators.

/// Has STATUS say whether an ADD would succeed now.
pub const DIAGNOSE: &str = "HOLDFAST_INTERNAL_DIAGNOSE";
pub(crate) const LOCK: &str = "HOLDFAST_INTERNAL_LOCK";
pub(crate) const REPAIRING: &str = "HOLDFAST_INTERNAL_REPAIRING";

#[derive(Clone)]
pub struct Settings {
    operators: settings::Settings,
    pub is_diagnosing: bool,
    /// The lock of a call of ours that this program runs beneath.
    pub(crate) loan: Option<Loan>,
    /// Whether that call is a repair.
    pub(crate) is_repairing: bool,
}

impl Settings {
    pub fn load(plugins: &'static [settings::Vocabulary]) -> Self {
        Self {
            operators: settings::Settings::load(plugins),
            is_diagnosing: env::var_os(DIAGNOSE).is_some(),
            loan: env::var(LOCK).ok().as_deref().and_then(Loan::parse),
            is_repairing: env::var_os(REPAIRING).is_some(),
        }
    }
}

impl Deref for Settings {
    type Target = settings::Settings;

    fn deref(&self) -> &settings::Settings {
        &self.operators
    }
}
