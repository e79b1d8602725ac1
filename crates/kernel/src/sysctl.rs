//! Network sysctls of the namespace that the thread is in.

use std::{fmt, fs};

use crate::{During, Family, Result};

/// A sysctl and the value that it should have.
pub struct Setting {
    path: String,
    value: &'static str,
}

impl Setting {
    pub fn forwarding(family: Family) -> Self {
        Self {
            path: family
                .pick("ipv4/ip_forward", "ipv6/conf/all/forwarding")
                .into(),
            value: "1",
        }
    }

    pub fn of_link(family: Family, link: &str, name: &str, on: bool) -> Self {
        let path = format!("{}/conf/{link}/{name}", family.pick("ipv4", "ipv6"));
        Self {
            path,
            value: if on { "1" } else { "0" },
        }
    }

    /// Whether it has its value. Some sysctls have more than one value for "on".
    pub fn holds(&self) -> Result<bool> {
        let value = fs::read_to_string(self.file()).during(|| format!("read {self}"))?;
        Ok((value.trim() == "0") == (self.value == "0"))
    }

    pub fn apply(&self) -> Result<()> {
        fs::write(self.file(), self.value).during(|| format!("set {self} to {}", self.value))
    }

    /// For a setting that traffic does not depend on: a kernel without IPv6
    /// lacks some, and a nested host may have them read-only.
    pub fn apply_if_possible(&self) -> Result<()> {
        self.apply().or_done(&[libc::ENOENT, libc::EROFS])
    }

    fn file(&self) -> String {
        format!("/proc/sys/net/{}", self.path)
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the sysctl net.{}", self.path.replace('/', "."))
    }
}
