//! `holdfast metrics`

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;
use clap::ValueEnum;
use engine::{Action, Depth, Host};
use journal::Cursor;

use crate::inventory::{Inventory, Standing};
use crate::summary::Summary;
use crate::{log, output};

/// All are gauges: the event log is capped, so even its counts can fall.
struct Gauge {
    name: &'static str,
    help: &'static str,
    samples: BTreeMap<String, u128>,
}

type Labels<'a> = &'a [(&'a str, &'a dyn Display)];

impl Gauge {
    fn new(name: &'static str, help: &'static str) -> Self {
        Self {
            name,
            help,
            samples: BTreeMap::new(),
        }
    }

    /// A sample, which starts at zero.
    fn at(&mut self, labels: Labels) -> &mut u128 {
        let quoted = |value| {
            output::plain(value)
                .replace('\\', r"\\")
                .replace('"', r#"\""#)
        };
        let pairs: Vec<_> = labels
            .iter()
            .map(|(name, value)| format!("{name}=\"{}\"", quoted(value)))
            .collect();
        let labels = if pairs.is_empty() {
            String::new()
        } else {
            format!("{{{}}}", pairs.join(","))
        };
        self.samples.entry(labels).or_default()
    }

    fn text(&self) -> String {
        let Self { name, help, .. } = self;
        let mut text = format!("# HELP holdfast_{name} {help}\n# TYPE holdfast_{name} gauge\n");
        text.extend(
            self.samples
                .iter()
                .map(|(labels, value)| format!("holdfast_{name}{labels} {value}\n")),
        );
        text
    }
}

pub fn run() -> Result<()> {
    let host = crate::open_host()?;
    let inventory = Inventory::take(&host)?;
    let mut gauges = of_attachments(&host, &inventory);
    gauges.extend(of_ranges(&host, &inventory)?);
    gauges.extend(of_events(&host)?);
    output::print(&gauges.iter().map(Gauge::text).collect::<String>()).map(drop)
}

fn of_attachments(host: &Host, inventory: &Inventory) -> Vec<Gauge> {
    let mut states = Gauge::new("attachments", "Attachments in the journal.");
    let mut drifted = Gauge::new(
        "drifted_attachments",
        "Attachments of running containers that differ from the journal.",
    );
    let mut displaced = Gauge::new(
        "displaced_ports",
        "Port mappings of running containers that a newer one has taken.",
    );
    let mut damaged = Gauge::new(
        "damaged_journals",
        "Journal files that are damaged or cannot be read.",
    );
    for attachment in &inventory.attachments {
        let network = &attachment.id().network;
        for state in Standing::value_variants() {
            *states.at(&[("network", network), ("state", state)]) +=
                u128::from(*state == attachment.standing);
        }
        let (drifted, displaced) = (
            drifted.at(&[("network", network)]),
            displaced.at(&[("network", network)]),
        );
        if attachment.standing.should_work() {
            // One that cannot even be examined is not known to work.
            let found = attachment.examine(host, Depth::Own).map_err(output::warn);
            *drifted +=
                u128::from(!found.is_ok_and(|found| found.is_none_or(|found| found.is_empty())));
            *displaced += Summary::of(attachment)
                .ports
                .iter()
                .filter(|port| port.displaced)
                .count() as u128;
        }
    }
    *damaged.at(&[]) = inventory.damage.len() as u128;
    vec![states, drifted, displaced, damaged]
}

fn of_ranges(host: &Host, inventory: &Inventory) -> Result<[Gauge; 2]> {
    let mut size = Gauge::new(
        "range_addresses",
        "Addresses that a range set can give out.",
    );
    let mut leased = Gauge::new(
        "range_leases",
        "Leases in a range set. An ADD can reclaim the dead ones.",
    );
    for used in engine::range_use(host, inventory.records())? {
        let (network, range) = (&used.network, &used.set);
        *size.at(&[("network", network), ("range", range)]) = range.capacity();
        for (state, number) in [(Standing::Live, used.live), (Standing::Dead, used.dead)] {
            *leased.at(&[("network", network), ("range", range), ("state", &state)]) +=
                u128::from(number);
        }
    }
    Ok([size, leased])
}

fn of_events(host: &Host) -> Result<[Gauge; 2]> {
    let mut logged = Gauge::new(
        "logged_events",
        "Events in the log, which drops its oldest half when it is full.",
    );
    let mut latest = Gauge::new(
        "last_event_timestamp_seconds",
        "When the latest such event in the log happened.",
    );
    for action in [
        Action::Fail,
        Action::Repair,
        Action::Displace,
        Action::Reclaim,
    ] {
        logged.at(&[("action", &log::word(action))]);
    }
    for event in engine::events(host, &mut Cursor::default())? {
        let action = log::word(event.action);
        *logged.at(&[("action", &action)]) += 1;
        *latest.at(&[("action", &action)]) = event.unix_seconds.into();
    }
    Ok([logged, latest])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line() {
        let mut gauge = Gauge::new("x", "Help.");
        *gauge.at(&[("network", &"a\"} 9\n\\")]) += 1;
        assert_eq!(
            gauge.text().lines().last(),
            Some(r#"holdfast_x{network="a\"} 9\\n\\"} 1"#)
        );
    }
}
