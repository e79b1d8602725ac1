use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An Ethernet address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// A random, locally administered unicast address.
    pub fn random() -> Self {
        // The standard library's seed never waits for entropy, which is scarce early in a boot.
        let [_, _, mut octets @ ..] = RandomState::new().hash_one(()).to_be_bytes();
        octets[0] = octets[0] & 0xfc | 0x02;
        Self(octets)
    }

    /// Whether a link may have this address: it is neither zero nor multicast.
    pub fn is_assignable(self) -> bool {
        self != Self::default() && self.0[0] & 1 == 0
    }
}

impl FromStr for Mac {
    type Err = &'static str;

    /// Reads the forms that Go does: `02:00:5e:10:00:01`, the same with dashes, and
    /// `0200.5e10.0001`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = [(':', 2), ('-', 2), ('.', 4)]
            .into_iter()
            .find(|&(mark, width)| text.split(mark).all(|group| group.len() == width))
            .map(|(mark, _)| text.replace(mark, ""))
            .filter(|digits| digits.len() == 12 && digits.bytes().all(|b| b.is_ascii_hexdigit()));
        let number = digits.and_then(|digits| u64::from_str_radix(&digits, 16).ok());
        let [_, _, octets @ ..] = number.ok_or("not a MAC address")?.to_be_bytes();
        Ok(Self(octets))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

impl TryFrom<String> for Mac {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_that_go_reads_is_read() {
        for text in ["02:00:5E:10:00:01", "02-00-5e-10-00-01", "0200.5e10.0001"] {
            assert_eq!(
                text.parse::<Mac>().unwrap().to_string(),
                "02:00:5e:10:00:01"
            );
        }
        for text in [
            "",
            "02:00:5e:10:00",
            "+2:00:5e:10:00:01",
            "02:00-5e:10:00:01",
            "é:é:é:é:é:é",
        ] {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }
}
