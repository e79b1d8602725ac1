use std::fmt;

use crate::json::Field;
use crate::{Code, Result};

/// A version of the specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u8, u8, u8);

impl Version {
    pub const OLDEST: Self = Self(0, 1, 0);
    /// Results list interfaces and any number of addresses.
    pub const LISTS: Self = Self(0, 3, 0);
    /// CHECK exists, and DEL gets `prevResult`.
    pub const CHECK: Self = Self(0, 4, 0);
    /// Addresses no longer state their family.
    pub const STABLE: Self = Self(1, 0, 0);
    /// GC and STATUS exist.
    pub const NEWEST: Self = Self(1, 1, 0);

    const ALL: [Self; 7] = [
        Self::OLDEST,
        Self(0, 2, 0),
        Self::LISTS,
        Self(0, 3, 1),
        Self::CHECK,
        Self::STABLE,
        Self::NEWEST,
    ];

    pub(crate) fn supported() -> [String; 7] {
        Self::ALL.map(|version| version.to_string())
    }

    /// The `cniVersion` of a configuration. Without one it is 0.1.0.
    pub fn of(config: &Field) -> Result<Self> {
        let field = config.get("cniVersion");
        let Some(text) = field.text()? else {
            return Ok(Self::OLDEST);
        };
        Self::ALL
            .into_iter()
            .find(|version| version.to_string() == text)
            .ok_or_else(|| {
                let problem =
                    field.invalid(format_args!("one of {}", Self::supported().join(", ")));
                Code::INCOMPATIBLE_VERSION
                    .because(format_args!("incompatible CNI versions: {problem}"))
            })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}
