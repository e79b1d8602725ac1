//! `holdfast ls`

use anyhow::Result;

use crate::cli::Ls;
use crate::inventory::Inventory;
use crate::output::{self, plain, styled};
use crate::summary::{Port, Summary, list, port_words};

const PORTS_SHOWN: usize = 3;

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
    let titles = [
        "NETWORK",
        "CONTAINER",
        "JOB/POD",
        "ADDRESSES",
        "PORTS",
        "STATE",
        "AGE",
    ];
    let rows = listed.map(|(one, added)| {
        let ports = port_words(one.ports.iter().filter(|port| options.asks_about(port)));
        [
            plain(&one.network),
            plain(inventory.names.short(&one.container)),
            plain(one.workload.as_deref().unwrap_or("-")),
            plain(list(&one.addresses)),
            plain(list(&output::at_most(PORTS_SHOWN, &ports))),
            styled(one.state.style(), one.state),
            plain(output::age(added)),
        ]
    });
    output::print(&output::table(
        [output::heading(titles)].into_iter().chain(rows),
    )?)
    .map(drop)
}
