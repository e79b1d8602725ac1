//! Telling one entry of a list from another.

use std::collections::BTreeMap;

use serde::ser::{Serialize, Serializer};
use serde_json::Value;

use crate::{Config, capabilities, digest};

/// Runtimes order an object's members as they please.
struct Sorted<'a>(&'a Value);

impl Serialize for Sorted<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Object(members) => sorted(members.iter()).serialize(serializer),
            Value::Array(items) => serializer.collect_seq(items.iter().map(Sorted)),
            plain => plain.serialize(serializer),
        }
    }
}

fn sorted<'a>(
    members: impl Iterator<Item = (&'a String, &'a Value)>,
) -> BTreeMap<&'a str, Sorted<'a>> {
    members
        .map(|(key, value)| (&**key, Sorted(value)))
        .collect()
}

impl Config {
    /// A digest of the plugin's entry as the list has it, without what a runtime adds to a call.
    pub fn entry_digest(&self) -> String {
        let mut entry = sorted(self.document.as_object().into_iter().flatten());
        for added in ["cniVersion", "name", "prevResult"] {
            entry.remove(added);
        }
        if !capabilities::declared(&self.root())
            .unwrap_or_default()
            .is_empty()
        {
            entry.remove("runtimeConfig");
        }
        // Text keys and JSON values always serialise.
        digest(serde_json::to_vec(&entry).unwrap_or_default(), 16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest_of(members: &str) -> String {
        let text = format!(r#"{{"name": "net", "cniVersion": "1.0.0", {members}}}"#);
        Config::parse(text.as_bytes()).unwrap().entry_digest()
    }

    #[test]
    fn only_the_lists_own_keys_tell_entries_apart() {
        let capable = r#""capabilities": {"mac": true}"#;
        assert_eq!(
            digest_of(&format!(r#"{capable}, "sysctl": {{"a": "1", "b": "2"}}"#)),
            digest_of(&format!(
                r#""sysctl": {{"b": "2", "a": "1"}}, "runtimeConfig": {{"mac": "1"}}, "prevResult": {{}}, {capable}"#
            ))
        );
        assert_ne!(
            digest_of(r#""runtimeConfig": {"mac": "1"}"#),
            digest_of(r#""runtimeConfig": {"mac": "2"}"#)
        );
    }
}
