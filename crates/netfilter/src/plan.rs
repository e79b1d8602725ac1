use std::collections::{BTreeMap, HashMap, HashSet};

use ipnetwork::IpNetwork;
use kernel::Family;

use crate::firewalld::Source;
use crate::iptables::layout::{STAKES, admin_accept};
use crate::iptables::{self, Tool, stakes_in};
use crate::nft::{self, Batch, Client, Listed};
use crate::{Flavour, HostPort, Owner, Purpose, Result, Ruleset, Stake};

/// How the host's rules differ from what is wanted, and the changes that would
/// end that. Making a plan changes nothing.
pub struct Plan<'a> {
    pub(crate) nft: Client<'a>,
    pub(crate) batch: Batch,
    pub(crate) tables: BTreeMap<(Tool, &'static str), iptables::Table>,
    /// The shared objects that have been looked at.
    pub(crate) seen: HashSet<String>,
    /// Elements that the search for rivals has read, so that the comparison need not.
    pub(crate) read_ahead: HashMap<nft::Place, Option<Listed>>,
    new_sources: Vec<Source>,
    old_sources: Vec<Source>,
    /// What is missing or wrong. Mere untidiness is mended without a word.
    pub differences: Vec<String>,
    /// The host ports that will lead elsewhere afterwards.
    pub rerouted: HashSet<HostPort>,
}

fn sources(rules: Option<&Ruleset>) -> impl Iterator<Item = Source> {
    let zone = rules.and_then(|rules| rules.zone.as_ref()).into_iter();
    zone.flat_map(|(zone, addresses)| {
        addresses.iter().map(|&address| Source {
            zone: zone.clone(),
            address,
        })
    })
}

impl<'a> Plan<'a> {
    pub(crate) fn new(nft: Client<'a>) -> Self {
        Self {
            nft,
            batch: Batch::default(),
            tables: BTreeMap::new(),
            seen: HashSet::new(),
            read_ahead: HashMap::new(),
            new_sources: Vec::new(),
            old_sources: Vec::new(),
            differences: Vec::new(),
            rerouted: HashSet::new(),
        }
    }

    /// Plans for `owner` to have `rules`. An `inherited` attachment may have been
    /// made by the reference plugins, whose rules then count as ours.
    pub fn want(&mut self, owner: &Owner, rules: &Ruleset, inherited: bool) -> Result<()> {
        let known = self.differences.len();
        for share in &rules.nft {
            self.want_share(owner, rules.purpose, share)?;
        }
        for share in &rules.iptables {
            self.want_rules(owner, rules.purpose, share, inherited)?;
        }
        for source in sources(Some(rules)) {
            if !source.exists()? {
                self.differences.push(format!(
                    "the source {} is missing from the firewalld zone {:?}",
                    source.address, source.zone
                ));
                self.new_sources.push(source);
            }
        }
        if inherited && self.reference_covers(owner, rules)? {
            self.differences.truncate(known);
        }
        if self.differences.len() > known {
            self.rerouted.extend(&rules.ports);
        }
        Ok(())
    }

    /// Plans to remove what `owner` has of one purpose, in any back end and by
    /// either set of plugins, except where `kept` has rules. `recorded` is what
    /// it is thought to have; without, the rules are found by their stakes.
    pub fn release(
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
        for source in sources(recorded) {
            if !sources(kept)
                .any(|kept| (&kept.zone, kept.address) == (&source.zone, source.address))
                && source.exists()?
            {
                self.old_sources.push(source);
            }
        }
        self.release_reference(owner, purpose)
    }

    pub fn is_empty(&self) -> bool {
        let no_scripts = self
            .tables
            .iter()
            .all(|((_, name), table)| table.script(name).is_empty());
        self.batch.is_empty()
            && no_scripts
            && self.new_sources.is_empty()
            && self.old_sources.is_empty()
    }

    /// Makes the changes: one nftables batch, and one run of each `iptables-restore` that has work.
    /// It goes on past a failure, and returns the first.
    pub fn apply(self) -> Result<()> {
        let mut outcome = match self.nft.0 {
            Some(socket) if !self.batch.is_empty() => self.batch.commit(socket),
            _ => Ok(()),
        };
        for tool in Tool::all() {
            // The guard in `raw` goes in before the NAT that it guards.
            let tables = self.tables.iter().rev().filter(|((of, _), _)| *of == tool);
            let script: String = tables
                .map(|((_, name), table)| table.script(name))
                .collect();
            if !script.is_empty() {
                outcome = outcome.and(tool.restore(&script));
            }
        }
        outcome
            .and(self.old_sources.iter().try_for_each(Source::remove))
            .and(self.new_sources.iter().try_for_each(Source::add))
    }

    /// The flavour of iptables in which `owner` has rules of this purpose, if any.
    pub fn flavour_holding(&mut self, owner: &Owner, purpose: Purpose) -> Result<Option<Flavour>> {
        for tool in Tool::all() {
            if self.holds_rules(tool, owner, purpose)? {
                return Ok(Some(tool.flavour));
            }
        }
        Ok(None)
    }

    /// Whether the admin chain accepts traffic for `subnet` on `bridge`, as Nomad has it do.
    pub fn admin_accepts(
        &mut self,
        flavour: Flavour,
        admin_chain: &str,
        bridge: &str,
        subnet: IpNetwork,
    ) -> Result<bool> {
        self.has_rule(
            Tool {
                flavour,
                family: Family::of(subnet.ip()),
            },
            "filter",
            &admin_accept(admin_chain, bridge, subnet),
        )
    }

    /// Every stake on the host. This reads all of them.
    pub fn stakes(&mut self) -> Result<HashSet<Stake>> {
        let mut stakes = HashSet::from_iter(self.nft_stakes()?);
        for (tool, name) in Tool::all().flat_map(|tool| [(tool, "nat"), (tool, "filter")]) {
            if self.may_have(tool, name, STAKES, STAKES, |_| true)? {
                stakes.extend(stakes_in(self.table(tool, name)?).map(|(stake, _)| stake));
            }
        }
        Ok(stakes)
    }
}
