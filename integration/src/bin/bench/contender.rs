//! Who is measured.

use std::fmt;

use anyhow::Result;
use holdfast_integration::{Host, Plugins, VarLib};

use crate::netavark;
use crate::stage::Stage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Holdfast,
    ReferenceIptables,
    ReferenceNftables,
    Netavark,
}

impl Contender {
    pub fn field(is_alone: bool) -> Result<Vec<Self>> {
        let mut field = vec![Self::Holdfast];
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
            Self::Netavark => Plugins::None,
        };
        let options = Host::options().plugins(plugins).var_lib(VarLib::Disk);
        let host = options.start()?;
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
            Self::ReferenceIptables => "reference (iptables)",
            Self::ReferenceNftables => "reference (nftables)",
            Self::Netavark => "netavark",
        })
    }
}
