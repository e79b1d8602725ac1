//! Reads JSON as Go does, since that is what configurations were written
//! against: keys match in any case, the last duplicate wins, unknown keys are
//! ignored, and `null` and `""` mean unset. Errors name the key and the value.

use std::borrow::Cow;
use std::fmt::Display;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnetwork::IpNetwork;
use kernel::Mac;
use serde_json::Value;

use crate::error::excerpt;
use crate::last_wins::LastWins;
use crate::{Code, Error, Result};

/// The most that a plugin reads from a runtime or a delegate.
pub const SIZE_LIMIT: usize = 16 << 20;

/// Parses a JSON object, nested at most 127 deep. `what` names it in errors.
pub fn parse(what: &str, bytes: &[u8]) -> Result<Value> {
    let refuse = |why: &dyn Display| Code::UNDECODABLE.because(format_args!("{what} {why}"));
    if bytes.len() > SIZE_LIMIT {
        return Err(refuse(&format_args!(
            "is larger than the limit of {} MiB",
            SIZE_LIMIT >> 20
        )));
    }
    match serde_json::from_str(&utf8(bytes).map_err(|why| refuse(&why))?) {
        Ok(LastWins(object @ Value::Object(_))) => Ok(object),
        Ok(LastWins(other)) => Err(refuse(&format_args!(
            "is {}: expected a JSON object",
            excerpt(&other.to_string())
        ))),
        Err(error) => Err(refuse(&format_args!("is not valid JSON: {error}"))),
    }
}

/// A file's text, without a byte-order mark. The error completes a sentence about the file.
pub fn utf8(bytes: &[u8]) -> std::result::Result<Cow<'_, str>, &'static str> {
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err("is UTF-16: save it as UTF-8");
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    Ok(String::from_utf8_lossy(bytes))
}

/// Sets `key` in an object, in place of any other spelling of it. `null` removes it.
pub fn set(object: &mut Value, key: &str, value: Value) {
    if let Value::Object(members) = object {
        members.retain(|name, _| !name.eq_ignore_ascii_case(key));
        if !value.is_null() {
            members.insert(key.into(), value);
        }
    }
}

/// A place in a document, which may hold nothing.
#[derive(Clone)]
pub struct Field<'a> {
    path: String,
    /// An error if the way here led through something other than an object.
    value: Result<Option<&'a Value>>,
}

impl<'a> Field<'a> {
    pub fn root(document: &'a Value) -> Self {
        Self::at(String::new(), Some(document))
    }

    fn at(path: String, value: Option<&'a Value>) -> Self {
        Self {
            path,
            value: Ok(value.filter(|value| !value.is_null() && value.as_str() != Some(""))),
        }
    }

    pub fn get(&self, key: &str) -> Self {
        let path = if self.path.is_empty() {
            key.into()
        } else {
            format!("{}.{key}", self.path)
        };
        match self.typed("an object", Value::as_object) {
            Ok(members) => {
                let mut matches = members
                    .into_iter()
                    .flatten()
                    .filter(|(name, _)| name.eq_ignore_ascii_case(key));
                Self::at(
                    path,
                    matches
                        .rfind(|(_, value)| !value.is_null())
                        .map(|(_, value)| value),
                )
            }
            Err(error) => Self {
                path,
                value: Err(error),
            },
        }
    }

    /// Whether this object has the key at all, even with `null`.
    pub fn has(&self, key: &str) -> bool {
        let members = self.raw().and_then(Value::as_object);
        members.is_some_and(|members| members.keys().any(|name| name.eq_ignore_ascii_case(key)))
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn raw(&self) -> Option<&'a Value> {
        self.value.as_ref().ok().copied().flatten()
    }

    pub fn is_set(&self) -> bool {
        self.raw().is_some()
    }

    /// An error that names this field, its value and what should be there.
    pub fn invalid(&self, expected: impl Display) -> Error {
        self.error(Code::INVALID_CONFIG, expected)
    }

    fn error(&self, code: Code, expected: impl Display) -> Error {
        let found = self
            .raw()
            .map_or("missing".into(), |value| excerpt(&value.to_string()));
        code.because(format_args!(
            "{} is {found}: expected {expected}",
            self.path
        ))
    }

    fn typed<T>(
        &self,
        expected: impl Display,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.value.clone()? else {
            return Ok(None);
        };
        read(value)
            .map(Some)
            .ok_or_else(|| self.error(Code::UNDECODABLE, expected))
    }

    pub fn boolean(&self) -> Result<Option<bool>> {
        self.typed("true or false", Value::as_bool)
    }

    /// A boolean that is false unless set.
    pub fn flag(&self) -> Result<bool> {
        Ok(self.boolean()?.unwrap_or_default())
    }

    pub fn text(&self) -> Result<Option<&'a str>> {
        self.typed("a string", Value::as_str)
    }

    pub fn integer<T>(&self, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        let expected = format_args!("a whole number from {} to {}", range.start(), range.end());
        let Some(number) = self.typed(expected, Value::as_i64)? else {
            return Ok(None);
        };
        let number = T::try_from(number)
            .ok()
            .filter(|number| range.contains(number));
        number.map(Some).ok_or_else(|| self.invalid(expected))
    }

    /// A number for which Go takes zero as unset.
    pub fn positive(&self) -> Result<Option<u32>> {
        Ok(self.integer(0..=u32::MAX)?.filter(|&number| number != 0))
    }

    /// A string that `parse` must accept.
    pub fn parsed<T>(
        &self,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let text = self.typed(expected, Value::as_str)?;
        text.map(|text| parse(text).ok_or_else(|| self.invalid(expected)))
            .transpose()
    }

    /// One of some words, in any case.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.text()? else {
            return Ok(None);
        };
        match choices
            .iter()
            .find(|(word, _)| word.eq_ignore_ascii_case(text))
        {
            Some(&(_, value)) => Ok(Some(value)),
            None => {
                let words: Vec<_> = choices.iter().map(|&(word, _)| word).collect();
                Err(self.invalid(format_args!("one of {}", words.join(", "))))
            }
        }
    }

    pub fn address(&self) -> Result<Option<IpAddr>> {
        self.parsed("an IP address", parse_address)
    }

    /// An address with a prefix length, which must be there.
    pub fn cidr(&self) -> Result<IpNetwork> {
        const EXPECTED: &str = "CIDR notation, such as 10.1.0.0/24";
        self.parsed(EXPECTED, parse_cidr)?
            .ok_or_else(|| self.invalid(EXPECTED))
    }

    pub fn mac(&self) -> Result<Option<Mac>> {
        self.parsed("a unicast MAC address", parse_mac)
    }

    /// Reads each item of a list; an unset list is empty.
    pub fn each<T>(&self, mut read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self
            .typed("a list", Value::as_array)?
            .into_iter()
            .flatten()
            .enumerate();
        items
            .map(|(index, item)| read(Self::at(format!("{}[{index}]", self.path), Some(item))))
            .collect()
    }

    /// The members of an object whose keys are data, and so match exactly.
    pub fn members(&self) -> Result<Vec<(&'a str, Self)>> {
        let members = self.typed("an object", Value::as_object)?;
        let member = |(key, value): (&'a String, _)| {
            let path = format!("{}[{:?}]", self.path, excerpt(key));
            (key.as_str(), Self::at(path, Some(value)))
        };
        Ok(members.into_iter().flatten().map(member).collect())
    }

    /// A list of strings, without the empty ones.
    pub fn texts(&self) -> Result<Vec<String>> {
        Ok(self
            .each(|item| item.text())?
            .into_iter()
            .flatten()
            .map(String::from)
            .collect())
    }
}

/// Go reads `::ffff:10.0.0.1` as IPv4.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    text.parse()
        .ok()
        .map(|address: IpAddr| address.to_canonical())
}

/// Stricter than `IpNetwork`'s own parser, which takes bare addresses, masks and signs.
pub fn parse_cidr(text: &str) -> Option<IpNetwork> {
    let (address, prefix) = text.split_once('/')?;
    let prefix = prefix.parse().ok().filter(|_| !prefix.starts_with('+'))?;
    IpNetwork::new(address.parse().ok()?, prefix).ok()
}

pub fn parse_mac(text: &str) -> Option<Mac> {
    text.parse().ok().filter(|mac: &Mac| mac.is_assignable())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_match_in_any_case_and_the_last_wins() {
        let document = parse(
            "it",
            "\u{feff}{\"mtu\":1,\r\n\"MTU\":2,\"Mtu\":null,\"ip\":\"\"}".as_bytes(),
        )
        .unwrap();
        let root = Field::root(&document);
        assert_eq!(root.get("mtu").positive(), Ok(Some(2)));
        assert_eq!(root.get("ip").address(), Ok(None));
    }

    #[test]
    fn an_error_names_the_path_and_the_value() {
        let document = parse("it", br#"{"a":{"b":[7,70000]},"c":3}"#).unwrap();
        let root = Field::root(&document);
        let error = root
            .get("a")
            .get("b")
            .each(|port| port.integer(1..=u16::MAX))
            .unwrap_err();
        assert_eq!(
            error.message,
            "a.b[1] is 70000: expected a whole number from 1 to 65535"
        );
        assert_eq!(
            root.get("c").get("d").flag().unwrap_err().message,
            "c is 3: expected an object"
        );
    }

    #[test]
    fn cidr_needs_a_plain_prefix_length() {
        for text in [
            "10.0.0.5",
            "10.0.0.0/255.0.0.0",
            "10.0.0.0/+24",
            "10.0.0.0/33",
            "10.0/8",
        ] {
            assert_eq!(parse_cidr(text), None, "{text}");
        }
        assert_eq!(parse_cidr("fd00::5/64").unwrap().to_string(), "fd00::5/64");
    }
}
