//! Finds the jumps to the plugins' chains in iptables-nft's FORWARD, which may hold many thousand
//! foreign rules. Listing those is slow, and may never end while another program changes them.

use super::chain::Chain;
use super::entry::Entry;
use super::layout::{BUILT_IN, FORWARD, STAGE_1};
use super::{Rule, Tool};
use crate::Result;
use crate::nft::{Client, ListedRule};

const TARGETS: [&str; 2] = [STAGE_1, FORWARD];

/// Tries the quickest way first. `hints` are the handles that the jumps had when last seen.
pub(super) fn find(client: Client, tool: Tool, hints: &[u64]) -> Result<Chain> {
    let table = tool.nft_table("filter");
    let mut hinted = Vec::new();
    for &handle in hints {
        hinted.extend(client.rule(table, BUILT_IN, handle)?);
    }
    let jumps = jumps_among(hinted, tool);
    if is_complete(&jumps, client, tool)? {
        return Ok(jumps);
    }
    let is_jump = |one: &ListedRule| one.rule.target().is_some_and(|to| TARGETS.contains(&to));
    let jumps = jumps_among(client.rules_in_one_pass(table, BUILT_IN, is_jump)?, tool);
    if is_complete(&jumps, client, tool)? {
        return Ok(jumps);
    }
    Ok(jumps_among(client.rules(table, BUILT_IN)?, tool))
}

fn jumps_among(listed: Vec<ListedRule>, tool: Tool) -> Chain {
    let entries = (listed.into_iter()).map(|one| Entry::listed(BUILT_IN, one, tool.family));
    let is_jump = |entry: &Entry| (entry.rule.jumps_to()).is_some_and(|to| TARGETS.contains(&to));
    entries.filter(is_jump).collect()
}

/// Whether `jumps` has the plain jump to each target that can have one.
fn is_complete(jumps: &Chain, client: Client, tool: Tool) -> Result<bool> {
    for target in TARGETS {
        let plain = Rule::new(BUILT_IN).jump(target);
        let is_found = jumps.iter().any(|entry| entry.rule.acts_like(&plain));
        if !is_found && may_be_jumped_to(target, client, tool)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The kernel counts a chain's rules and the jumps to it together.
fn may_be_jumped_to(chain: &str, client: Client, tool: Tool) -> Result<bool> {
    let table = tool.nft_table("filter");
    let uses = || Ok::<_, crate::Error>(client.chain(table, chain)?.map(|head| head.uses as usize));
    let Some(before) = uses()? else {
        return Ok(false);
    };
    let rules = client.rules(table, chain)?.len();
    // CHECK holds no lock, so the chain may have changed meanwhile.
    Ok(before != rules || uses()? != Some(before))
}
