use crate::error::excerpt;
use crate::{Code, Result};

/// The pairs of `CNI_ARGS`.
#[derive(Clone, Debug, Default)]
pub struct Args(pub String);

impl Args {
    /// The last value given for `key`, unless that is empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        let mut pairs = self.0.rsplit(';').filter_map(|pair| pair.split_once('='));
        pairs
            .find(|&(name, _)| name == key)
            .map(|(_, value)| value)
            .filter(|value| !value.is_empty())
    }

    /// A value that `parse` must accept.
    pub fn parsed<T>(
        &self,
        key: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let refuse = |value: &str| {
            let value = excerpt(value);
            Code::INVALID_ENVIRONMENT.because(format_args!(
                "CNI_ARGS has {key}={value:?}: expected {expected}"
            ))
        };
        self.get(key)
            .map(|value| parse(value).ok_or_else(|| refuse(value)))
            .transpose()
    }

    /// Refuses keys that no plugin here reads, unless the caller said to ignore them.
    pub fn refuse_unknown(&self, also_known: &[String]) -> Result<()> {
        if self.parsed("IgnoreUnknown", "1, true, 0 or false", parse_boolean)? == Some(true) {
            return Ok(());
        }
        let is_known = |key: &str| {
            ["IgnoreUnknown", "IP", "MAC"].contains(&key)
                || also_known.iter().any(|known| known == key)
        };
        let mut pairs = self.0.split(';').filter(|pair| !pair.is_empty());
        match pairs.find(|pair| !pair.split_once('=').is_some_and(|(key, _)| is_known(key))) {
            Some(pair) => Err(Code::INVALID_ENVIRONMENT.because(format_args!(
                "CNI_ARGS has the unknown argument {:?}: remove it, or add IgnoreUnknown=1",
                excerpt(pair)
            ))),
            None => Ok(()),
        }
    }
}

pub(crate) fn parse_boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" => Some(true),
        "0" | "false" => Some(false),
        _ => None,
    }
}
