//! `holdfast ls`

use std::collections::BTreeSet;

use anyhow::Result;

use crate::cli::Ls;
use crate::fit::{self, Cell};
use crate::inventory::Inventory;
use crate::output::{self, PLAIN, STRONG};
use crate::summary::{Port, Summary, list, port_words};

const TITLES: [&str; 7] = [
    "NETWORK",
    "CONTAINER",
    "JOB/POD",
    "ADDRESSES",
    "PORTS",
    "STATE",
    "AGE",
];
/// The columns that give way in a narrow terminal, in order: ports, addresses, the job or pod.
const GIVING_WAY: [usize; 3] = [4, 3, 2];
const MAPPINGS_SHOWN: usize = 3;
const NUMBERS_SHOWN: usize = 10;

impl Ls {
    fn admits(&self, one: &Summary) -> bool {
        self.network
            .as_ref()
            .is_none_or(|name| *name == one.network)
            && self.state.is_none_or(|state| state == one.state)
            && self.ip.is_none_or(|ip| one.addresses.contains(&ip))
            && (self.port.is_none() || one.ports.iter().any(|port| self.asks_about(port)))
    }

    fn asks_about(&self, port: &Port) -> bool {
        self.port.is_none_or(|number| number == port.host_port)
    }
}

pub fn run(options: &Ls) -> Result<()> {
    let inventory = Inventory::take(&crate::open_host()?)?.with_warnings();
    let listed = (inventory.attachments.iter())
        .map(|one| (Summary::of(one), one.record.placement.added.unix_seconds))
        .filter(|(summary, _)| options.admits(summary));
    if options.json {
        let summaries: Vec<_> = listed.map(|(summary, _)| summary).collect();
        return output::print(&output::json(&summaries)?).map(drop);
    }
    let groups = inventory
        .records()
        .map(|one| (one.placement.workload_name(), one.group()));
    let groups = BTreeSet::from_iter(groups.filter(|(_, group)| group.is_some()));
    let job_or_pod = |one: &Summary| {
        let has_several = groups
            .iter()
            .filter(|(job, _)| *job == one.workload)
            .count()
            > 1;
        match (&one.workload, &one.group) {
            // As Nomad names an allocation.
            (Some(job), Some(group)) if has_several => format!("{job}.{group}"),
            (name, _) => name.clone().unwrap_or("-".into()),
        }
    };
    let row = |(one, added): (Summary, u64)| {
        let ports = Vec::from_iter(one.ports.iter().filter(|port| options.asks_about(port)));
        [
            Cell::fixed(PLAIN, &one.network),
            Cell::fixed(PLAIN, inventory.names.short(&one.container)),
            Cell::name(&job_or_pod(&one)),
            Cell::forms(shorter_and_shorter(&one.addresses, usize::MAX)),
            ports_cell(&ports),
            Cell::fixed(one.state.style(), one.state),
            Cell::fixed(PLAIN, output::age(added)),
        ]
    };
    let heading = TITLES.map(|title| Cell::fixed(STRONG, title));
    let rows = Vec::from_iter([heading].into_iter().chain(listed.map(row)));
    let rows = fit::rows(&rows, output::columns(), &GIVING_WAY);
    output::print(&output::table(rows)?).map(drop)
}

/// A few whole mappings, or where those have no room, the host's ports alone.
fn ports_cell(ports: &[&Port]) -> Cell {
    let mappings = port_words(ports.iter().copied());
    // The displaced come first, so that they are the last to be left out.
    let numbers = BTreeSet::from_iter(ports.iter().map(|port| (!port.displaced, port.host_port)));
    let word = |(is_held, number): (bool, u16)| match is_held {
        true => number.to_string(),
        false => format!("{number} (displaced)"),
    };
    let numbers = Vec::from_iter(numbers.into_iter().map(word));
    let whole = shorter_and_shorter(&mappings, MAPPINGS_SHOWN).take(1);
    Cell::forms(whole.chain(shorter_and_shorter(&numbers, NUMBERS_SHOWN)))
}

/// Such as `a, b, c`, then `a, b +1` and `a +2`.
fn shorter_and_shorter(items: &[impl ToString], limit: usize) -> impl Iterator<Item = String> {
    let form = |count| match items.split_at_checked(count) {
        Some((shown, rest @ [_, ..])) => format!("{} +{}", list(shown), rest.len()),
        _ => list(items),
    };
    (1..=items.len().clamp(1, limit)).rev().map(form)
}
