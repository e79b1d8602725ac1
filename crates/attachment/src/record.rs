//! What the journal holds of an attachment: enough to rebuild or remove it with no other input.
//!
//! These types, and those they contain, are format 1. A change to how they
//! serialise needs a new format and a migration; the fixtures' test will say so.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use cni::{AttachmentId, CniResult, Invocation};
use ipam::RangeSet;
use netfilter::{Forwarding, HostPort, PortMappings};
use serde::{Deserialize, Serialize};

use crate::{Interface, Stamp};

/// What one plugin sets up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Leases,
    Interface,
    Forwarding,
    Ports,
    Checkpoint,
}

impl Part {
    /// In the order in which they are built.
    pub const ALL: [Self; 5] = [
        Self::Leases,
        Self::Interface,
        Self::Forwarding,
        Self::Ports,
        Self::Checkpoint,
    ];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub id: AttachmentId,
    pub placement: Placement,
    /// When it was first seen dead.
    pub dead_since: Option<Stamp>,
    pub leases: Option<Leases>,
    pub interface: Option<Interface>,
    pub forwarding: Option<Forwarding>,
    pub ports: Option<PortMappings>,
    /// Host ports that a newer ADD took. Repair leaves them until this attachment's next ADD.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub displaced: Vec<Displacement>,
    pub checkpoint: Option<Checkpoint>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chains: Vec<Chain>,
}

/// Where and when the container was last attached.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub origin: Origin,
    pub added: Stamp,
    /// The path of its network namespace. Paths are reused, so this proves nothing.
    pub sandbox: String,
    /// The namespace's cookie, which no other has in that boot.
    pub cookie: Option<u64>,
    /// The job or pod, from `CNI_ARGS`.
    pub workload: BTreeMap<String, String>,
}

/// What it takes to tell whether an attachment without a link is dead.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub boot_id: String,
    /// The cookie of the host's own namespace.
    pub host: Option<u64>,
    /// Whether a link on the host stands for the attachment, so that its absence means something.
    pub witnessed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leases {
    pub directory: PathBuf,
    pub sets: Vec<RangeSet>,
    pub addresses: Vec<IpAddr>,
    /// A digest of the `stickyBy` values.
    pub sticky: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Displacement {
    pub by: String,
    pub ports: Vec<HostPort>,
}

/// The end of a chain, as `checkpoint` saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub result: CniResult,
    /// The result's addresses that really were on the container's interface.
    pub addresses: Vec<IpAddr>,
    pub repair: bool,
}

/// The plugins that one `checkpoint` has run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chain {
    /// The result of the plugins before that `checkpoint`.
    pub input: Option<CniResult>,
    pub steps: Vec<Step>,
    /// While the chain is run again: its last result, whose addresses and MAC it should keep.
    pub former: Option<CniResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub configured: Invocation,
    /// What it was given; `None` until it is started.
    pub sent: Option<Invocation>,
    pub result: Option<CniResult>,
}

impl Record {
    pub(crate) fn new(id: AttachmentId) -> Self {
        Self {
            id,
            placement: Placement::default(),
            dead_since: None,
            leases: None,
            interface: None,
            forwarding: None,
            ports: None,
            displaced: Vec::new(),
            checkpoint: None,
            chains: Vec::new(),
        }
    }

    pub fn has(&self, part: Part) -> bool {
        match part {
            Part::Leases => self.leases.is_some(),
            Part::Interface => self.interface.is_some(),
            Part::Forwarding => self.forwarding.is_some(),
            Part::Ports => self.ports.is_some(),
            Part::Checkpoint => self.checkpoint.is_some(),
        }
    }

    pub(crate) fn forget(&mut self, part: Part) {
        match part {
            Part::Leases => self.leases = None,
            Part::Interface => self.interface = None,
            Part::Forwarding => self.forwarding = None,
            Part::Ports => (self.ports, self.displaced) = (None, Vec::new()),
            Part::Checkpoint => self.checkpoint = None,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.chains.is_empty() && !Part::ALL.into_iter().any(|part| self.has(part))
    }

    /// A few words on one part, for the event log.
    pub(crate) fn summary(&self, part: Part) -> Option<String> {
        let addresses: String = self
            .addresses()
            .iter()
            .map(|address| format!(" {address}"))
            .collect();
        match part {
            Part::Leases => self.leases.as_ref().map(|_| format!("lease{addresses}")),
            Part::Interface => self
                .interface
                .as_ref()
                .map(|one| format!("{} on {}{addresses}", one.host_name, one.settings.bridge)),
            Part::Forwarding => self
                .forwarding
                .as_ref()
                .map(|_| format!("forwarding for{addresses}")),
            Part::Ports => self.ports.as_ref().map(|ports| {
                let shown = ports
                    .mappings
                    .iter()
                    .take(20)
                    .map(|one| format!(" {}/{}", one.host_port, one.protocol));
                format!(
                    "ports{}{}",
                    shown.collect::<String>(),
                    if ports.mappings.len() > 20 {
                        " ..."
                    } else {
                        ""
                    }
                )
            }),
            Part::Checkpoint => self.checkpoint.as_ref().map(|_| "checkpoint".into()),
        }
    }

    /// The container's addresses, from whichever parts know them.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let mut addresses = Vec::new();
        addresses.extend(self.leases.iter().flat_map(|leases| &leases.addresses));
        addresses.extend(self.interface.iter().flat_map(Interface::addresses));
        addresses.extend(
            self.forwarding
                .iter()
                .flat_map(|forwarding| &forwarding.addresses),
        );
        addresses.extend(
            self.ports
                .iter()
                .flat_map(|ports| &ports.targets)
                .map(|target| target.ip()),
        );
        addresses.extend(
            self.checkpoint
                .iter()
                .flat_map(|checkpoint| &checkpoint.addresses),
        );
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }
}

/// One word, for notes on rules and leases.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self
            .host
            .map(|cookie| cookie.to_string())
            .unwrap_or_default();
        write!(
            f,
            "{}.{host}.{}",
            self.boot_id,
            if self.witnessed { 'w' } else { 'u' }
        )
    }
}

impl Origin {
    pub(crate) fn parse(word: &str) -> Option<Self> {
        let (boot_id, rest) = word.split_once('.')?;
        let (host, witnessed) = rest.split_once('.')?;
        Some(Self {
            boot_id: boot_id.into(),
            host: host.parse().ok(),
            witnessed: witnessed == "w",
        })
    }
}
