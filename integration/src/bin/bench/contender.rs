//! Who is measured.

use std::path::Path;
use std::{env, fmt};

use anyhow::Result;
use holdfast_integration::{Host, Plugins, VarLib, product};

use crate::netavark;
use crate::stage::Stage;

const BASELINE: &str = "HOLDFAST_BASELINE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Holdfast,
    /// Another build of it, in the directory that `HOLDFAST_BASELINE` names.
    Baseline,
    ReferenceIptables,
    ReferenceNftables,
    Netavark,
}

impl Contender {
    pub fn field(is_alone: bool) -> Result<Vec<Self>> {
        let mut field = vec![Self::Holdfast];
        field.extend(env::var_os(BASELINE).map(|_| Self::Baseline));
        if !is_alone {
            field.push(Self::ReferenceIptables);
            // A release without that back end ignores the keys that ask for it.
            let stage = Stage::new(Self::ReferenceNftables)?;
            if stage.host.sh("nft list tables").contains("cni_hostport") {
                field.push(Self::ReferenceNftables);
            }
            field.push(Self::Netavark);
        }
        Ok(field)
    }

    pub fn is_reference(self) -> bool {
        matches!(self, Self::ReferenceIptables | Self::ReferenceNftables)
    }

    pub fn has_check(self) -> bool {
        self != Self::Netavark
    }

    /// A new host with this contender's programs.
    pub fn host(self) -> Result<Host> {
        let plugins = match self {
            Self::Holdfast => Plugins::Ours,
            Self::ReferenceIptables | Self::ReferenceNftables => Plugins::Reference,
            Self::Baseline | Self::Netavark => Plugins::None,
        };
        let options = Host::options().plugins(plugins).var_lib(VarLib::Disk);
        let host = options.start()?;
        if let (Self::Baseline, Some(directory)) = (self, env::var_os(BASELINE)) {
            let (directory, mut names) = (Path::new(&directory), product::PLUGINS.to_vec());
            names.retain(|name| directory.join(name).exists());
            host.install_plugins(directory, &names);
        }
        if self == Self::Netavark {
            netavark::install(&host)?;
        }
        Ok(host)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Holdfast => "Holdfast",
            Self::Baseline => "Holdfast's baseline",
            Self::ReferenceIptables => "reference (iptables)",
            Self::ReferenceNftables => "reference (nftables)",
            Self::Netavark => "netavark",
        })
    }
}
