//! The `filter` table as `iptables-save` prints it, for judging an operator's rules. Only the
//! program can put every kind of match into words.

use std::collections::HashMap;
use std::fmt;

use ipnetwork::IpNetwork;

use super::layout::FORWARD;
use super::{Rule, Target, Test, Tool};
use crate::Result;

pub enum SavedFilter {
    Listed(FilterRules),
    /// It has native nftables rules, so `iptables-save` left it out with this notice.
    Incompatible(String),
}

pub struct FilterRules {
    forward_drops_by_default: bool,
    chains: HashMap<String, Vec<SavedRule>>,
}

/// Displays as its line. Its accessors leave out negated matches.
pub struct SavedRule {
    line: String,
    rule: Rule,
}

impl SavedFilter {
    pub(crate) fn read(tool: Tool) -> Result<Self> {
        let printed = tool.run_save("filter")?;
        let is_notice = |line: &&str| line.starts_with("# Table `filter' is incompatible");
        if let Some(notice) = printed.lines().find(is_notice) {
            return Ok(Self::Incompatible(notice.trim_start_matches("# ").into()));
        }
        tool.require_table("filter", &printed)?;
        Ok(Self::Listed(FilterRules::parse(&printed)))
    }
}

impl FilterRules {
    fn parse(saved: &str) -> Self {
        let mut chains: HashMap<_, Vec<_>> = HashMap::new();
        for line in saved.lines() {
            if let Some(rule) = Rule::parse(line) {
                let line = line.into();
                chains
                    .entry(rule.chain.clone())
                    .or_default()
                    .push(SavedRule { line, rule });
            }
        }
        Self {
            forward_drops_by_default: saved.lines().any(|line| line.starts_with(":FORWARD DROP")),
            chains,
        }
    }

    /// A chain that does not exist has none.
    pub fn rules(&self, chain: &str) -> &[SavedRule] {
        self.chains.get(chain).map_or(&[], Vec::as_slice)
    }

    /// Whether FORWARD stops what no rule accepts, by its policy or by a rule for everything.
    pub fn forward_refuses_the_rest(&self) -> bool {
        let refuses_all = |one: &SavedRule| one.refuses() && one.rule.is_unconditional();
        self.forward_drops_by_default || self.rules("FORWARD").iter().any(refuses_all)
    }

    /// The rules of FORWARD from the jump to the `firewall` plugin's chain on.
    pub fn behind_the_plugins_jump(&self) -> impl Iterator<Item = &SavedRule> {
        (self.rules("FORWARD").iter()).skip_while(|one| one.next_chain() != Some(FORWARD))
    }
}

impl SavedRule {
    pub fn accepts(&self) -> bool {
        self.rule.target == Target::Accept
    }

    /// Whether it drops or rejects.
    pub fn refuses(&self) -> bool {
        self.rule.refuses()
    }

    /// The chain that it jumps or goes to.
    pub fn next_chain(&self) -> Option<&str> {
        match &self.rule.target {
            Target::Jump(chain) | Target::Goto(chain) => Some(chain),
            _ => None,
        }
    }

    /// Whether it is in the `firewall` plugin's chain.
    pub fn is_the_plugins(&self) -> bool {
        self.rule.chain == FORWARD
    }

    pub fn source(&self) -> Option<IpNetwork> {
        self.rule.tests().find_map(|test| match test {
            Test::Source(network) => Some(*network),
            _ => None,
        })
    }

    pub fn destination(&self) -> Option<IpNetwork> {
        self.rule.tests().find_map(|test| match test {
            Test::Destination(network) => Some(*network),
            _ => None,
        })
    }

    /// A link's name, or the start of one and a `+`.
    pub fn input(&self) -> Option<&str> {
        self.rule.tests().find_map(|test| match test {
            Test::Input(link) => Some(link.as_str()),
            _ => None,
        })
    }

    /// Likewise.
    pub fn output(&self) -> Option<&str> {
        self.rule.tests().find_map(|test| match test {
            Test::Output(link) => Some(link.as_str()),
            _ => None,
        })
    }

    /// The states of a flow that it asks for, such as `NEW`. `None` if it takes any.
    pub fn states(&self) -> Option<Vec<&str>> {
        self.rule.tests().find_map(|test| match test {
            Test::Established => Some(vec!["RELATED", "ESTABLISHED"]),
            Test::Redirected => Some(vec!["DNAT"]),
            Test::Other(words) => words.windows(3).find_map(|words| match words {
                [before, option, states]
                    if before != "!" && ["--ctstate", "--state"].contains(&option.as_str()) =>
                {
                    Some(states.split(',').collect())
                }
                _ => None,
            }),
            _ => None,
        })
    }
}

impl fmt::Display for SavedRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_rule<T>(specification: &str, ask: impl Fn(&SavedRule) -> T) -> T {
        ask(&FilterRules::parse(&format!("-A X {specification}")).rules("X")[0])
    }

    #[test]
    fn a_comment_is_not_taken_for_options() {
        let rule = r#"-m comment --comment "was -s 10.0.0.0/8 -j DROP once" -j ACCEPT"#;
        assert!(with_rule(rule, |one| one.accepts()
            && !one.refuses()
            && one.source().is_none()));
    }

    #[test]
    fn states_are_read_from_either_module_unless_negated() {
        let states = |rule| with_rule(rule, |one| one.states().map(|states| states.join(" ")));
        assert_eq!(states("-m state --state NEW").unwrap(), "NEW");
        assert_eq!(
            states("-m conntrack --ctstate NEW,DNAT").unwrap(),
            "NEW DNAT"
        );
        assert_eq!(
            states("-m conntrack --ctstate RELATED,ESTABLISHED").unwrap(),
            "RELATED ESTABLISHED"
        );
        assert_eq!(states("-m conntrack ! --ctstate INVALID"), None);
    }

    #[test]
    fn a_policy_or_a_rule_for_everything_refuses_the_rest() {
        let refuses = |saved| FilterRules::parse(saved).forward_refuses_the_rest();
        assert!(refuses(":FORWARD DROP [0:0]"));
        assert!(refuses("-A FORWARD -m comment --comment last -j DROP"));
        assert!(refuses(
            "-A FORWARD -j REJECT --reject-with icmp-host-prohibited"
        ));
        assert!(!refuses(
            ":FORWARD ACCEPT [0:0]\n-A FORWARD ! -i eth0 -j DROP"
        ));
    }
}
