//! Rules by which an operator keeps traffic from NAT. They end the way through iptables' `nat`
//! table before the reference's rules are reached, and would not end that through ours.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;

use super::{Rule, Table, Target, Test};
use crate::Result;

/// A container's chain has an ACCEPT for its own subnet. kube-proxy has chains for every service.
const NOT_THE_OPERATORS: [&str; 2] = ["CNI-", "KUBE-"];
/// The search must not grow with the table.
const CHAIN_LIMIT: usize = 24;
const RULE_LIMIT: usize = 64;

pub struct Exemption(pub(crate) Rule);

impl Exemption {
    pub fn may_apply_from(&self, source: IpAddr) -> bool {
        let excludes =
            |test: &Test| matches!(test, Test::Source(sources) if !sources.contains(source));
        !self.0.tests().any(excludes)
    }
}

impl fmt::Display for Exemption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The exemptions in the built-in chain `hook`, and in the short chains that it leads to.
pub(crate) fn exemptions(table: &mut Table, hook: &str) -> Result<Vec<Rule>> {
    let mut found = Vec::new();
    if !table.is_in_use()? {
        return Ok(found);
    }
    let (mut seen, mut pending) = (HashSet::new(), vec![hook.to_owned()]);
    while let Some(chain) = pending.pop() {
        if chain != hook && !table.is_short(&chain, RULE_LIMIT)? {
            continue;
        }
        for rule in table.rules(&chain)? {
            match &rule.target {
                Target::Accept => found.push(rule.clone()),
                // From the end of a chain that was gone to, there is no way back.
                Target::Return | Target::Goto(_) if chain == hook => found.push(rule.clone()),
                Target::Jump(next) | Target::Goto(next)
                    if !NOT_THE_OPERATORS
                        .iter()
                        .any(|prefix| next.starts_with(prefix))
                        && seen.len() < CHAIN_LIMIT
                        && seen.insert(next.clone()) =>
                {
                    pending.insert(0, next.clone());
                }
                _ => {}
            }
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use kernel::Family;

    use super::*;
    use crate::Flavour;
    use crate::iptables::Tool;

    fn count(rules: &[&str]) -> usize {
        let tool = Tool {
            flavour: Flavour::Legacy,
            family: Family::V4,
        };
        let mut table = Table::saved_as(tool, "nat", &rules.join("\n"));
        exemptions(&mut table, "POSTROUTING").unwrap().len()
    }

    #[test]
    fn whatever_ends_the_built_in_chain_is_an_exemption() {
        assert_eq!(count(&["-A POSTROUTING -d 10.9.0.0/16 -j ACCEPT"]), 1);
        assert_eq!(count(&["-A POSTROUTING -d 10.9.0.0/16 -j RETURN"]), 1);
        assert_eq!(count(&["-A POSTROUTING -d 10.9.0.0/16 -g VPN"]), 1);
        assert_eq!(
            count(&["-A POSTROUTING -j A", "-A A -j B", "-A B -j ACCEPT"]),
            1
        );
    }

    #[test]
    fn what_comes_back_to_it_or_is_a_containers_own_is_none() {
        assert_eq!(count(&["-A POSTROUTING -j VPN", "-A VPN -j RETURN"]), 0);
        assert_eq!(count(&["-A POSTROUTING -j CNI-1", "-A CNI-1 -j ACCEPT"]), 0);
        assert_eq!(
            count(&["-A POSTROUTING -j MASQUERADE", "-A OUTPUT -j ACCEPT"]),
            0
        );
    }
}
