//! Comparing the host's rules with those that are wanted, and changing them.

mod bypass;
mod conflicts;
mod guard;
mod handover;
mod in_iptables;
mod in_nftables;
mod nameless;
mod reference;
mod reference_rules;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use cni::Key;
use ipnetwork::IpNetwork;
use kernel::Family;

pub use self::conflicts::PortConflict;
pub use self::guard::Guard;
use self::guard::GuardedLinks;
pub use self::reference_rules::ReferenceRules;
use crate::iptables::{self, Index, Tables, Tool, Topic, markers_about, markers_in};
use crate::nft::{self, Client, Draft};
use crate::{
    Backend, Containers, Fault, Flavour, HostPort, Owner, OwnerMarker, Purpose, Result, Ruleset,
};

/// How the host's rules differ from what is wanted, and the changes that would
/// end that. Making a plan changes nothing.
///
/// One plan can serve many owners, and each call sees what the earlier ones have planned.
///
/// # Handing a port over
///
/// First take it from its holder, with [`Plan::release`] or [`Plan::evict`], and then
/// [`Plan::want`] it for the next. `want` alone would leave a rule in iptables that shadows the new
/// one. The other order leads traffic the same way, but between two interfaces of one container on
/// iptables it can leave their chain out of order, which is a fault until it is repaired.
///
/// The port never leads nowhere, unless iptables-legacy is involved: see [`Plan::apply`].
pub struct Plan<'a> {
    pub(crate) nft: Draft<'a>,
    pub(crate) iptables: Tables<'a>,

    pub(crate) guarded: HashMap<Backend, GuardedLinks>,
    /// Once a family's map has been listed: for each wildcard, the same port on single addresses
    /// that our table has or had.
    pub(crate) narrower_ports: HashMap<Family, HashMap<HostPort, HashSet<HostPort>>>,
    /// The ports whose bypasses have yet to be looked at.
    pub(crate) moved: HashSet<HostPort>,
    /// The addresses whose forwarding rules no release takes.
    pub(crate) spared: HashSet<IpAddr>,
    /// Set for a repair, which stays behind the operator's rules about them. It is asked only if the jump
    /// to the plugins' chain is missing.
    pub containers: Option<Box<dyn Fn() -> Containers + 'a>>,
    /// Commands for `nft` that write rules in the reference plugins' tables.
    pub(crate) reference_script: Vec<String>,
    /// The chains there that it has seen to.
    pub(crate) reference_chains: HashSet<(nft::Table, String)>,
    /// What is missing or wrong. Mere untidiness is repaired silently.
    pub faults: Vec<Fault>,
    /// The host ports that will lead elsewhere afterwards.
    pub rerouted: HashSet<HostPort>,
    /// The links that will have no guard afterwards, and must lose `route_localnet` first.
    pub unguarded: Vec<String>,
}

/// Where an owner marker is.
enum Home {
    Nftables(nft::Table),
    Iptables(Tool),
}

impl<'a> Plan<'a> {
    pub(crate) fn new(client: Client<'a>, index: &'a Index) -> Self {
        Self {
            nft: Draft::new(client),
            iptables: Tables::new(client, index),
            guarded: HashMap::new(),
            narrower_ports: HashMap::new(),
            moved: HashSet::new(),
            spared: HashSet::new(),
            containers: None,
            reference_script: Vec::new(),
            reference_chains: HashSet::new(),
            faults: Vec::new(),
            rerouted: HashSet::new(),
            unguarded: Vec::new(),
        }
    }

    /// Plans for `owner` to have `rules`. An `inherited` attachment may have been
    /// made by the reference plugins, whose rules then count as ours.
    ///
    /// It changes only the tables in which `rules` has something. To clear the others, as when an
    /// owner has lost its last port in a family, call [`Plan::release`] with `rules` as `kept`.
    pub fn want(&mut self, owner: &Owner, rules: &Ruleset, inherited: bool) -> Result<()> {
        let known = self.faults.len();
        for share in &rules.nft {
            self.want_share(owner, rules.purpose, share)?;
        }
        for &port in rules.ports.iter().filter(|port| !port.is_wildcard()) {
            if let Some(narrower) = self.narrower_ports.get_mut(&port.family()) {
                narrower.entry(port.widened()).or_default().insert(port);
            }
        }
        for share in &rules.iptables {
            self.want_rules(owner, rules.purpose, share, inherited)?;
        }
        if inherited && self.reference_covers(owner, rules)? {
            self.faults.truncate(known);
        }
        // Which of the reference's own rules comes first is not for us to change.
        if !inherited {
            self.want_bypasses(rules)?;
        }
        if self.faults.len() > known {
            self.rerouted.extend(&rules.ports);
        }
        Ok(())
    }

    /// Plans to remove what `owner` has of one purpose, in any back end and by
    /// either set of plugins, except where `kept` has rules. `recorded` is what
    /// it is thought to have; without, the rules are found by their markers.
    pub fn release(
        &mut self,
        owner: &Owner,
        purpose: Purpose,
        recorded: Option<&Ruleset>,
        kept: Option<&Ruleset>,
    ) -> Result<()> {
        self.release_shares(owner, purpose, recorded, kept)?;
        self.release_reference(owner, purpose)?;
        // A bypass outlasts a flush of our table.
        let recorded_ports = recorded.iter().flat_map(|rules| &rules.ports);
        self.moved
            .extend(recorded_ports.filter(|port| bypass::concerns_our_table(port)));
        self.correct_bypasses().map(drop)
    }

    /// The part of [`Plan::release`] that is in our own tables and in iptables.
    pub(crate) fn release_shares(
        &mut self,
        owner: &Owner,
        purpose: Purpose,
        recorded: Option<&Ruleset>,
        kept: Option<&Ruleset>,
    ) -> Result<()> {
        for table in nft::layout::tables(purpose) {
            let [recorded, kept] =
                [recorded, kept].map(|rules| rules?.nft.iter().find(|share| share.table == table));
            if kept.is_none() {
                self.release_share(owner, purpose, table, recorded)?;
            }
        }
        for tool in Tool::all() {
            if !kept.is_some_and(|rules| {
                rules
                    .iptables
                    .iter()
                    .any(|share| share.tool == tool && !share.own.is_empty())
            }) {
                self.release_rules(tool, owner, purpose)?;
            }
        }
        Ok(())
    }

    /// Keeps the forwarding rules of these addresses through the releases that follow in this plan.
    ///
    /// Those rules name nobody, and go with the last marker on their address. An old saved ruleset
    /// has only the marker of the address's former holder, so until the present one has been
    /// repaired, only the caller can know that the rules are needed.
    pub fn spare_forwarding(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.spared.extend(addresses);
    }

    /// The addresses on which `owner` has a marker for forwarding rules.
    pub fn forwarded_addresses(&mut self, owner: &Key) -> Result<HashSet<IpAddr>> {
        let (topics, mut addresses) = ([Topic::container(owner)], HashSet::new());
        for tool in Tool::all() {
            let table = self.iptables.get(tool, "filter");
            if table.may_mention(owner)? {
                let markers = markers_about(table, &topics, Purpose::Forward)?.into_iter();
                let own = markers.filter(|(marker, _)| marker.key == *owner);
                addresses.extend(own.map(|(_, address)| address));
            }
        }
        Ok(addresses)
    }

    pub fn is_empty(&self) -> bool {
        self.nft.is_empty() && !self.iptables.have_edits() && self.reference_script.is_empty()
    }

    /// Makes the changes: one nftables batch, which also has those of iptables-nft, and one run of
    /// `iptables-restore` for each table of iptables-legacy. It goes on past a failure, and returns
    /// the first.
    pub fn apply(self) -> Result<()> {
        reference_rules::load(&self.reference_script)?;
        iptables::commit_with_nftables(&self.iptables, self.nft)
            .and(iptables::commit_to_legacy(&self.iptables))
    }

    /// The back end in which `owner` has rules of this purpose, if any.
    pub fn backend_holding(&mut self, owner: &Owner, purpose: Purpose) -> Result<Option<Backend>> {
        for tool in Tool::all() {
            if self.holds_rules(tool, owner, purpose)? {
                return Ok(Some(Backend::Iptables(tool.flavour)));
            }
        }
        Ok(self
            .has_nft_marker(owner, purpose)?
            .then_some(Backend::Nftables))
    }

    /// Whether the admin chain accepts traffic for `subnet` on `bridge`, as Nomad has it do.
    pub fn admin_accepts(
        &mut self,
        flavour: Flavour,
        admin_chain: &str,
        bridge: &str,
        subnet: IpNetwork,
    ) -> Result<bool> {
        let family = Family::of(subnet.ip());
        let filter = self.iptables.get(Tool { flavour, family }, "filter");
        let accept = iptables::layout::admin_accept(admin_chain, bridge, subnet);
        Ok(filter.may_mention(admin_chain)? && filter.has_like(&accept)?)
    }

    /// Every owner marker on the host. This reads all of them.
    pub fn owner_markers(&mut self) -> Result<HashSet<OwnerMarker>> {
        let located = self.locate_markers()?.into_iter();
        Ok(located.map(|(_, marker)| marker).collect())
    }

    /// Plans to remove the rules of many owners, in time linear in their number. With an owner's
    /// ports goes the guard of its veth, so heed [`Plan::unguarded`].
    ///
    /// A marker counts only where the host has exactly that one. An owner that has come back since
    /// [`Plan::owner_markers`] has another origin, and keeps the rules that it has written since.
    ///
    /// The reference plugins' rules have no marker, and need [`Plan::release`].
    pub fn release_markers(&mut self, markers: &HashSet<OwnerMarker>) -> Result<()> {
        let mut still_publishing = HashSet::new();
        for (home, marker) in self.locate_markers()? {
            if !markers.contains(&marker) {
                if marker.purpose == Purpose::Ports {
                    still_publishing.insert(marker.key);
                }
                continue;
            }
            let owner = Owner {
                key: marker.key,
                id: None,
                origin: marker.origin,
                addresses: Vec::new(),
            };
            match home {
                Home::Nftables(table) => self.release_share(&owner, marker.purpose, table, None)?,
                Home::Iptables(tool) => self.release_rules(tool, &owner, marker.purpose)?,
            }
        }
        self.correct_bypasses()?;
        let had_ports = markers.iter().filter(|one| one.purpose == Purpose::Ports);
        let mut leaving: Vec<_> = had_ports.map(|marker| &marker.key).collect();
        leaving.retain(|&key| !still_publishing.contains(key));
        self.release_guards(&leaving)
    }

    /// Those of iptables come in their chain's order. To delete a rule, iptables and the kernel
    /// search its chain from the start, so that is the quickest order to delete in.
    fn locate_markers(&mut self) -> Result<Vec<(Home, OwnerMarker)>> {
        let in_nftables = self.nft_markers()?.into_iter();
        let mut located: Vec<_> = in_nftables
            .map(|(table, marker)| (Home::Nftables(table), marker))
            .collect();
        for (tool, name) in Tool::all().flat_map(|tool| [(tool, "nat"), (tool, "filter")]) {
            let found = markers_in(self.iptables.get(tool, name))?.into_iter();
            located.extend(found.map(|(marker, _)| (Home::Iptables(tool), marker)));
        }
        Ok(located)
    }
}
