//! The iptables programs, and what can be learnt without running them.

use std::fmt;
use std::path::{Path, PathBuf};

use kernel::Family;

use super::Rule;
use crate::nft::{self, Client};
use crate::{Error, Flavour, Result, program};

impl Flavour {
    pub const BOTH: [Self; 2] = [Self::Nft, Self::Legacy];

    /// The flavour of the host's `iptables` command, if it has one.
    pub fn of_host() -> Result<Option<Self>> {
        program::find("iptables")
            .map(|path| Self::of_program(&path))
            .transpose()
    }

    /// The same, and fails unless that command works. A kernel may lack iptables-legacy's tables.
    pub fn in_working_order() -> Result<Self> {
        let path = program::find("iptables").ok_or(Error::NoProgram("iptables".into()))?;
        let flavour = Self::of_program(&path)?;
        if flavour == Self::Legacy && kernel::legacy_table(Family::V4, "nat")?.is_none() {
            program::run(&path, &["--wait", "-t", "nat", "-S", "OUTPUT"], "")?;
        }
        Ok(flavour)
    }

    fn of_program(path: &Path) -> Result<Self> {
        let file = path.canonicalize().unwrap_or_default();
        match file.file_name().and_then(|name| name.to_str()) {
            Some("xtables-nft-multi") => Ok(Self::Nft),
            Some("xtables-legacy-multi" | "xtables-multi") => Ok(Self::Legacy),
            _ if program::run(path, &["--version"], "")?.contains("nf_tables") => Ok(Self::Nft),
            _ => Ok(Self::Legacy),
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Nft => "nft",
            Self::Legacy => "legacy",
        }
    }
}

impl fmt::Display for Flavour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "iptables-{}", self.word())
    }
}

/// One of `iptables-nft`, `ip6tables-legacy` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tool {
    pub flavour: Flavour,
    pub family: Family,
}

impl Tool {
    pub fn all() -> impl Iterator<Item = Self> {
        Flavour::BOTH
            .into_iter()
            .flat_map(|flavour| Family::BOTH.map(|family| Self { flavour, family }))
    }

    fn stem(self) -> &'static str {
        self.family.pick("iptables", "ip6tables")
    }

    /// `job` is `save` or `restore`.
    pub fn program(self, job: &str) -> Result<PathBuf> {
        let plain = || program::find(&format!("{}-{job}", self.stem()));
        match program::find(&format!("{self}-{job}")) {
            Some(path) => Some(path),
            None if Flavour::of_host()? == Some(self.flavour) => plain(),
            None => None,
        }
        .ok_or_else(|| Error::NoProgram(format!("{self}-{job}")))
    }

    pub fn save(self, table: &str) -> Result<String> {
        let saved = self.run_save(table)?;
        self.require_table(table, &saved)?;
        Ok(saved)
    }

    pub(super) fn run_save(self, table: &str) -> Result<String> {
        program::run(&self.program("save")?, &["-t", table], "")
    }

    /// An exit status of 0 does not prove that the table was listed.
    pub(super) fn require_table(self, table: &str, saved: &str) -> Result<()> {
        let has_line = |wanted: &str| saved.lines().any(|line| line == wanted);
        if has_line(&format!("*{table}")) && has_line("COMMIT") {
            return Ok(());
        }
        Err(Error::Program {
            program: self.program("save")?.display().to_string(),
            message: format!(
                "it did not list the {table} table, and printed {:?}: run it by hand to see why",
                saved.chars().take(200).collect::<String>()
            ),
        })
    }

    pub fn restore(self, table: &str, lines: impl IntoIterator<Item = String>) -> Result<()> {
        let lines: String = lines.into_iter().map(|line| line + "\n").collect();
        let script = format!("*{table}\n{lines}COMMIT\n");
        // Without a number, --wait has no limit of its own, and ours applies.
        program::run(&self.program("restore")?, &["--noflush", "--wait"], &script).map(drop)
    }

    /// Whether iptables itself finds all of these rules. It changes nothing.
    pub(crate) fn has_all(self, table: &str, rules: &[&Rule]) -> Result<bool> {
        let check = |rule: &&Rule| format!("-C {} {}", rule.chain, rule.specification());
        match self.restore(table, rules.iter().map(check)) {
            Ok(()) => Ok(true),
            // If it failed for another reason, adding the rules again will say which.
            Err(Error::Program { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Where iptables-nft keeps a table.
    pub fn nft_table(self, table: &'static str) -> nft::Table {
        nft::Table::Ip(self.family, table)
    }

    /// Whether the FORWARD chain has a rule or drops by default.
    pub fn filters_forwarding(self, nft: Client) -> Result<bool> {
        let filter = self.nft_table("filter");
        Ok(match self.flavour {
            Flavour::Nft => {
                let head = nft.chain(filter, "FORWARD")?;
                head.is_some_and(|head| head.drops_by_default || head.uses > 0)
            }
            Flavour::Legacy => kernel::legacy_table(self.family, "filter")?
                .is_some_and(|table| table.filters_forwarding(self.family)),
        })
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.stem(), self.flavour.word())
    }
}
