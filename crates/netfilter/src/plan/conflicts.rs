//! Who else holds a host port, wherever their rule is: a rule in iptables or in
//! the reference's table would shadow ours, and ours would outlive theirs.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use cni::Key;
use kernel::Family;

use super::reference;
use crate::iptables::layout::{PORTS, PORTS_PREFIX, chain_named, own_chain};
use crate::iptables::{Rule, Target, Tool, Topic, markers_about};
use crate::nft::layout::{Scope, port_at};
use crate::nft::{ListedRule, Table};
use crate::{Backend, Flavour, HostPort, Owner, Plan, Purpose, Result};

/// Another's rule for a host port.
#[derive(Clone, Debug)]
pub struct PortConflict {
    pub port: HostPort,
    /// `None` for a rule of the reference plugins.
    pub key: Option<Key>,
    /// The holder, as its rule names it.
    pub name: String,
    /// Where its rule leads, for a rule that is not in our own table.
    pub target: Option<SocketAddr>,
    site: Site,
}

#[derive(Clone, Debug)]
enum Site {
    Element,
    Chain(Tool, String),
    ReferenceRule(&'static str, u64),
}

impl PortConflict {
    /// Where the rule is, if the reference plugins could have written it there.
    pub fn reference_backend(&self) -> Option<Backend> {
        match self.site {
            Site::Element => None,
            Site::Chain(tool, _) => Some(Backend::Iptables(tool.flavour)),
            Site::ReferenceRule(..) => Some(Backend::Nftables),
        }
    }

    pub(crate) fn is_in(&self, tool: Tool) -> bool {
        matches!(self.site, Site::Chain(home, _) if home == tool)
    }
}

impl Plan<'_> {
    /// The others that hold one of `ports`. With `overlapping`, also those that
    /// hold the same port on more addresses or fewer, and could shadow it.
    ///
    /// It sees the changes planned so far. Other attachments of the same container count as others.
    pub fn port_conflicts(
        &mut self,
        owner: &Owner,
        ports: &HashSet<HostPort>,
        overlapping: bool,
    ) -> Result<Vec<PortConflict>> {
        let widened: HashSet<_> = ports.iter().map(|port| port.widened()).collect();
        let topics = Topic::ports(&widened);
        let mut conflicts = Vec::new();
        for family in Family::BOTH
            .into_iter()
            .filter(|&family| ports.iter().any(|port| port.family() == family))
        {
            let mut contested = HashSet::new();
            for &port in ports.iter().filter(|port| port.family() == family) {
                contested.insert(port);
                if overlapping && port.is_wildcard() {
                    contested.extend(self.narrower_than(port)?);
                }
            }
            conflicts.extend(self.holders_in_our_table(family, contested)?);
            conflicts.extend(self.holders_in_other_tables(family, Some(owner), Some(&topics))?);
        }
        let overlaps = |conflict: &PortConflict| {
            // In our own table, a port on one address comes before the same on all.
            let is_wider =
                widened.contains(&conflict.port) && !matches!(conflict.site, Site::Element);
            is_wider || ports.contains(&conflict.port.widened())
        };
        let contests = |conflict: &PortConflict| {
            ports.contains(&conflict.port) || (overlapping && overlaps(conflict))
        };
        conflicts
            .retain(|conflict| contests(conflict) && conflict.key.as_ref() != Some(&owner.key));
        Ok(conflicts)
    }

    /// The holders of `ports`, and of the same ports on more addresses or fewer. Of our own table,
    /// only those on one address that a wildcard in another table covers.
    pub(crate) fn holders_around(
        &mut self,
        family: Family,
        ports: &HashSet<HostPort>,
    ) -> Result<Vec<PortConflict>> {
        let mut holders = self.holders_in_other_tables(family, None, Some(&Topic::ports(ports)))?;
        let mut wildcards: HashSet<_> = holders.iter().map(|holder| holder.port).collect();
        wildcards.retain(HostPort::is_wildcard);
        let mut covered = HashSet::new();
        for &port in ports
            .iter()
            .filter(|port| wildcards.contains(&port.widened()))
        {
            match port.is_wildcard() {
                true => covered.extend(self.narrower_than(port)?),
                false => covered.extend([port]),
            }
        }
        holders.extend(self.holders_in_our_table(family, covered)?);
        Ok(holders)
    }

    fn holders_in_our_table(
        &mut self,
        family: Family,
        ports: HashSet<HostPort>,
    ) -> Result<Vec<PortConflict>> {
        let table = Table::ours(family);
        let place = |port| (port, Scope::of(port).holders().name, Scope::key_of(port));
        let places: Vec<_> = ports.into_iter().map(place).collect();
        (self.nft).read_ahead(table, places.iter().map(|(_, map, key)| (*map, &**key)))?;
        let mut holders = Vec::new();
        for (port, map, key) in places {
            let holder = self.nft.element(table, map, &key)?;
            holders.extend(holder.map(|listed| PortConflict {
                port,
                key: Owner::named_in(&listed.comment),
                name: listed.comment.rsplit(' ').next().unwrap_or_default().into(),
                target: None,
                site: Site::Element,
            }));
        }
        Ok(holders)
    }

    /// The same port on the single addresses where our table may have it.
    fn narrower_than(&mut self, wildcard: HostPort) -> Result<HashSet<HostPort>> {
        let narrower = match self.narrower_ports.entry(wildcard.family()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                let (table, map) = (Table::ours(wildcard.family()), Scope::OneAddress.holders());
                let listed = self.nft.elements(table, map.name)?;
                let narrower = slot.insert(HashMap::new());
                for port in listed
                    .iter()
                    .filter_map(|one| port_at(table, map, &one.key))
                {
                    narrower.entry(port.widened()).or_default().insert(port);
                }
                narrower
            }
        };
        Ok(narrower.get(&wildcard).cloned().unwrap_or_default())
    }

    /// Every host port that a rule of the reference plugins holds.
    pub fn reference_ports(&mut self) -> Result<Vec<PortConflict>> {
        let mut holders = self.holders_in_other_tables(Family::V4, None, None)?;
        holders.extend(self.holders_in_other_tables(Family::V6, None, None)?);
        holders.retain(|holder| holder.key.is_none());
        Ok(holders)
    }

    /// Leaves out the rules that the reference plugins made for `except`, and may leave out
    /// the ports that `topics` do not name.
    fn holders_in_other_tables(
        &mut self,
        family: Family,
        except: Option<&Owner>,
        topics: Option<&[Topic]>,
    ) -> Result<Vec<PortConflict>> {
        let mut holders = Vec::new();
        let container = except
            .and_then(|owner| owner.id.as_ref())
            .map(|id| &id.container);
        for chain in reference::PORT_CHAINS {
            for ListedRule { handle, rule } in
                self.nft.rules(reference::port_table(family), chain)?
            {
                if let Some(port) =
                    reference::host_port(family, rule).filter(|_| Some(&rule.comment) != container)
                {
                    holders.push(PortConflict {
                        port,
                        key: None,
                        target: rule.dnat_target(),
                        name: rule.comment.clone(),
                        site: Site::ReferenceRule(chain, *handle),
                    });
                }
            }
        }
        let own = except.and_then(|owner| own_chain(Purpose::Ports, &owner.key));
        for tool in Flavour::BOTH.map(|flavour| Tool { flavour, family }) {
            if self.iptables.get(tool, "nat").may_mention(PORTS_PREFIX)? {
                let found = self.holders_in_iptables(tool, topics)?.into_iter();
                holders.extend(found.filter(|holder| {
                    holder.key.is_some() || !matches!(&holder.site, Site::Chain(_, chain) if Some(chain) == own.as_ref())
                }));
            }
        }
        Ok(holders)
    }

    fn holders_in_iptables(
        &mut self,
        tool: Tool,
        topics: Option<&[Topic]>,
    ) -> Result<Vec<PortConflict>> {
        let table = self.iptables.get(tool, "nat");
        let mut names = HashMap::new();
        let jumps: Vec<_> = match topics {
            Some(topics) => table.rules_about(PORTS, topics)?.collect(),
            None => table.rules(PORTS)?.collect(),
        };
        for jump in jumps {
            if let Some(chain) = jump
                .jumps_to()
                .filter(|chain| chain.starts_with(PORTS_PREFIX))
            {
                names.insert(chain.to_owned(), holder_named_in(jump));
            }
        }
        let mut holders = Vec::new();
        for (chain, name) in names {
            let routes: Vec<_> = (table.rules(&chain)?)
                .filter_map(|rule| dnat_of(rule, tool.family))
                .collect();
            for (port, target) in routes {
                let markers = markers_about(table, &[Topic::Address(target.ip())], Purpose::Ports)?;
                let mut keys = markers.into_iter().map(|(marker, _)| marker.key);
                holders.push(PortConflict {
                    port,
                    key: keys.rfind(|key| chain_named(PORTS_PREFIX, key) == chain),
                    target: Some(target),
                    name: name.clone(),
                    site: Site::Chain(tool, chain.clone()),
                });
            }
        }
        Ok(holders)
    }

    /// Takes these ports from their holders, and leaves them the rest.
    ///
    /// A rule that this plan has already removed, or given to another owner, is left alone. So a
    /// conflict may be evicted twice, or after its holder has been released.
    ///
    /// A holder keeps its owner marker and its hairpin rule even if it has no port left. Those go
    /// with [`Plan::release`].
    pub fn evict(&mut self, conflicts: &[PortConflict]) -> Result<()> {
        let mut chains: HashMap<_, HashSet<_>> = HashMap::new();
        let mut reference_rules: HashMap<_, HashSet<_>> = HashMap::new();
        for conflict in conflicts {
            let port = conflict.port;
            self.rerouted.insert(port);
            self.moved.insert(port);
            match &conflict.site {
                Site::Element => self.evict_elements(conflict)?,
                Site::ReferenceRule(chain, handle) => {
                    let place = (reference::port_table(port.family()), *chain);
                    reference_rules.entry(place).or_default().insert(*handle);
                }
                Site::Chain(tool, chain) => {
                    let routes = chains.entry((*tool, chain)).or_default();
                    routes.extend(conflict.target.map(|target| (port, target.ip())));
                }
            }
        }
        for ((table, chain), handles) in reference_rules {
            (self.nft).delete_rules(table, chain, |one| handles.contains(&one.handle))?;
        }
        for ((tool, chain), routes) in chains {
            self.evict_from_chain(tool, chain, &routes)?;
        }
        self.correct_bypasses().map(drop)
    }

    fn evict_elements(&mut self, conflict: &PortConflict) -> Result<()> {
        let port = conflict.port;
        let (table, scope, key) = (
            Table::ours(port.family()),
            Scope::of(port),
            Scope::key_of(port),
        );
        let holder = self.nft.element(table, scope.holders().name, &key)?;
        if holder.is_some_and(|holder| Owner::named_in(&holder.comment) == conflict.key) {
            for map in scope.maps() {
                self.nft.delete_element(table, map.name, &key)?;
            }
        }
        Ok(())
    }

    fn evict_from_chain(
        &mut self,
        tool: Tool,
        chain: &str,
        routes: &HashSet<(HostPort, IpAddr)>,
    ) -> Result<()> {
        let (table, family) = (self.iptables.get(tool, "nat"), tool.family);
        let deleted = table.delete(chain, |rule| {
            route_of(rule, family).is_some_and(|route| routes.contains(&route))
        })?;
        // Another interface of the container may have the port now, and needs its other rules.
        let mut unused: HashSet<_> = deleted
            .iter()
            .filter_map(|rule| rule.host_port(family))
            .collect();
        for (port, _) in table
            .rules(chain)?
            .filter_map(|rule| route_of(rule, family))
        {
            unused.remove(&port);
        }
        table.delete(chain, |rule| {
            rule.host_port(family)
                .is_some_and(|port| unused.contains(&port))
        })?;
        if !deleted.is_empty() && table.rules(chain)?.next().is_none() {
            table.delete_chain(chain, PORTS)?;
        }
        Ok(())
    }
}

/// The host port of a DNAT rule, and the address that it leads to.
pub(crate) fn route_of(rule: &Rule, family: Family) -> Option<(HostPort, IpAddr)> {
    dnat_of(rule, family).map(|(port, to)| (port, to.ip()))
}

fn dnat_of(rule: &Rule, family: Family) -> Option<(HostPort, SocketAddr)> {
    match rule.target {
        Target::Dnat(to) => Some((rule.host_port(family)?, to)),
        _ => None,
    }
}

/// From `dnat name: "N" id: "ID"` to `N/ID`.
fn holder_named_in(jump: &Rule) -> String {
    jump.comment
        .split('"')
        .skip(1)
        .step_by(2)
        .collect::<Vec<_>>()
        .join("/")
}
