//! Who else holds a host port, wherever their rule is: a rule in iptables or in
//! the reference's table would shadow ours, and ours would outlive theirs.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use cni::Key;
use kernel::Family;

use crate::iptables::layout::{PORTS, PORTS_PREFIX, chain_named, own_chain};
use crate::iptables::{Rule, Target, Tool, stakes_in};
use crate::nft::layout::{Scope, port_at};
use crate::nft::{ListedRule, Table};
use crate::{Flavour, HostPort, Owner, Plan, Purpose, Result, reference};

/// Another's rule for a host port.
#[derive(Clone, Debug)]
pub struct PortConflict {
    pub port: HostPort,
    /// `None` for a rule of the reference plugins.
    pub key: Option<Key>,
    /// The holder, as its rule names it.
    pub name: String,
    /// Where its rule leads, for a rule that is not in our own table.
    pub target: Option<IpAddr>,
    site: Site,
}

#[derive(Clone, Debug)]
enum Site {
    Element,
    Chain(Tool, String),
    ReferenceRule(&'static str, u64),
}

impl Plan<'_> {
    /// The others that hold one of `ports`. With `overlapping`, also those that
    /// hold the same port on more addresses or fewer, and could shadow it.
    pub fn port_conflicts(
        &mut self,
        owner: &Owner,
        ports: &HashSet<HostPort>,
        overlapping: bool,
    ) -> Result<Vec<PortConflict>> {
        let widened: HashSet<_> = ports.iter().map(|port| port.widened()).collect();
        let mut rivals = Vec::new();
        for family in Family::BOTH
            .into_iter()
            .filter(|&family| ports.iter().any(|port| port.family() == family))
        {
            let table = Table::ours(family);
            let mut elements = Vec::new();
            for &port in ports.iter().filter(|port| port.family() == family) {
                let (map, key) = (Scope::of(port).holders(), Scope::key_of(port));
                elements.extend(
                    self.nft
                        .element(table, map.name, &key)?
                        .map(|listed| (port, listed)),
                );
            }
            if overlapping && ports.iter().any(HostPort::is_wildcard) {
                let map = Scope::OneAddress.holders();
                let listed = self.nft.elements(table, map.name)?.into_iter();
                let placed = listed.filter_map(|one| Some((port_at(table, map, &one.key)?, one)));
                elements.extend(placed.filter(|(port, _)| !ports.contains(port)));
            }
            rivals.extend(elements.into_iter().map(|(port, listed)| PortConflict {
                port,
                key: Owner::named_in(&listed.comment),
                name: listed.comment.rsplit(' ').next().unwrap_or_default().into(),
                target: None,
                site: Site::Element,
            }));
            let is_wanted = |port| widened.contains(&port);
            rivals.extend(self.holders_in_other_tables(family, Some(owner), &is_wanted)?);
        }
        let overlaps = |rival: &PortConflict| {
            // In our own table, a port on one address comes before the same on all.
            let is_wider = widened.contains(&rival.port) && !matches!(rival.site, Site::Element);
            is_wider || ports.contains(&rival.port.widened())
        };
        let contests =
            |rival: &PortConflict| ports.contains(&rival.port) || (overlapping && overlaps(rival));
        rivals.retain(|rival| contests(rival) && rival.key.as_ref() != Some(&owner.key));
        Ok(rivals)
    }

    /// Every host port that a rule of the reference plugins holds.
    pub fn reference_ports(&mut self) -> Result<Vec<PortConflict>> {
        let mut holders = self.holders_in_other_tables(Family::V4, None, &|_| true)?;
        holders.extend(self.holders_in_other_tables(Family::V6, None, &|_| true)?);
        holders.retain(|holder| holder.key.is_none());
        Ok(holders)
    }

    /// Leaves out the rules that the reference plugins made for `except`, and may leave out
    /// the ports whose wildcard is not wanted.
    fn holders_in_other_tables(
        &mut self,
        family: Family,
        except: Option<&Owner>,
        is_wanted: &dyn Fn(HostPort) -> bool,
    ) -> Result<Vec<PortConflict>> {
        let mut holders = Vec::new();
        let container = except
            .and_then(|owner| owner.id.as_ref())
            .map(|id| &id.container);
        for chain in reference::PORT_CHAINS {
            for ListedRule { handle, rule } in self
                .nft
                .client
                .rules(reference::port_table(family), chain)?
            {
                if let Some(port) =
                    reference::host_port(family, &rule).filter(|_| Some(&rule.comment) != container)
                {
                    holders.push(PortConflict {
                        port,
                        key: None,
                        target: rule.dnat_address(),
                        name: rule.comment,
                        site: Site::ReferenceRule(chain, handle),
                    });
                }
            }
        }
        let own = except.and_then(|owner| own_chain(Purpose::Ports, &owner.key));
        for tool in Flavour::BOTH.map(|flavour| Tool { flavour, family }) {
            if self.iptables.get(tool, "nat").may_mention(PORTS_PREFIX)? {
                let found = self.holders_in_iptables(tool, is_wanted)?.into_iter();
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
        is_wanted: &dyn Fn(HostPort) -> bool,
    ) -> Result<Vec<PortConflict>> {
        let table = self.iptables.get(tool, "nat");
        let mut names = HashMap::new();
        for jump in table
            .rules(PORTS)?
            .filter(|jump| jump.may_admit(tool.family, is_wanted))
        {
            if let Some(chain) = jump
                .jumps_to()
                .filter(|chain| chain.starts_with(PORTS_PREFIX))
            {
                names.insert(chain.to_owned(), holder_named_in(jump));
            }
        }
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let stakes = stakes_in(table)?.into_iter();
        let owners: HashMap<_, _> = stakes
            .filter(|(stake, _)| stake.purpose == Purpose::Ports)
            .map(|(stake, address)| ((chain_named(PORTS_PREFIX, &stake.key), address), stake.key))
            .collect();
        let mut holders = Vec::new();
        for (chain, name) in names {
            for rule in table.rules(&chain)? {
                if let (Some(port), Target::Dnat(to)) = (rule.host_port(tool.family), &rule.target)
                {
                    holders.push(PortConflict {
                        port,
                        key: owners.get(&(chain.clone(), to.ip())).cloned(),
                        target: Some(to.ip()),
                        name: name.clone(),
                        site: Site::Chain(tool, chain.clone()),
                    });
                }
            }
        }
        Ok(holders)
    }

    /// Takes their ports from these rivals, and leaves them the rest.
    pub fn evict(&mut self, rivals: &[PortConflict]) -> Result<()> {
        let mut chains: HashMap<_, HashSet<_>> = HashMap::new();
        for PortConflict { port, site, .. } in rivals {
            self.rerouted.insert(*port);
            match site {
                Site::Element => {
                    let (table, key) = (Table::ours(port.family()), Scope::key_of(*port));
                    for map in Scope::of(*port).maps() {
                        self.nft.delete_element(table, map.name, &key)?;
                    }
                }
                Site::ReferenceRule(chain, handle) => {
                    self.nft
                        .batch
                        .delete_rule(reference::port_table(port.family()), chain, *handle)
                }
                Site::Chain(tool, chain) => {
                    chains.entry((*tool, chain)).or_default().insert(*port);
                }
            }
        }
        for ((tool, chain), ports) in chains {
            let table = self.iptables.get(tool, "nat");
            table.delete(chain, |rule| {
                rule.host_port(tool.family)
                    .is_some_and(|port| ports.contains(&port))
            })?;
            if table.rules(chain)?.next().is_none() {
                table.delete_chain(chain, PORTS)?;
            }
        }
        Ok(())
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
