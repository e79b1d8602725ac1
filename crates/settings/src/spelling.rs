//! Which key was meant.

use std::fmt;

use serde_json::Value;

/// A key that nothing reads, and the one that it is close to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Misspelling {
    /// With those of the objects around it, as in `ipam.subnett`.
    pub key: String,
    pub likely: &'static str,
}

impl fmt::Display for Misspelling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is no key: did you mean {}?", self.key, self.likely)
    }
}

/// The closest of `known`, if it is within a slip or two.
pub(crate) fn likely<'k>(word: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    let letters = |word: &str| word.to_ascii_lowercase().replace(['_', '-'], "");
    let word = letters(word);
    let close = known.into_iter().filter_map(|key| {
        let candidate = letters(key);
        let allowed = if candidate.len() < 6 { 1 } else { 2 };
        if word.len().abs_diff(candidate.len()) > allowed {
            return None;
        }
        let distance = strsim::osa_distance(&word, &candidate);
        (distance <= allowed).then_some((distance, key))
    });
    close
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, key)| key)
}

/// The keys of one object. `paths` are dotted, as in `ranges.subnet`, and lead through lists.
pub(crate) fn keys_in(paths: &[&'static str]) -> impl Iterator<Item = &'static str> {
    paths.iter().filter_map(|path| path.split('.').next())
}

/// The keys in `value`, at any depth, that are close to one of `paths` and are none of them.
pub(crate) fn misspellings(value: &Value, paths: &[&'static str]) -> Vec<Misspelling> {
    let members = match value {
        Value::Object(members) => members,
        Value::Array(items) => {
            return (items.iter().flat_map(|item| misspellings(item, paths))).collect();
        }
        _ => return Vec::new(),
    };
    let mut found = Vec::new();
    for (key, value) in members {
        if keys_in(paths).any(|known| known.eq_ignore_ascii_case(key)) {
            let below = paths.iter().filter_map(|path| {
                let (head, rest) = path.split_once('.')?;
                head.eq_ignore_ascii_case(key).then_some(rest)
            });
            let inner = misspellings(value, &Vec::from_iter(below));
            found.extend(inner.into_iter().map(|one| one.inside(key)));
        } else if let Some(likely) = likely(key, keys_in(paths)) {
            let key = key.clone();
            found.push(Misspelling { key, likely });
        }
    }
    found
}

impl Misspelling {
    pub(crate) fn inside(self, object: &str) -> Self {
        Self {
            key: format!("{object}.{}", self.key),
            ..self
        }
    }
}
