//! The localhost guard.
//!
//! A connection to a port on 127.0.0.1 can reach a container only through a link that has
//! `route_localnet`. That setting also lets the link's containers reach the host's own
//! 127.0.0.0/8, so a rule for the link drops such packets. Before NAT, no honest one has these
//! addresses.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};

use cni::Key;
use kernel::Family;

use super::in_iptables::add_shared;
use crate::iptables::layout::{OUR_COMMENT, Place};
use crate::iptables::{self, Target, Test, Tool};
use crate::nft::layout::localhost;
use crate::nft::{self, Chain, Field, Hook, Match, Step, Table, Verdict};
use crate::{Backend, Error, Fault, Flavour, Plan, Result};

const TABLE: Table = Table::ours(Family::V4);
const NFT_LINKS: &str = "localnet_links";
const IPTABLES_LINKS: &str = "HOLDFAST-LOCALNET";

/// The guard of one link.
#[derive(Clone, Debug)]
pub struct Guard {
    pub backend: Backend,
    pub link: String,
    /// The attachment whose veth it is. A bridge's guard is nobody's, and stays as the bridge does.
    pub owner: Option<Key>,
}

fn comment_for(owner: Option<&Key>) -> String {
    let whose = owner.map_or("a shared link".into(), |key| format!("the veth of {key}"));
    format!("{OUR_COMMENT} route_localnet is on for {whose}")
}

fn tool(flavour: Flavour) -> Tool {
    let family = Family::V4;
    Tool { flavour, family }
}

fn nft_entry() -> Chain {
    let check = |comment, end| {
        nft::Rule::new(comment)
            .when(Match::within(end, localhost(Family::V4)))
            .when(!Match::equal(
                Field::InputIndex,
                &kernel::LOOPBACK_INDEX.to_ne_bytes(),
            ))
            .jump(NFT_LINKS)
    };
    let rules = vec![
        check("to localhost", Field::Destination(Family::V4)),
        check("from localhost", Field::Source(Family::V4)),
    ];
    let hook = Hook::filter(libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_RAW);
    Chain::hooked("localnet_guard", hook, rules)
}

/// The link whose packets a rule drops, if that is all that it does.
fn nft_link(rule: &nft::Rule) -> Option<String> {
    let name = rule.requires(Field::InputName)?;
    matches!(rule.steps.as_slice(), [_, Step::Verdict(Verdict::Drop)])
        .then(|| kernel::netlink::Attributes::c_string(name))
}

fn iptables_rule(link: &str) -> iptables::Rule {
    (iptables::Rule::new(IPTABLES_LINKS).when(Test::Input(link.into()))).then(Target::Drop)
}

/// Likewise.
fn iptables_link(rule: &iptables::Rule) -> Option<String> {
    rule.tests().find_map(|test| match test {
        Test::Input(link) if rule.acts_like(&iptables_rule(link)) => Some(link.clone()),
        _ => None,
    })
}

/// The links that one back end guards, each with the comments of its rules.
#[derive(Default)]
pub(crate) struct GuardedLinks(HashMap<String, HashSet<String>>);

impl GuardedLinks {
    fn note(&mut self, link: Option<String>, comment: &str) {
        if let Some(link) = link {
            self.0.entry(link).or_default().insert(comment.into());
        }
    }

    /// Returns whether the guard needs a rule. Any rule for a shared link serves.
    fn add(&mut self, guard: &Guard) -> bool {
        let comments = self.0.entry(guard.link.clone()).or_default();
        (guard.owner.is_some() || comments.is_empty())
            && comments.insert(comment_for(guard.owner.as_ref()))
    }
}

impl Plan<'_> {
    /// The containers of the reference plugins, which are `inherited`, do without a guard.
    pub fn want_guard(&mut self, guard: &Guard, inherited: bool) -> Result<()> {
        let known = self.faults.len();
        let was_whole = match guard.backend {
            Backend::Nftables => self.guard_in_nftables(guard)?,
            Backend::Iptables(flavour) => self.guard_in_iptables(tool(flavour), guard)?,
        };
        let was_whole = was_whole && self.faults.len() == known;
        self.faults.truncate(known);
        if was_whole || inherited {
            return Ok(());
        }
        let link = guard.link.clone();
        // Neither `nft` nor `iptables-save` escapes it.
        if link.contains('"') {
            return Err(Error::QuoteInLinkName(link));
        }
        self.faults.push(Fault::Guard { link });
        Ok(())
    }

    /// Returns whether the link's rule was there, among no other kind.
    fn guard_in_nftables(&mut self, guard: &Guard) -> Result<bool> {
        self.want_chains(TABLE, &[], &[])?;
        if self.nft.rules(TABLE, NFT_LINKS)?.is_empty() {
            self.nft
                .write_chain(TABLE, &Chain::new(NFT_LINKS, Vec::new()))?;
        }
        self.want_chains(TABLE, &[], &[nft_entry()])?;
        let mut strays = Vec::new();
        let links = match self.guarded.entry(Backend::Nftables) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                strays = (self.nft)
                    .delete_rules(TABLE, NFT_LINKS, |one| nft_link(&one.rule).is_none())?;
                let links = slot.insert(GuardedLinks::default());
                for one in self.nft.rules(TABLE, NFT_LINKS)? {
                    links.note(nft_link(&one.rule), &one.rule.comment);
                }
                links
            }
        };
        let has_rule = !links.add(guard);
        if !has_rule {
            let rule = nft::Rule::new(comment_for(guard.owner.as_ref()))
                .when(Match::equal(Field::InputName, guard.link.as_bytes()))
                .verdict(Verdict::Drop);
            self.nft.append_rule(TABLE, NFT_LINKS, rule)?;
        }
        Ok(has_rule && strays.is_empty())
    }

    /// Likewise, and whether the rules that lead to it were.
    fn guard_in_iptables(&mut self, tool: Tool, guard: &Guard) -> Result<bool> {
        let table = self.iptables.get(tool, "raw");
        let check = |end: fn(_) -> Test| {
            let rule = iptables::Rule::new("PREROUTING")
                .when(end(localhost(Family::V4)))
                .unless(Test::Input("lo".into()));
            (Place::First, rule.jump(IPTABLES_LINKS))
        };
        let missing = add_shared(table, &[check(Test::Source), check(Test::Destination)])?;
        let mut strays = Vec::new();
        let links = match self.guarded.entry(guard.backend) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                strays = table.delete(IPTABLES_LINKS, |rule| iptables_link(rule).is_none())?;
                let links = slot.insert(GuardedLinks::default());
                for rule in table.rules(IPTABLES_LINKS)? {
                    links.note(iptables_link(rule), &rule.comment);
                }
                links
            }
        };
        let has_rule = !links.add(guard);
        if !has_rule {
            table
                .append(&iptables_rule(&guard.link).commented(comment_for(guard.owner.as_ref())))?;
        }
        Ok(has_rule && missing.is_empty() && strays.is_empty())
    }

    /// Plans to remove the guards in iptables, and returns the links that any back end guarded.
    /// Those in nftables go with our table.
    pub(crate) fn release_all_guards(&mut self) -> Result<BTreeSet<String>> {
        let rules = self.nft.rules(TABLE, NFT_LINKS)?.iter();
        let mut links: BTreeSet<_> = rules.filter_map(|one| nft_link(&one.rule)).collect();
        for flavour in Flavour::BOTH {
            let table = self.iptables.get(tool(flavour), "raw");
            if table.may_mention(IPTABLES_LINKS)? {
                links.extend(table.rules(IPTABLES_LINKS)?.filter_map(iptables_link));
                table.delete_chain(IPTABLES_LINKS, "PREROUTING")?;
            }
        }
        Ok(links)
    }

    /// Plans to remove the guard of an attachment's veth from every back end.
    pub fn release_guard(&mut self, owner: &Key) -> Result<()> {
        self.release_guards(&[owner])
    }

    /// Likewise for many. Each call goes over every guard on the host.
    pub fn release_guards(&mut self, owners: &[&Key]) -> Result<()> {
        self.guarded.clear();
        let comments: HashSet<_> = owners
            .iter()
            .map(|&owner| comment_for(Some(owner)))
            .collect();
        let deleted = (self.nft)
            .delete_rules(TABLE, NFT_LINKS, |one| comments.contains(&one.rule.comment))?;
        let mut unguarded: Vec<_> = deleted.iter().filter_map(nft_link).collect();
        let rules = self.nft.rules(TABLE, NFT_LINKS)?.iter();
        let mut guarded: HashSet<_> = rules.filter_map(|one| nft_link(&one.rule)).collect();
        // For many owners, listing iptables-legacy once costs less than a quick look for each.
        let telltale = match owners {
            [owner] => comment_for(Some(owner)),
            _ => IPTABLES_LINKS.into(),
        };
        for flavour in Flavour::BOTH {
            let table = self.iptables.get(tool(flavour), "raw");
            if table.may_mention(&telltale)? {
                let deleted =
                    table.delete(IPTABLES_LINKS, |rule| comments.contains(&rule.comment))?;
                unguarded.extend(deleted.iter().filter_map(iptables_link));
                guarded.extend(table.rules(IPTABLES_LINKS)?.filter_map(iptables_link));
            }
        }
        // Some plugins give a pod's next veth the same name.
        unguarded.retain(|link| !guarded.contains(link));
        self.unguarded.extend(unguarded);
        Ok(())
    }
}
