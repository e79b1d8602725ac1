//! The operator's rules in FORWARD that drop containers' traffic. Our jump accepts that traffic, so a
//! repair that put it ahead of them would open what they shut.

use std::collections::HashSet;
use std::net::IpAddr;

use super::layout::{BUILT_IN, FORWARD};
use super::{Rule, Table, Target, Test};
use crate::Result;

/// What a rule may know the host's containers by.
#[derive(Default)]
pub struct Containers {
    pub addresses: Vec<IpAddr>,
    pub links: Vec<String>,
}

impl Containers {
    fn are_named_in(&self, rule: &Rule) -> bool {
        rule.tests().any(|test| match test {
            Test::Source(network) | Test::Destination(network) => self
                .addresses
                .iter()
                .any(|&address| network.contains(address)),
            Test::Input(name) | Test::Output(name) => {
                let start = name.strip_suffix('+');
                let fits =
                    |link: &String| start.map_or(link == name, |start| link.starts_with(start));
                self.links.iter().any(fits)
            }
            _ => false,
        })
    }
}

impl Table<'_> {
    /// Notes the last such rule, if the jump is missing.
    pub(crate) fn find_operators_drops(
        &mut self,
        containers: impl Fn() -> Containers,
    ) -> Result<()> {
        let jump = Rule::new(BUILT_IN).jump(FORWARD);
        if self.has_like(&jump)? {
            return Ok(());
        }
        self.read_in_full(BUILT_IN)?;
        let rules = Vec::from_iter(self.rules(BUILT_IN)?.cloned());
        if rules.is_empty() {
            return Ok(());
        }
        let (containers, mut seen) = (containers(), HashSet::new());
        for rule in rules {
            if self.drops(&rule, false, &containers, &mut seen)? {
                self.last_drop = Some(rule);
            }
        }
        Ok(())
    }

    /// `is_named` says whether a rule on the way here has named the containers.
    fn drops(
        &mut self,
        rule: &Rule,
        is_named: bool,
        containers: &Containers,
        seen: &mut HashSet<(String, bool)>,
    ) -> Result<bool> {
        let is_named = is_named || containers.are_named_in(rule);
        if is_named && rule.refuses() {
            return Ok(true);
        }
        let (Target::Jump(chain) | Target::Goto(chain)) = &rule.target else {
            return Ok(false);
        };
        if chain != FORWARD && seen.insert((chain.clone(), is_named)) {
            let rules = Vec::from_iter(self.rules(chain)?.cloned());
            for inner in rules {
                if self.drops(&inner, is_named, containers, seen)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use kernel::Family;

    use super::*;
    use crate::Flavour;
    use crate::iptables::Tool;

    fn last_drop(saved: &str) -> String {
        let tool = Tool {
            flavour: Flavour::Legacy,
            family: Family::V4,
        };
        let mut table = Table::saved_as(tool, "filter", saved);
        let containers = || Containers {
            addresses: vec![[10, 1, 0, 2].into()],
            links: vec!["cni0".into()],
        };
        table.find_operators_drops(containers).unwrap();
        table
            .last_drop
            .map(|rule| rule.to_string())
            .unwrap_or_default()
    }

    #[test]
    fn only_a_drop_that_names_the_containers_counts() {
        let named = "-A FORWARD -s 10.1.0.0/24 -j DROP";
        let others =
            "-A FORWARD -s 10.2.0.0/24 -j DROP\n-A FORWARD -i cni0 -j ACCEPT\n-A FORWARD -j DROP";
        assert_eq!(last_drop(&format!("{named}\n{others}")), named);
        assert_eq!(last_drop(others), "");
    }

    #[test]
    fn it_may_be_in_a_chain_that_forward_leads_to() {
        let (plain, named) = ("-A FORWARD -j X", r#"-A FORWARD -i "cni+" -j X"#);
        assert_eq!(
            last_drop(&format!("{plain}\n-A X -i cni0 -j REJECT")),
            plain
        );
        assert_eq!(last_drop(&format!("{named}\n-A X -j DROP")), named);
        assert_eq!(last_drop(&format!("{plain}\n-A X -j DROP")), "");
    }
}
