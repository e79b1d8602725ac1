//! The ways in which hosts differ.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use super::Host;
use crate::Missing;
use crate::tools::{self, Package, Tool};

/// Which iptables the plain `iptables` on the host's `PATH` is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flavour {
    #[default]
    Nft,
    Legacy,
}

impl Flavour {
    pub const ALL: [Self; 2] = [Self::Nft, Self::Legacy];

    /// The word in `iptables-nft` and `iptables-legacy`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nft => "nft",
            Self::Legacy => "legacy",
        }
    }
}

/// Where the plugins put their rules. Only `Nftables` takes a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

impl Backend {
    pub const ALL: [Self; 3] = [Self::Nftables, Self::IptablesNft, Self::IptablesLegacy];
}

/// Whose `iptables` and `nft` a host has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Debian {
    /// iptables 1.8.7 and nft 0.9.8.
    V11,
    /// This machine's own, which on Debian 12 are iptables 1.8.9 and nft 1.0.6.
    V12,
    /// iptables 1.8.11 and nft 1.1.3.
    V13,
}

impl Debian {
    pub const ALL: [Self; 3] = [Self::V11, Self::V12, Self::V13];

    /// The first has iptables.
    pub(super) fn firewall(self) -> Result<Vec<Tool>, Missing> {
        let packages: &[Package] = match self {
            Self::V11 => &[tools::DEBIAN_11_FIREWALL],
            Self::V12 => &[tools::IPTABLES, tools::NFT],
            Self::V13 => &[tools::DEBIAN_13_FIREWALL],
        };
        packages.iter().map(Package::get).collect()
    }
}

/// `HOLDFAST_DEBIAN` runs any test with another release's programs.
impl Default for Debian {
    fn default() -> Self {
        match env::var("HOLDFAST_DEBIAN").unwrap_or_default().as_str() {
            "11" => Self::V11,
            "" | "12" => Self::V12,
            "13" => Self::V13,
            other => panic!("HOLDFAST_DEBIAN is {other:?}: expected 11, 12 or 13"),
        }
    }
}

/// Whose plugins a host starts with.
#[derive(Clone, Debug, Default)]
pub enum Plugins {
    #[default]
    Ours,
    Reference,
    None,
}

/// What is behind the host's `/var/lib`.
#[derive(Clone, Debug, Default)]
pub enum VarLib {
    #[default]
    Memory,
    /// A temporary directory under `target`, so that syncs reach a real disk.
    Disk,
    Directory(PathBuf),
}

#[derive(Clone, Debug, Default)]
pub struct HostOptions {
    pub(super) flavour: Flavour,
    pub(super) debian: Debian,
    pub(super) plugins: Plugins,
    pub(super) var_lib: VarLib,
    pub(super) env: Vec<(OsString, OsString)>,
}

impl HostOptions {
    pub fn flavour(self, flavour: Flavour) -> Self {
        Self { flavour, ..self }
    }

    pub fn debian(self, debian: Debian) -> Self {
        Self { debian, ..self }
    }

    pub fn plugins(self, plugins: Plugins) -> Self {
        Self { plugins, ..self }
    }

    pub fn var_lib(self, var_lib: VarLib) -> Self {
        Self { var_lib, ..self }
    }

    /// Adds to the environment of every program on the host.
    pub fn env(mut self, key: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((key.into(), value.into()));
        self
    }

    pub fn backend(self, backend: Backend) -> Self {
        match backend {
            Backend::Nftables => self.env("HOLDFAST_BACKEND", "nftables"),
            Backend::IptablesNft => self.flavour(Flavour::Nft),
            Backend::IptablesLegacy => self.flavour(Flavour::Legacy),
        }
    }

    pub fn start(self) -> Result<Host, Missing> {
        Host::start(self)
    }
}

/// Makes three tests, one for each [`Backend`], of each named `fn(Host)`.
#[macro_export]
macro_rules! on_each_backend {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::on_each_backend!(@one $test, nftables, Nftables);
            $crate::on_each_backend!(@one $test, iptables_nft, IptablesNft);
            $crate::on_each_backend!(@one $test, iptables_legacy, IptablesLegacy);
        }
    )+};
    (@one $test:ident, $name:ident, $backend:ident) => {
        #[test]
        fn $name() {
            let options = $crate::Host::options().backend($crate::Backend::$backend);
            super::$test($crate::need!(options.start()));
        }
    };
}
