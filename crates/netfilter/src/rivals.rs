//! Who else holds a host port, wherever their rule is: a rule in iptables or in
//! the reference's table would shadow ours, and ours would outlive theirs.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use cni::Key;
use kernel::{Family, address_from};

use crate::iptables::layout::{PORTS, PORTS_PREFIX, own_chain};
use crate::iptables::{Rule, Tool, stakes_in};
use crate::nft::{Table, layout};
use crate::{Flavour, HostPort, Owner, Plan, Purpose, Result, reference};

/// Another's rule for a host port.
#[derive(Clone, Debug)]
pub struct Rival {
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
    pub fn rivals(
        &mut self,
        owner: &Owner,
        ports: &HashSet<HostPort>,
        overlapping: bool,
    ) -> Result<Vec<Rival>> {
        let mut rivals = Vec::new();
        for family in Family::BOTH
            .into_iter()
            .filter(|&family| ports.iter().any(|port| port.family() == family))
        {
            let table = Table::ours(family);
            let mut elements = Vec::new();
            for &port in ports.iter().filter(|port| port.family() == family) {
                let (set, _, key) = layout::place_of(port);
                let listed = self.nft.element(table, set, &key)?;
                elements.extend(listed.clone().map(|listed| (port, listed)));
                self.read_ahead.insert((table, set.name, key), listed);
            }
            if overlapping && ports.iter().any(HostPort::is_wildcard) {
                let listed = self.nft.elements(table, layout::ADDRESS_PORTS)?.into_iter();
                let placed = listed.filter_map(|listed| {
                    Some((
                        layout::port_at(table, layout::ADDRESS_PORTS, &listed.key)?,
                        listed,
                    ))
                });
                elements.extend(placed.filter(|(port, _)| !ports.contains(port)));
            }
            rivals.extend(elements.into_iter().map(|(port, listed)| Rival {
                port,
                key: Owner::named_in(&listed.comment),
                name: listed.comment.rsplit(' ').next().unwrap_or_default().into(),
                target: None,
                site: Site::Element,
            }));
            rivals.extend(self.holders_in_other_tables(family, Some(owner))?);
        }
        let widened: HashSet<_> = ports.iter().map(|port| port.widened()).collect();
        let overlaps = |rival: &Rival| {
            // In our own table, a port on one address comes before the same on all.
            let is_wider = widened.contains(&rival.port) && !matches!(rival.site, Site::Element);
            is_wider || ports.contains(&rival.port.widened())
        };
        let contests =
            |rival: &Rival| ports.contains(&rival.port) || (overlapping && overlaps(rival));
        rivals.retain(|rival| contests(rival) && rival.key.as_ref() != Some(&owner.key));
        Ok(rivals)
    }

    /// Every host port that a rule of the reference plugins holds.
    pub fn reference_ports(&mut self) -> Result<Vec<Rival>> {
        let mut holders = self.holders_in_other_tables(Family::V4, None)?;
        holders.extend(self.holders_in_other_tables(Family::V6, None)?);
        holders.retain(|holder| holder.key.is_none());
        Ok(holders)
    }

    /// Leaves out the rules that the reference plugins made for `except`.
    fn holders_in_other_tables(
        &mut self,
        family: Family,
        except: Option<&Owner>,
    ) -> Result<Vec<Rival>> {
        let mut holders = Vec::new();
        let container = except
            .and_then(|owner| owner.id.as_ref())
            .map(|id| &id.container);
        for chain in reference::PORT_CHAINS {
            for rule in self.nft.rules(reference::port_table(family), chain)? {
                if let Some(port) =
                    reference::host_port(family, &rule).filter(|_| Some(&rule.comment) != container)
                {
                    let target = rule.arguments.iter().find_map(|value| address_from(value));
                    holders.push(Rival {
                        port,
                        key: None,
                        target,
                        name: rule.comment,
                        site: Site::ReferenceRule(chain, rule.handle),
                    });
                }
            }
        }
        let own = except.and_then(|owner| own_chain(Purpose::Ports, &owner.key));
        for tool in Flavour::BOTH.map(|flavour| Tool { flavour, family }) {
            // This plan may have added some that the kernel does not have yet.
            if self.tables.contains_key(&(tool, "nat"))
                || self.may_have(tool, "nat", PORTS, PORTS_PREFIX, |jump| {
                    jump.target.starts_with(PORTS_PREFIX)
                })?
            {
                let found = self.holders_in_iptables(tool)?.into_iter();
                holders.extend(found.filter(|holder| {
                    holder.key.is_some() || !matches!(&holder.site, Site::Chain(_, chain) if Some(chain) == own.as_ref())
                }));
            }
        }
        Ok(holders)
    }

    fn holders_in_iptables(&mut self, tool: Tool) -> Result<Vec<Rival>> {
        let table = self.table(tool, "nat")?;
        let stakes = stakes_in(table).filter(|(stake, _)| stake.purpose == Purpose::Ports);
        let owners: HashMap<_, _> = stakes
            .map(|(stake, address)| ((own_chain(Purpose::Ports, &stake.key), address), stake.key))
            .collect();
        let jumps = table
            .rules(PORTS)
            .iter()
            .filter(|jump| jump.target().starts_with(PORTS_PREFIX));
        let mut holders = Vec::new();
        for (chain, jump) in jumps
            .map(|jump| (jump.target(), jump))
            .collect::<HashMap<_, _>>()
        {
            for rule in table
                .rules(chain)
                .iter()
                .filter(|rule| rule.target() == "DNAT")
            {
                let Some((port, to)) = rule.host_port(tool.family).zip(rule.subject()) else {
                    continue;
                };
                let key = owners.get(&(Some(chain.into()), to)).cloned();
                holders.push(Rival {
                    port,
                    key,
                    target: Some(to),
                    name: holder_named_in(jump),
                    site: Site::Chain(tool, chain.into()),
                });
            }
        }
        Ok(holders)
    }

    /// Takes their ports from these rivals, and leaves them the rest.
    pub fn evict(&mut self, rivals: &[Rival]) -> Result<()> {
        let mut chains: HashMap<_, HashSet<_>> = HashMap::new();
        for Rival { port, site, .. } in rivals {
            self.rerouted.insert(*port);
            match site {
                Site::Element => {
                    let (table, (set, conditions, key)) =
                        (Table::ours(port.family()), layout::place_of(*port));
                    self.batch.delete_element(table, set, &key);
                    if self.nft.element(table, conditions, &key)?.is_some() {
                        self.batch.delete_element(table, conditions, &key);
                    }
                }
                Site::ReferenceRule(chain, handle) => {
                    self.batch
                        .delete_rule(reference::port_table(port.family()), chain, *handle)
                }
                Site::Chain(tool, chain) => {
                    chains.entry((*tool, chain)).or_default().insert(*port);
                }
            }
        }
        for ((tool, chain), ports) in chains {
            let table = self.table(tool, "nat")?;
            table.delete(chain, |rule| {
                rule.host_port(tool.family)
                    .is_some_and(|port| ports.contains(&port))
            });
            if table.rules(chain).is_empty() {
                table.delete_chain(chain);
            }
        }
        Ok(())
    }
}

/// From `dnat name: "N" id: "ID"` to `N/ID`.
fn holder_named_in(jump: &Rule) -> String {
    jump.comment()
        .split('"')
        .skip(1)
        .step_by(2)
        .collect::<Vec<_>>()
        .join("/")
}
