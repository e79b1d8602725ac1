//! Routing by other tables than the main one: a table for each of the container's addresses, or a VRF's.

use cni::LinkName;
use kernel::{MAIN_TABLE, Route, RoutingRule};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PolicyRouting {
    pub rules: Vec<RoutingRule>,
    /// The interface's routes in those tables, in the order in which they are added. None if the
    /// tables are another plugin's to fill. Any in the main table are to stay there.
    pub routes: Vec<Route>,
    /// Those that it had in the main table, and that these take the place of.
    pub moved: Vec<Route>,
    pub vrf: Option<Vrf>,
}

/// One in the container, which its other interfaces may share.
#[derive(Clone, Debug, PartialEq)]
pub struct Vrf {
    pub name: LinkName,
    pub table: u32,
}

impl PolicyRouting {
    /// The lowest that is given out.
    const FIRST_TABLE: u32 = 100;

    /// Takes in that of a later entry of the list.
    pub(crate) fn add(&mut self, later: Self) {
        fn extend<T: PartialEq>(known: &mut Vec<T>, mut more: Vec<T>) {
            more.retain(|one| !known.contains(one));
            known.extend(more);
        }
        extend(&mut self.rules, later.rules);
        extend(&mut self.routes, later.routes);
        extend(&mut self.moved, later.moved);
        self.vrf = later.vrf.or(self.vrf.take());
    }

    /// The first table that neither `present` nor its own rules lead to.
    pub fn free_table(&self, present: &[RoutingRule]) -> u32 {
        let is_free = |&table: &u32| {
            present
                .iter()
                .chain(&self.rules)
                .all(|one| one.table != table)
        };
        (Self::FIRST_TABLE..u32::MAX)
            .find(is_free)
            .unwrap_or(u32::MAX)
    }

    /// Whether the table has routes of these, and so is not one that the list has named.
    pub fn fills(&self, table: u32) -> bool {
        table != MAIN_TABLE && self.routes.iter().any(|route| route.table() == table)
    }

    /// A table that it has chosen, and that one of `present` uses for another address. In a new namespace,
    /// the container's other networks choose theirs without knowing of these.
    pub fn shared_table(&self, present: &[RoutingRule]) -> Option<u32> {
        let mut others = present
            .iter()
            .filter(|one| one.source.is_some() && !self.rules.contains(one));
        // A VRF cannot change its table.
        let is_the_vrfs = |table| self.vrf.as_ref().is_some_and(|vrf| vrf.table == table);
        others
            .find(|one| self.fills(one.table) && !is_the_vrfs(one.table))
            .map(|one| one.table)
    }

    /// Moves out of each such table.
    pub fn leave_shared_tables(&mut self, present: &[RoutingRule]) {
        while let Some(shared) = self.shared_table(present) {
            let free = self.free_table(present);
            for rule in self.rules.iter_mut().filter(|one| one.table == shared) {
                rule.table = free;
            }
            for route in self.routes.iter_mut().filter(|one| one.table() == shared) {
                *route = route.in_table(free);
            }
        }
    }
}
