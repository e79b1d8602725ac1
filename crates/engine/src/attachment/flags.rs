//! Notes about one attachment, in `/run`.

use std::path::PathBuf;

use cni::Key;

use crate::Result;
use crate::error::best_effort;
use crate::host::notes;

/// A fact about an attachment that lasts until it is cleared or the host reboots.
///
/// A flag only matters if a call is cut short, so a full `/run` is no reason to fail one.
#[derive(Clone, Copy)]
pub enum Flag {
    /// A DEL has begun, so repair must not put anything back.
    Deleted,
    /// Its UDP ports have changed, and their flows have not been cleared yet.
    StaleFlows,
    /// Its masquerade is being restored, and the flows that began without have not been cleared yet.
    Unmasqueraded,
    /// Its adoption has begun, so its journal may be there before its tags and owner markers.
    Adopting,
    /// With the cookie of the namespace in which Nomad's CHECK has failed.
    FailedCheck,
}

impl Flag {
    fn prefix(self) -> &'static str {
        match self {
            Self::Deleted => "deleted-",
            Self::StaleFlows => "flows-",
            Self::Unmasqueraded => "unmasqueraded-",
            Self::Adopting => "adopting-",
            Self::FailedCheck => "failed-",
        }
    }

    fn path(self, key: &Key) -> PathBuf {
        notes::run_directory().join(format!("{}{key}", self.prefix()))
    }

    pub fn is_set(self, key: &Key) -> bool {
        self.path(key).exists()
    }

    pub fn set(self, key: &Key) {
        self.set_to(key, "");
    }

    pub fn set_to(self, key: &Key, value: &str) {
        best_effort(notes::write(&self.path(key), value));
    }

    /// Empty if it is not set.
    pub fn value(self, key: &Key) -> Result<String> {
        notes::read(&self.path(key))
    }

    pub fn clear(self, key: &Key) {
        best_effort(notes::remove(&self.path(key)));
    }

    /// Every flag that is set.
    pub fn all() -> Result<Vec<(Self, Key)>> {
        let parse = |name: &String| {
            let mut flags = [
                Self::Deleted,
                Self::StaleFlows,
                Self::Unmasqueraded,
                Self::Adopting,
                Self::FailedCheck,
            ]
            .into_iter();
            flags.find_map(|flag| Some((flag, Key::parse(name.strip_prefix(flag.prefix())?)?)))
        };
        Ok(notes::list(notes::run_directory())?
            .iter()
            .filter_map(parse)
            .collect())
    }
}
