//! A rule that the kernel has named, as its owner knows it.

use kernel::Family;

use super::Place;
use netfilter::Tool;
use netfilter::nft::{Client, Rule, Step};
use netfilter::{Flavour, Netfilter, Result, program};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    Reject,
    /// It changes the destination.
    Redirect,
    #[default]
    Other,
}

/// The program in whose terms a rule is best named.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Syntax {
    #[default]
    Nft,
    Iptables {
        command: String,
        /// Counted from 1 in its chain. `None` for a policy.
        number: Option<usize>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    pub action: Action,
    pub syntax: Syntax,
    /// As that program lists it, if it is installed and could.
    pub text: Option<String>,
}

/// This may run `iptables-save` or `nft`, only to list.
pub fn describe(netfilter: &Netfilter, place: &Place) -> Result<Description> {
    let rules =
        Client(netfilter.socket()).rules_anywhere(place.family, &place.table, &place.chain)?;
    let index = rules
        .iter()
        .position(|one| Some(one.handle) == place.handle);
    let rule = index.and_then(|index| rules.get(index));
    let action = rule.map_or(Action::Other, |one| action_of(&one.rule));
    // With another count, the chain has changed meanwhile, and a number would mislead.
    let listed = in_iptables(place).filter(|(_, lines)| {
        lines.len() == rules.len() && index.is_some() == place.handle.is_some()
    });
    let Some((tool, lines)) = listed else {
        let text = in_nft(place);
        return Ok(Description {
            action,
            syntax: Syntax::Nft,
            text,
        });
    };
    let command = match Flavour::of_host()? {
        Some(Flavour::Nft) => tool.family.pick("iptables", "ip6tables").into(),
        _ => tool.to_string(),
    };
    let number = index.map(|index| index + 1);
    Ok(Description {
        action,
        syntax: Syntax::Iptables { command, number },
        text: index.and_then(|index| lines.get(index).cloned()),
    })
}

fn action_of(rule: &Rule) -> Action {
    let action = |step: &Step| {
        let name = match step {
            Step::Dnat { .. } | Step::DnatTo(..) => "nat",
            Step::ExtensionTarget(target) => &target.name,
            Step::Other(name) => name,
            _ => return None,
        };
        match name {
            "reject" | "REJECT" => Some(Action::Reject),
            "nat" | "redir" | "DNAT" | "REDIRECT" | "NETMAP" => Some(Action::Redirect),
            _ => None,
        }
    };
    rule.steps.iter().find_map(action).unwrap_or_default()
}

/// The chain's rules, if it is one that iptables-nft can list. If not, `nft` will have to do.
fn in_iptables(place: &Place) -> Option<(Tool, Vec<String>)> {
    let family = match i32::from(place.family) {
        libc::NFPROTO_IPV4 => Family::V4,
        libc::NFPROTO_IPV6 => Family::V6,
        _ => return None,
    };
    if !["filter", "nat", "mangle", "raw", "security"].contains(&&*place.table) {
        return None;
    }
    let flavour = Flavour::Nft;
    let tool = Tool { flavour, family };
    let saved = tool.save(&place.table).ok()?;
    let (head, rule) = (format!(":{} ", place.chain), format!("-A {} ", place.chain));
    saved.lines().find(|line| line.starts_with(&head))?;
    let lines = saved.lines().filter(|line| line.starts_with(&rule));
    Some((tool, lines.map(String::from).collect()))
}

/// The table, the chain and the handle name the rule even if this fails.
fn in_nft(place: &Place) -> Option<String> {
    let ending = format!(" # handle {}", place.handle?);
    // `nft` reads its arguments as a script.
    if !place.has_plain_names() {
        return None;
    }
    let arguments = [
        "--handle",
        "list",
        "chain",
        place.family_name(),
        &place.table,
        &place.chain,
    ];
    let listed = program::run(&program::find("nft")?, &arguments, "").ok()?;
    let mut rules = listed.lines().filter_map(|line| line.strip_suffix(&ending));
    rules.next_back().map(|rule| rule.trim().into())
}
