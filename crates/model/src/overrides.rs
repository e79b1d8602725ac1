//! Values that a later plugin puts in place of those that the container has.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;
use std::path::PathBuf;

use kernel::sysctl::Reading;
use kernel::{Link, Mac};

use crate::{Mode, Problem};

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

impl Overrides {
    pub(crate) fn link_problems(&self, link: &Link, mode: Mode) -> Vec<Problem> {
        let backup = (mode == Mode::Add).then_some(Problem::BackupDue);
        let differing = self.settings.iter().filter_map(|&wanted| {
            let actual = wanted.on(link);
            (actual != wanted).then_some(Problem::Setting { actual, wanted })
        });
        backup.into_iter().chain(differing).collect()
    }

    /// Writing one may change others, and may act although its value stays. So where any has to be
    /// written, those after it are too.
    pub(crate) fn sysctl_problems(
        &self,
        readings: &BTreeMap<String, Reading>,
        mode: Mode,
    ) -> Vec<Problem> {
        let mut problems = Vec::new();
        for wanted in &self.sysctls {
            let differs = |actual| Problem::Sysctl {
                wanted: wanted.clone(),
                actual,
            };
            let is_due = mode == Mode::Add || (mode == Mode::Repair && !problems.is_empty());
            problems.extend(match readings.get(&wanted.path) {
                None => None,
                Some(Reading::Absent) => Some(differs(None)),
                Some(Reading::Value(actual)) if !wanted.is_met_by(actual) => {
                    Some(differs(Some(actual.clone())))
                }
                Some(_) => is_due.then(|| Problem::SysctlDue(wanted.clone())),
            });
        }
        problems
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sysctl(path: &str, value: &str) -> Sysctl {
        Sysctl {
            path: path.into(),
            value: value.into(),
            replaced: None,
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

    #[test]
    fn a_repair_writes_again_what_an_earlier_write_may_have_undone() {
        let [first, all, own] = ["first", "all", "own"].map(|path| sysctl(path, "1"));
        let overrides = Overrides {
            sysctls: vec![first, all.clone(), own.clone()],
            ..Overrides::default()
        };
        let readings = [("first", "1"), ("all", "0"), ("own", "1")]
            .map(|(path, value)| (path.into(), Reading::Value(value.into())));
        let problems = |mode| overrides.sysctl_problems(&readings.clone().into(), mode);
        let differs = Problem::Sysctl {
            wanted: all,
            actual: Some("0".into()),
        };
        assert_eq!(problems(Mode::Check), std::slice::from_ref(&differs));
        assert_eq!(problems(Mode::Repair), [differs, Problem::SysctlDue(own)]);
        assert_eq!(problems(Mode::Add).len(), 3);
    }
}
