//! `holdfast metrics`

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;

use anyhow::{Context, Result};
use clap::ValueEnum;
use dhcp::{Condition, Leases};
use engine::{Action, Counter, Depth, Host};
use journal::{Cursor, if_present};

use crate::doctor::{self, Severity};
use crate::inventory::{Inventory, Standing};
use crate::summary::Summary;
use crate::{log, output};

struct Metric {
    name: &'static str,
    kind: &'static str,
    help: &'static str,
    samples: BTreeMap<String, u128>,
}

type Labels<'a> = &'a [(&'a str, &'a dyn Display)];

impl Metric {
    fn gauge(name: &'static str, help: &'static str) -> Self {
        Self {
            name,
            kind: "gauge",
            help,
            samples: BTreeMap::new(),
        }
    }

    fn counter(name: &'static str, help: &'static str) -> Self {
        Self {
            kind: "counter",
            ..Self::gauge(name, help)
        }
    }

    /// Gives it one sample without labels, if there is a value.
    fn with(mut self, value: Option<u64>) -> Self {
        if let Some(value) = value {
            *self.at(&[]) = value.into();
        }
        self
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
        let Self {
            name, kind, help, ..
        } = self;
        let mut text = format!("# HELP holdfast_{name} {help}\n# TYPE holdfast_{name} {kind}\n");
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
    output::print(&text(&host, ops::last_look(&host)?)?).map(drop)
}

/// `last_look` is when `watch` last looked at every attachment, in Unix seconds.
pub fn text(host: &Host, last_look: Option<u64>) -> Result<String> {
    let inventory = Inventory::take(host)?;
    // First, so that only the attachments with a difference are examined twice.
    let findings = of_findings(host, &inventory);
    let mut metrics = of_attachments(host, &inventory);
    metrics.extend(of_ranges(host, &inventory)?);
    metrics.push(of_dhcp(host)?);
    metrics.extend(of_events(host)?);
    metrics.extend(of_counters(host)?);
    metrics.push(findings);
    metrics.extend(of_conntrack()?);
    let looked = Metric::gauge(
        "watch_last_look_timestamp_seconds",
        "When holdfast watch last looked at every attachment.",
    );
    let mut build = Metric::gauge("build_info", "The version of the holdfast command.");
    *build.at(&[("version", &env!("CARGO_PKG_VERSION"))]) = 1;
    metrics.extend([looked.with(last_look), build]);
    Ok(metrics.iter().map(Metric::text).collect())
}

fn of_counters(host: &Host) -> Result<Vec<Metric>> {
    let counters = [
        (
            Counter::Adds,
            "adds_total",
            "ADDs since the boot, each counted once for its list of plugins.",
        ),
        (
            Counter::Failures,
            "failures_total",
            "ADDs and reclaims that have failed since the boot.",
        ),
        (
            Counter::Repairs,
            "repairs_total",
            "Repairs of attachments since the boot.",
        ),
        (
            Counter::Reclaims,
            "reclaims_total",
            "Attachments removed without a DEL since the boot.",
        ),
    ];
    let read = |(counter, name, help): (Counter, _, _)| {
        Ok(Metric::counter(name, help).with(Some(counter.read(host)?)))
    };
    counters.into_iter().map(read).collect()
}

fn of_findings(host: &Host, inventory: &Inventory) -> Metric {
    let mut findings = Metric::gauge(
        "findings",
        "What holdfast doctor finds, without reading configurations or sending a probe.",
    );
    for finding in doctor::findings(host, inventory) {
        let severity = match finding.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
            Severity::Note => continue,
        };
        *findings.at(&[("kind", &finding.kind), ("severity", &severity)]) += 1;
    }
    findings
}

/// They have no samples until the kernel has loaded conntrack.
fn of_conntrack() -> Result<[Metric; 2]> {
    let read = |name| -> Result<Option<u64>> {
        let path = format!("/proc/sys/net/netfilter/nf_conntrack_{name}");
        let parse = |text: String| text.trim().parse().map_err(std::io::Error::other);
        if_present(fs::read_to_string(&path).and_then(parse))
            .with_context(|| format!("cannot read {path}"))
    };
    let entries = Metric::gauge("conntrack_entries", "Connections that the host tracks.");
    let limit = Metric::gauge("conntrack_entries_limit", "How many it can track.");
    Ok([entries.with(read("count")?), limit.with(read("max")?)])
}

fn of_attachments(host: &Host, inventory: &Inventory) -> Vec<Metric> {
    let mut states = Metric::gauge("attachments", "Attachments in the journal.");
    let mut drifted = Metric::gauge(
        "drifted_attachments",
        "Attachments of running containers that differ from the journal.",
    );
    let mut displaced = Metric::gauge(
        "displaced_ports",
        "Port mappings of running containers that a newer one has taken.",
    );
    let mut damaged = Metric::gauge(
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
            if !attachment.has_passed.get() {
                // One that cannot even be examined is not known to work.
                let found = attachment.faults(host, Depth::Own).map_err(output::warn);
                *drifted += u128::from(
                    !found.is_ok_and(|found| found.is_none_or(|found| found.is_empty())),
                );
            }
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

fn of_ranges(host: &Host, inventory: &Inventory) -> Result<[Metric; 2]> {
    let mut size = Metric::gauge(
        "range_addresses",
        "Addresses that a range set can give out.",
    );
    let mut leased = Metric::gauge(
        "range_leases",
        "Leases in a range set. An ADD can reclaim the dead ones.",
    );
    for used in ops::range_use(host, inventory.records())? {
        let (network, range) = (&used.network, &used.set);
        *size.at(&[("network", network), ("range", range)]) = range.capacity();
        for (state, number) in [(Standing::Live, used.live), (Standing::Dead, used.dead)] {
            *leased.at(&[("network", network), ("range", range), ("state", &state)]) +=
                u128::from(number);
        }
    }
    Ok([size, leased])
}

fn of_dhcp(host: &Host) -> Result<Metric> {
    let mut leases = Metric::gauge("dhcp_leases", "DHCP leases of running containers.");
    let states = [
        (Condition::Bound, "bound"),
        (Condition::Failing, "failing"),
        (Condition::Lost, "lost"),
        (Condition::Unattended, "unattended"),
    ];
    for (lease, condition) in dhcp::survey(&Leases::below(host.state_directory()))? {
        for (one, state) in states {
            *leases.at(&[("network", &lease.id.network), ("state", &state)]) +=
                u128::from(one == condition);
        }
    }
    Ok(leases)
}

fn of_events(host: &Host) -> Result<[Metric; 2]> {
    let mut logged = Metric::gauge(
        "logged_events",
        "Events in the log, which drops its oldest half when it is full.",
    );
    let mut latest = Metric::gauge(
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
        let mut gauge = Metric::gauge("x", "Help.");
        *gauge.at(&[("network", &"a\"} 9\n\\")]) += 1;
        assert_eq!(
            gauge.text().lines().last(),
            Some(r#"holdfast_x{network="a\"} 9\\n\\"} 1"#)
        );
    }
}
