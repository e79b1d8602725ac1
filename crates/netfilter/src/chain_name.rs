use std::ops::Deref;

use serde::{Deserialize, Serialize};

/// The chain in which the reference plugins admit containers.
pub(crate) const FORWARD: &str = "CNI-FORWARD";

/// A name that iptables takes for a user's chain, and for nothing else.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ChainName(String);

impl ChainName {
    pub const RULE: &str =
        "an iptables chain name of at most 28 characters, without spaces or quotes";

    pub fn new(name: &str) -> Option<Self> {
        let taken = [
            "ACCEPT",
            "DROP",
            "QUEUE",
            "RETURN",
            "INPUT",
            "FORWARD",
            "OUTPUT",
            "PREROUTING",
            "POSTROUTING",
            FORWARD,
        ];
        let plain = name
            .chars()
            .all(|c| c.is_ascii_graphic() && !"\"'\\".contains(c));
        (plain
            && (1..=28).contains(&name.len())
            && !name.starts_with(['-', '!'])
            && !taken.contains(&name))
        .then(|| Self(name.into()))
    }

    /// The operator's chain, unless the configuration names another.
    pub fn default_admin() -> Self {
        Self("CNI-ADMIN".into())
    }
}

impl TryFrom<String> for ChainName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        Self::new(&name).ok_or(Self::RULE)
    }
}

impl Deref for ChainName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}
