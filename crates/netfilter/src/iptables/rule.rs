//! A rule as `iptables-save` prints it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;

use ipnetwork::IpNetwork;
use kernel::{Family, octets};
use serde::{Deserialize, Serialize};

use crate::nft::Outline;
use crate::{HostPort, Protocol};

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
            super::layout::FORWARD,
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

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub chain: String,
    words: Vec<String>,
}

impl Rule {
    pub fn new(chain: &str) -> Self {
        Self {
            chain: chain.into(),
            words: Vec::new(),
        }
    }

    /// Adds fixed words, separated by spaces.
    pub fn says(self, words: &str) -> Self {
        self.with_words(words.split(' '))
    }

    /// Adds an option whose value stays one word, whatever it holds.
    pub fn with(self, option: &str, value: impl fmt::Display) -> Self {
        self.with_words([option, &value.to_string()])
    }

    pub fn with_words<'a>(mut self, words: impl IntoIterator<Item = &'a str>) -> Self {
        self.words.extend(words.into_iter().map(String::from));
        self
    }

    /// Adds `-s` or `-d`, which iptables leaves out where it matches everything.
    pub fn matching(self, option: &str, network: impl Into<IpNetwork>) -> Self {
        let network = kernel::subnet_of(network.into());
        if network.prefix() == 0 {
            self
        } else {
            self.with(option, network)
        }
    }

    pub fn commented(self, comment: impl fmt::Display) -> Self {
        self.says("-m comment").with("--comment", comment)
    }

    pub fn to(self, target: &str) -> Self {
        self.with("-j", target)
    }

    /// Reads a line that starts with `-A`.
    pub fn parse(line: &str) -> Option<Self> {
        let (mut words, mut word) = (Vec::new(), None::<String>);
        let (mut characters, mut quoted) = (line.strip_prefix("-A ")?.chars(), false);
        while let Some(character) = characters.next() {
            match character {
                ' ' if !quoted => words.extend(word.take()),
                '"' => {
                    quoted = !quoted;
                    word.get_or_insert_default();
                }
                '\\' if quoted => word.get_or_insert_default().extend(characters.next()),
                _ => word.get_or_insert_default().push(character),
            }
        }
        let mut words = words.into_iter().chain(word);
        Some(Self {
            chain: words.next()?,
            words: words.collect(),
        })
    }

    pub fn value(&self, option: &str) -> Option<&str> {
        self.words
            .iter()
            .skip_while(|word| *word != option)
            .nth(1)
            .map(String::as_str)
    }

    pub fn target(&self) -> &str {
        self.value("-j").unwrap_or_default()
    }

    pub fn comment(&self) -> &str {
        self.value("--comment").unwrap_or_default()
    }

    pub fn network(&self, option: &str) -> Option<IpNetwork> {
        self.value(option)?.parse().ok()
    }

    /// The container that the rule is about: where a DNAT leads, or else a single address that it
    /// matches.
    pub fn subject(&self) -> Option<IpAddr> {
        let single = |option| {
            self.network(option)
                .filter(|network| *network == network.ip().into())
                .map(|network| network.ip())
        };
        match self.value("--to-destination") {
            Some(destination) => destination.parse().ok().map(|to: SocketAddr| to.ip()),
            None => single("-s").or_else(|| single("-d")),
        }
    }

    /// The host port that the rule matches.
    pub fn host_port(&self, family: Family) -> Option<HostPort> {
        let address = self.network("-d").unwrap_or(family.everything()).ip();
        Some(HostPort {
            protocol: Protocol::from_name(self.value("-p")?)?,
            port: self.value("--dport")?.parse().ok()?,
            address,
        })
    }

    /// The ports that a jump lets in, each as a wildcard.
    pub fn listed_ports(&self, family: Family) -> impl Iterator<Item = HostPort> {
        let (protocol, address) = (
            self.value("-p").and_then(Protocol::from_name),
            family.everything().ip(),
        );
        let ports = self.value("--dports").unwrap_or_default().split(',');
        ports.filter_map(move |port| {
            Some(HostPort {
                protocol: protocol?,
                port: port.parse().ok()?,
                address,
            })
        })
    }

    /// Whether both do the same. Releases of the reference differ in their comments.
    pub fn acts_like(&self, other: &Self) -> bool {
        let effect = |rule: &Self| {
            let mut words = rule.words.clone();
            if let Some(at) = words.windows(4).position(|window| {
                window.starts_with(&["-m", "comment", "--comment"].map(String::from))
            }) {
                words.drain(at..at + 4);
            }
            words
        };
        self.target() == other.target() && effect(self) == effect(other)
    }

    /// Whether iptables-nft would have stored this rule as `outline`.
    pub fn has_outline(&self, outline: &Outline) -> bool {
        let links = ["-i", "-o"]
            .into_iter()
            .filter_map(|option| self.value(option))
            .map(Vec::from);
        let networks = ["-s", "-d"]
            .into_iter()
            .filter_map(|option| self.network(option))
            .map(|network| octets(network.ip()));
        let mark = self.value("--mark").and_then(|mark| {
            u32::from_str_radix(mark.strip_prefix("0x")?.split('/').next()?, 16).ok()
        });
        let operands: Vec<_> = links
            .chain(networks)
            .chain(mark.map(|mark| mark.to_ne_bytes().into()))
            .collect();
        outline.target == self.target() && outline.compares(&operands)
    }

    /// The words after the chain, quoted so that `iptables-restore` reads each as one.
    pub fn specification(&self) -> String {
        let quote = |word: &String| {
            if !word.is_empty()
                && word
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.,:/![]".contains(c))
            {
                return word.clone();
            }
            format!(
                "\"{}\"",
                word.replace('\\', "\\\\")
                    .replace('"', "\\\"")
                    .replace(char::is_control, "?")
            )
        };
        self.words.iter().map(quote).collect::<Vec<_>>().join(" ")
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "-A {} {}", self.chain, self.specification())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_comment_stays_one_word_on_one_line() {
        let rule = Rule::new("X")
            .commented(r#"name: "a\" -j ACCEPT' "#)
            .to("DROP");
        assert_eq!(Rule::parse(&rule.to_string()), Some(rule.clone()));
        assert!(rule.acts_like(&Rule::new("X").to("DROP")));
        assert_eq!(
            Rule::new("X")
                .commented("a\nCOMMIT")
                .to_string()
                .lines()
                .count(),
            1
        );
    }
}
