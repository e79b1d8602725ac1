//! Forwarding rules whose marker names nobody. `nft` drops iptables' comments from a ruleset that
//! it saves, so after that ruleset is loaded only the address tells whose they are.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::iptables::layout::{self, FORWARD, OWNERS};
use crate::iptables::{Rule, Table, Tool, Topic, markers_in};
use crate::{Plan, Result};

impl Plan<'_> {
    pub fn nameless_addresses(&mut self) -> Result<HashSet<IpAddr>> {
        let mut addresses = HashSet::new();
        for tool in Tool::all() {
            addresses.extend(nameless_in(self.iptables.get(tool, "filter"))?);
        }
        Ok(addresses)
    }

    /// Plans to remove the nameless rules of every address but those in `kept`.
    pub fn release_nameless(&mut self, kept: &HashSet<IpAddr>) -> Result<()> {
        for tool in Tool::all() {
            let table = self.iptables.get(tool, "filter");
            for &address in nameless_in(table)?.difference(kept) {
                let topics = [Topic::Address(address)];
                let is_an_accept = |rule: &Rule| layout::is_an_accept_for(rule, address);
                table.delete_about(FORWARD, &topics, is_an_accept)?;
                table.delete_about(OWNERS, &topics, |rule| rule.comment.is_empty())?;
            }
        }
        Ok(())
    }
}

fn nameless_in(table: &mut Table) -> Result<HashSet<IpAddr>> {
    if !table.may_mention(OWNERS)? {
        return Ok(HashSet::new());
    }
    let blank = table.rules(OWNERS)?.filter(|rule| rule.comment.is_empty());
    let mut addresses: HashSet<_> = blank.filter_map(Rule::subject).collect();
    for (_, named) in markers_in(table)? {
        addresses.remove(&named);
    }
    Ok(addresses)
}
