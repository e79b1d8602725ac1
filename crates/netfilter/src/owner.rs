//! Whose a rule is. The kernel holds the answer, so it outlasts a lost journal.

use std::fmt;
use std::net::IpAddr;

use cni::{AttachmentId, Key, digest};

/// The kinds of rule that an attachment can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Purpose {
    Ports,
    Forward,
    Masquerade,
    SourceFilter,
}

impl Purpose {
    pub const ALL: [Self; 4] = [
        Self::Ports,
        Self::Forward,
        Self::Masquerade,
        Self::SourceFilter,
    ];

    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Ports => "ports",
            Self::Forward => "forward",
            Self::Masquerade => "masq",
            Self::SourceFilter => "spoof",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Owner {
    pub key: Key,
    /// Unknown for an attachment of which only rules are left.
    pub id: Option<AttachmentId>,
    /// The caller's note of when and where the owner lived. One word.
    pub origin: String,
    /// Addresses known to be the owner's, which lead to rules that name nobody.
    pub addresses: Vec<IpAddr>,
}

impl Owner {
    /// The comment on an element: the key, then as much of the name as `nft -f` would load again.
    pub(crate) fn comment(&self) -> String {
        const LONGEST: usize = 127;
        let name = self
            .id
            .as_ref()
            .map(AttachmentId::to_string)
            .unwrap_or_default();
        let plain = |c: char| {
            if c.is_ascii_alphanumeric() || "/_.-".contains(c) {
                c
            } else {
                '?'
            }
        };
        self.key
            .chars()
            .chain([' '])
            .chain(name.chars().map(plain))
            .take(LONGEST)
            .collect()
    }

    pub(crate) fn named_in(comment: &str) -> Option<Key> {
        Key::parse(comment.split(' ').next()?)
    }

    pub(crate) fn marker(&self, purpose: Purpose) -> OwnerMarker {
        let network = self.id.as_ref().map_or("", |id| &id.network);
        OwnerMarker {
            purpose,
            key: self.key.clone(),
            network: OwnerMarker::tag(network),
            origin: self.origin.clone(),
        }
    }
}

/// Says that an owner has rules of one purpose in one table. It is made and
/// removed with them, so where there is no marker there is nothing to look for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OwnerMarker {
    pub purpose: Purpose,
    pub key: Key,
    network: String,
    pub origin: String,
}

impl OwnerMarker {
    fn tag(network: &str) -> String {
        digest(network, 8)
    }

    pub fn is_on(&self, network: &str) -> bool {
        self.network == Self::tag(network)
    }

    pub(crate) fn parse(comment: &str) -> Option<Self> {
        let mut words = comment.split(' ');
        let (key, word) = (Key::parse(words.next()?)?, words.next()?);
        let purpose = Purpose::ALL
            .into_iter()
            .find(|purpose| purpose.word() == word)?;
        Some(Self {
            purpose,
            key,
            network: words.next()?.into(),
            origin: words.next()?.into(),
        })
    }
}

impl fmt::Display for OwnerMarker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {} {} {}",
            self.key,
            self.purpose.word(),
            self.network,
            self.origin
        )
    }
}
