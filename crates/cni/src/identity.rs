use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha512};

/// It names a directory of leases.
pub(crate) const NETWORK_NAME_LIMIT: usize = 255;
pub(crate) const CONTAINER_ID_LIMIT: usize = 1024;

/// The first `digits` of the SHA-512 of `text` in hex, which is how the reference plugins make
/// names.
pub fn digest(text: impl AsRef<[u8]>, digits: usize) -> String {
    let nibbles = (Sha512::digest(text).into_iter()).flat_map(|byte| [byte >> 4, byte & 0xf]);
    let hex = nibbles.filter_map(|nibble| char::from_digit(nibble.into(), 16));
    hex.take(digits).collect()
}

/// Whether `text` is a container ID or network name as the specification has them.
pub(crate) fn is_name(text: &str, limit: usize) -> bool {
    text.len() <= limit
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

pub(crate) fn name_rule(limit: usize) -> String {
    format!("at most {limit} letters, digits, '_', '.' and '-', starting with a letter or digit")
}

/// A name that the kernel gives a link just as it is written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct LinkName(String);

impl LinkName {
    pub const RULE: &str =
        "an interface name of 1 to 15 bytes, without '/', ':', '%' or white space";

    pub fn new(name: &str) -> Option<Self> {
        // The kernel would fill in a '%d', and these two name sysctls that act on every link.
        let reserved = [".", "..", "all", "default"].contains(&name);
        let forbidden = |c: char| "/:%".contains(c) || c.is_whitespace() || c.is_control();
        ((1..=15).contains(&name.len()) && !reserved && !name.contains(forbidden))
            .then(|| Self(name.into()))
    }
}

impl TryFrom<String> for LinkName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        Self::new(&name).ok_or(Self::RULE)
    }
}

impl Deref for LinkName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for LinkName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One container's place on one network.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AttachmentId {
    pub network: String,
    pub container: String,
    /// Empty for the holder of a lease so old that it names no interface.
    pub ifname: String,
}

impl AttachmentId {
    /// `None` unless both names are well formed.
    pub fn new(network: &str, container: &str, ifname: &str) -> Option<Self> {
        let valid = is_name(container, CONTAINER_ID_LIMIT)
            && (ifname.is_empty() || LinkName::new(ifname).is_some());
        valid.then(|| Self {
            network: network.into(),
            container: container.into(),
            ifname: ifname.into(),
        })
    }

    pub fn key(&self) -> Key {
        thread_local! {
            /// A call asks for the same one dozens of times.
            static LAST: RefCell<Option<(AttachmentId, Key)>> = const { RefCell::new(None) };
        }
        LAST.with_borrow_mut(|last| {
            last.take_if(|(id, _)| id != self);
            let (_, key) = last.get_or_insert_with(|| (self.clone(), self.digested()));
            key.clone()
        })
    }

    fn digested(&self) -> Key {
        let Self {
            network,
            container,
            ifname,
        } = self;
        let whole = digest(
            format!("{network}/{container}/{ifname}"),
            Key::LENGTH - Key::REFERENCE_LENGTH,
        );
        Key(digest(format!("{network}{container}"), Key::REFERENCE_LENGTH) + &whole)
    }

    /// The same container, as the oldest leases name it.
    pub fn without_ifname(&self) -> Self {
        Self {
            ifname: String::new(),
            ..self.clone()
        }
    }
}

impl fmt::Display for AttachmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.network, self.container, self.ifname)
    }
}

/// An attachment's name in files, link names and rules: 32 hex digits.
///
/// The first 24 are those from which the reference plugins name a container's
/// chains, so the key alone leads to them. The rest tell interfaces apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(String);

impl Key {
    const LENGTH: usize = 32;
    const REFERENCE_LENGTH: usize = 24;

    pub fn parse(text: &str) -> Option<Self> {
        let is_hex = text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        (is_hex && text.len() == Self::LENGTH).then(|| Self(text.into()))
    }

    /// The part that all interfaces of one container on one network share.
    pub fn reference_digest(&self) -> &str {
        self.0.get(..Self::REFERENCE_LENGTH).unwrap_or_default()
    }
}

impl Deref for Key {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_starts_with_the_reference_digest() {
        let key = AttachmentId::new("net1", "c1", "eth0").unwrap().key();
        assert_eq!(key.reference_digest(), "c2d892b58e87e28a12fe6479");
        assert_ne!(key, AttachmentId::new("net1", "c1", "eth1").unwrap().key());
        assert_ne!(key, AttachmentId::new("net", "1c1", "eth0").unwrap().key());
    }
}
