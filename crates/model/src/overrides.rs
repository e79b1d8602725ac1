//! Values that a later plugin puts in place of those that the container has.

use std::collections::BTreeSet;
use std::mem::discriminant;
use std::path::PathBuf;

use kernel::{Link, Mac};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    /// Of the container's interface.
    pub settings: Vec<LinkSetting>,
    /// What it had in their place. DEL puts these back.
    pub replaced: Vec<LinkSetting>,
    /// Where the reference plugins keep the replaced settings.
    pub backup_directory: PathBuf,
    /// In the order in which they are written.
    pub sysctls: Vec<Sysctl>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkSetting {
    Mac(Mac),
    Promiscuous(bool),
    Mtu(u32),
    AllMulticast(bool),
    QueueLength(u32),
}

/// A sysctl of the container's network namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct Sysctl {
    /// Below `/proc/sys/net`.
    pub path: String,
    pub value: String,
    /// `None` if it can only be written.
    pub replaced: Option<String>,
    /// What the kernel has made of the value, if that is something else, as when it rounds.
    pub kept_as: Option<String>,
}

impl LinkSetting {
    /// The same setting, as `link` has it.
    pub fn on(self, link: &Link) -> Self {
        match self {
            Self::Mac(_) => Self::Mac(link.mac),
            Self::Promiscuous(_) => Self::Promiscuous(link.promiscuous),
            Self::Mtu(_) => Self::Mtu(link.mtu),
            Self::AllMulticast(_) => Self::AllMulticast(link.all_multicast),
            Self::QueueLength(_) => Self::QueueLength(link.queue_length),
        }
    }

    /// The value that `settings` have for the same setting.
    pub fn among(self, settings: &[Self]) -> Option<Self> {
        let mut all = settings.iter().copied();
        all.find(|other| discriminant(other) == discriminant(&self))
    }
}

impl Sysctl {
    /// Whether the kernel's spelling, `actual`, says the same as the value.
    pub fn is_met_by(&self, actual: &str) -> bool {
        let (wanted, mut words) = (&self.value, actual.split_whitespace());
        let is_same = |one: &str, other: &str| {
            one == other || number(one).is_some_and(|value| Some(value) == number(other))
        };
        // Some take several numbers, and keep those that a write leaves out.
        let mut wanted_words = wanted.split_whitespace();
        wanted_words.all(|one| words.next().is_some_and(|other| is_same(one, other)))
            || ports(wanted).is_some_and(|wanted| Some(wanted) == ports(actual))
            || self.kept_as.as_deref() == Some(actual)
    }

    fn acts_on_every_link(&self) -> bool {
        let path = &self.path;
        path == "ipv4/ip_forward" || path.contains("/all/") || path.contains("/default/")
    }
}

impl Overrides {
    /// Takes in those of a later entry of the list.
    pub fn add(&mut self, later: Self) {
        for setting in later.settings {
            self.settings.retain(|one| one.among(&[setting]).is_none());
            self.settings.push(setting);
        }
        for original in later.replaced {
            if original.among(&self.replaced).is_none() {
                self.replaced.push(original);
            }
        }
        for sysctl in later.sysctls {
            match self.sysctls.iter_mut().find(|one| one.path == sysctl.path) {
                Some(earlier) => {
                    *earlier = Sysctl {
                        replaced: earlier.replaced.take(),
                        ..sysctl
                    }
                }
                None => self.sysctls.push(sysctl),
            }
        }
        // Otherwise they would undo what is set for one link.
        self.sysctls.sort_by_key(|one| !one.acts_on_every_link());
    }
}

/// As the kernel reads one: in hex after `0x`, and in octal after `0`.
fn number(word: &str) -> Option<i64> {
    match (word.strip_prefix("0x"), word.starts_with('0')) {
        (Some(digits), _) => i64::from_str_radix(digits, 16).ok(),
        (None, true) => i64::from_str_radix(word, 8).ok(),
        (None, false) => word.parse().ok(),
    }
}

/// A list such as `80,443,1000-1100`, which the kernel sorts and merges.
fn ports(list: &str) -> Option<BTreeSet<u16>> {
    let mut ports = BTreeSet::new();
    for span in list.trim().split(',') {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        ports.extend(first.parse::<u16>().ok()?..=last.parse().ok()?);
    }
    Some(ports)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn sysctl(path: &str, value: &str) -> Sysctl {
        Sysctl {
            path: path.into(),
            value: value.into(),
            replaced: None,
            kept_as: None,
        }
    }

    #[test]
    fn a_value_holds_however_the_kernel_spells_it() {
        for (wanted, actual) in [
            ("1024 65000", "1024\t65000"),
            ("4096", "4096\t131072\t6291456"),
            ("0x403", "1027"),
            ("443,80,81,82", "80-82,443"),
            ("bbr", "bbr"),
        ] {
            assert!(sysctl("", wanted).is_met_by(actual), "{wanted}");
        }
        for (wanted, actual) in [("1", "0"), ("1 2", "1"), ("80,81", "80"), ("bbr", "cubic")] {
            assert!(!sysctl("", wanted).is_met_by(actual), "{wanted}");
        }
    }
}
