//! What a plugin is to the engine: a pure function from facts to edits.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cni::{Args, CniResult, Config, Invocation, LinkName, Result, Target};
use ipam::Request;
use ipnetwork::IpNetwork;
use kernel::sysctl::Reading;
use kernel::{Driver, Family, Link, Mac, Route, RoutingRule};
use netfilter::{Backend, Flavour, Purpose};

use crate::{Difference, Edit, LinkId, LinkSetting, Part, Side, Spec};

/// One of our plugins.
pub struct Definition {
    /// The name of its file. Its edits are recorded under it.
    pub name: &'static str,
    /// What its DEL removes, along with all that depends on it.
    pub part: Part,
    pub read: Reader,
    /// For DEL and GC too, which a setting that ADD refused must not fail.
    pub hints: fn(&Config) -> Hints,
}

/// Reads a plugin's keys. There are no `CNI_ARGS` for STATUS, which is about no container.
pub type Reader = fn(&Config, Option<&Args>) -> Result<Box<dyn Plugin>>;

/// One plugin's configuration, read and found valid.
pub trait Plugin {
    /// What should exist. With an external IPAM plugin, which may need the link to do its work, this
    /// is asked twice: first with nothing granted.
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>>;

    /// Its result, where `facts.spec` has its edits. This is asked before they are applied, for the
    /// plugins after it, and again afterwards.
    fn result(&self, facts: &Facts) -> Result<CniResult> {
        Ok(facts.previous.cloned().unwrap_or_default())
    }

    /// For CHECK: edits to use in place of the recorded ones, where the call names other things.
    /// `facts.spec` has only this entry's.
    fn revise(&self, _facts: &Facts) -> Option<Vec<Edit>> {
        None
    }

    /// What its keys can do about a difference that has failed an ADD.
    fn remedy(&self, _difference: &Difference) -> Option<&'static str> {
        None
    }

    fn ipam(&self) -> &Ipam {
        &Ipam::None
    }

    /// What an ADD needs of the host, besides a disk and addresses.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }
}

/// Where a container's addresses come from.
#[derive(Clone, Debug)]
pub enum Ipam {
    None,
    /// Lease files, in this process.
    Leases(Box<Request>),
    /// The keys say which.
    Fixed(Box<CniResult>),
    External(Invocation),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Need {
    Nat(Option<BackendKind>),
    PortOn(LinkName),
    /// A link of this name on the host, to stack others on.
    Parent(String),
    Firewalld,
    /// For this key.
    Iptables(&'static str),
}

/// A back end as a list or a setting names it, which leaves the flavour of iptables to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendKind {
    Nftables,
    Iptables,
}

impl BackendKind {
    pub const NAMES: [(&str, Self); 2] =
        [("iptables", Self::Iptables), ("nftables", Self::Nftables)];
}

/// All that a plan may depend on, besides the plugin's own keys.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub target: &'a Target,
    /// The result of the plugins before it.
    pub previous: Option<&'a CniResult>,
    /// What its [`Ipam`] has given.
    pub granted: Option<&'a CniResult>,
    /// The MAC that the interface gets unless it has one, or asks for one.
    pub former_mac: Option<Mac>,
    /// The sum of the recorded edits, with any of this plugin's last ADD.
    pub spec: &'a Spec,
    pub host: &'a dyn HostFacts,
}

/// Questions about the host. Some take time, so each is answered only if it is asked.
pub trait HostFacts {
    fn link(&self, id: &LinkId) -> Result<Option<Link>>;
    fn addresses(&self, id: &LinkId) -> Result<Vec<IpNetwork>>;
    /// In every table.
    fn routes(&self, id: &LinkId) -> Result<Vec<Route>>;
    /// The container's.
    fn routing_rules(&self) -> Result<Vec<RoutingRule>>;

    fn links_in_container(&self) -> Result<Vec<Link>>;
    /// One of the container's, by its path below `/proc/sys/net`.
    fn sysctl(&self, path: &str) -> Result<Reading>;
    /// The text of a file on the host, if there is one.
    fn file(&self, path: &Path) -> Result<Option<String>>;
    /// The replaced settings of the container's interface, as they are kept in `directory`.
    fn backup(&self, directory: &Path) -> Result<Vec<LinkSetting>>;
    /// The link with this name or alternative name.
    fn link_called(&self, side: Side, name: &str) -> Result<Option<Link>>;
    /// The parent of the container's interface, or if it has none, the default route's link.
    fn usual_parent(&self, side: Side) -> Result<Option<Link>>;
    /// The name and the MAC that the attachment's ifb link has or can have.
    fn ifb(&self) -> Result<(String, Mac)>;
    /// The name and the MAC that the host's end of the veth has, had or can have.
    fn host_end(&self) -> Result<(String, Mac)>;
    fn random_mac(&self) -> Mac;
    /// Where new NAT rules go.
    fn backend(&self, purpose: Purpose, configured: Option<BackendKind>) -> Result<Backend>;
    /// Fails, with the remedy, unless the host has it.
    fn require(&self, need: &Need) -> Result<()>;
    fn firewalld_answers(&self) -> Result<bool>;
    /// Each flavour of iptables that a forwarded packet of these families has to pass.
    fn iptables_flavours(&self, families: &[Family]) -> Result<Vec<Flavour>>;
    /// Whether `chain` accepts all that goes to `subnet` on `bridge`.
    fn chain_accepts(
        &self,
        flavour: Flavour,
        chain: &str,
        bridge: &str,
        subnet: IpNetwork,
    ) -> Result<bool>;
}

impl Facts<'_> {
    /// The result so far, for a plugin that cannot be first in its list.
    pub fn require_previous(&self) -> Result<&CniResult> {
        self.previous.ok_or_else(cni::missing_previous)
    }

    /// The MAC that the container has had, or else a new one.
    pub fn container_mac(&self) -> Result<Mac> {
        if let Some(recorded) = self.spec.container_mac() {
            return Ok(recorded);
        }
        let present = self.host.link(&LinkId::Container)?.map(|link| link.mac);
        Ok((present.or(self.former_mac)).unwrap_or_else(|| self.host.random_mac()))
    }
}

/// What a call says about where an attachment's things may be. That matters when the record does not
/// know, as for a container of the reference plugins.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    pub previous: Option<CniResult>,
    pub lease_directory: Option<PathBuf>,
    pub wiring: Option<Wiring>,
    pub external_ipam: Option<Invocation>,
    /// A firewalld zone.
    pub zone: Option<String>,
    /// Where replaced settings are kept.
    pub backup_directory: Option<PathBuf>,
    /// The tables that routing rules for the interface's addresses may lead to.
    pub source_tables: Option<Tables>,
    pub vrf: Option<LinkName>,
}

/// How a container's interface is joined to the host.
#[derive(Clone, Debug, PartialEq)]
pub enum Wiring {
    /// By a veth that is a port of this bridge.
    Bridge(LinkName),
    /// By a veth that is no port.
    Routed,
    Standalone(Driver),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tables {
    Any,
    Only(u32),
}

impl Hints {
    /// A `prevResult` that cannot be read is no reason to fail DEL.
    pub fn of(config: &Config) -> Self {
        Self {
            previous: config.previous().ok().flatten(),
            ..Self::default()
        }
    }

    /// These, with `other`'s where they have none.
    pub fn or(self, other: Self) -> Self {
        Self {
            previous: self.previous.or(other.previous),
            lease_directory: self.lease_directory.or(other.lease_directory),
            wiring: self.wiring.or(other.wiring),
            external_ipam: self.external_ipam.or(other.external_ipam),
            zone: self.zone.or(other.zone),
            backup_directory: self.backup_directory.or(other.backup_directory),
            source_tables: self.source_tables.or(other.source_tables),
            vrf: self.vrf.or(other.vrf),
        }
    }

    pub fn driver(&self) -> Option<Driver> {
        match self.wiring {
            Some(Wiring::Standalone(driver)) => Some(driver),
            _ => None,
        }
    }

    pub fn previous_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let ips = self.previous.iter().flat_map(|result| &result.ips);
        ips.map(|ip| ip.address.ip())
    }
}
