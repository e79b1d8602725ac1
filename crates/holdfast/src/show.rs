//! `holdfast show`

use anyhow::Result;
use engine::{Depth, Host};
use journal::Cursor;
use model::{Part, Record, Spec};
use netfilter::{Backend, Forwarding, PortMappings};
use serde::Serialize;

use crate::cli::Show;
use crate::inventory::{Attachment, Inventory};
use crate::log::Line;
use crate::output::{self, BAD, GOOD, STRONG, plain, styled};
use crate::summary::{Summary, list, port_words};

/// Of a list that may run to thousands. The JSON has them all.
const LINES_SHOWN: usize = 20;

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    summary: Summary,
    parts: Vec<Comparison>,
    history: Vec<Line>,
}

#[derive(Serialize)]
struct Comparison {
    part: &'static str,
    wanted: Vec<String>,
    /// `None` if the container has gone or a call is at work, so that there is nothing to compare.
    differences: Option<Vec<String>>,
}

pub fn run(options: &Show) -> Result<()> {
    let host = &crate::open_host()?;
    let inventory = Inventory::take(host)?
        .with_warnings()
        .narrowed(Some(&options.id))?;
    let events = engine::events(host, &mut Cursor::default())?;
    let mut reports = Vec::new();
    for attachment in &inventory.attachments {
        let summary = Summary::of(attachment);
        let history = events.iter().filter(|event| event.id == *attachment.id());
        reports.push(Report {
            parts: compare(host, attachment, &summary)?,
            history: history.map(Line::from).collect(),
            summary,
        });
    }
    let text = if options.json {
        output::json(&reports)?
    } else {
        let pages: Result<Vec<_>> = reports.iter().map(Report::page).collect();
        pages?.join("\n")
    };
    output::print(&text).map(drop)
}

fn compare(host: &Host, attachment: &Attachment, summary: &Summary) -> Result<Vec<Comparison>> {
    let found = if attachment.standing.should_work() {
        attachment.examine(host, Depth::Delegates)?
    } else {
        None
    };
    let comparison = |part| {
        let differences = found.as_ref().map(|found| {
            let of_part = found.iter().filter(|one| one.resource.part() == part);
            of_part.map(ToString::to_string).collect::<Vec<_>>()
        });
        // In a new namespace, only the interface has been looked for.
        let was_examined = attachment.new_sandbox.is_none() || part == Part::Interface;
        let (name, wanted) = wanted(&attachment.record, summary, part);
        let matters = !wanted.is_empty() || differences.iter().flatten().next().is_some();
        matters.then_some(Comparison {
            part: name,
            wanted,
            differences: differences.filter(|_| was_examined),
        })
    };
    Ok(Part::HELD.into_iter().filter_map(comparison).collect())
}

/// Scripts rely on the parts' names.
fn wanted(record: &Record, summary: &Summary, part: Part) -> (&'static str, Vec<String>) {
    let spec = record.spec();
    let adjustment = || {
        let edits = record.edits().filter(|edit| edit.part() == part);
        Spec::of(edits).adjustments_in_words()
    };
    match part {
        Part::Leases => {
            let files = spec.leases.iter().flat_map(|leases| {
                let directory = leases.directory.display();
                leases
                    .addresses
                    .iter()
                    .map(move |address| format!("{directory}/{address}"))
            });
            ("leases", files.collect())
        }
        Part::Interface | Part::Loopback => ("interface", interface(&spec, &record.id.ifname)),
        Part::Overrides => ("overrides", adjustment()),
        Part::RateLimits => ("limits", adjustment()),
        Part::PolicyRouting => ("routing", adjustment()),
        Part::Forwarding => (
            "forwarding",
            spec.forwarding.iter().flat_map(forwarding).collect(),
        ),
        Part::Ports => {
            let backend = |ports: &PortMappings| format!("NAT in {}", name_of(ports.backend));
            let mut lines = Vec::from_iter(spec.ports.iter().map(backend));
            lines.dedup();
            lines.extend(port_words(&summary.ports));
            ("ports", lines)
        }
        Part::FinalResult => {
            let result = spec
                .final_result
                .map(|one| format!("result with {}", list(&one.addresses)));
            let calls = record.chains.iter().flat_map(|chain| &chain.calls);
            let plugins = calls.map(|call| format!("plugin {}", call.configured.plugin));
            ("checkpoint", result.into_iter().chain(plugins).collect())
        }
    }
}

fn interface(spec: &Spec, ifname: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(
        spec.container_mac()
            .map(|mac| format!("{ifname} with MAC {mac}")),
    );
    lines.extend(spec.wiring_in_words());
    if let Some(granted) = &spec.granted {
        lines.extend(granted.ips.iter().map(|ip| match ip.gateway {
            Some(gateway) => format!("{} via {gateway}", ip.address),
            None => ip.address.to_string(),
        }));
        // A later plugin may have taken some away.
        let kept = spec
            .link(&model::LinkId::Container)
            .map_or(&[][..], |link| &link.routes);
        let routes = granted.routes.iter().zip(granted.complete_routes());
        let routes = routes.filter(|(_, complete)| kept.contains(complete));
        lines.extend(routes.map(|(route, _)| format!("route {route}")));
    }
    lines.extend(
        spec.masquerade
            .map(|backend| format!("masquerade in {}", name_of(backend))),
    );
    let excluded = spec.unmasqueraded.iter();
    lines.extend(excluded.map(|subnet| format!("no masquerade towards {subnet}")));
    lines
}

fn forwarding(forwarding: &Forwarding) -> Vec<String> {
    let zone = forwarding
        .zone
        .iter()
        .map(|zone| format!("firewalld zone {zone}"));
    let chain = &*forwarding.admin_chain;
    let passages =
        (forwarding.passages.iter()).map(|one| format!("{} through {chain}", one.flavour));
    let published = (forwarding.admits_published).then(|| "published ports are let in".into());
    zone.chain(passages).chain(published).collect()
}

fn name_of(backend: Backend) -> String {
    match backend {
        Backend::Nftables => "nftables".into(),
        Backend::Iptables(flavour) => flavour.to_string(),
    }
}

impl Report {
    fn page(&self) -> Result<String> {
        let one = &self.summary;
        let facts = [
            ("Container", plain(&one.container)),
            (
                "Network",
                plain(format_args!("{} as {}", one.network, one.interface)),
            ),
            ("Job/pod", plain(one.workload.as_deref().unwrap_or("-"))),
            ("State", styled(one.state.style(), one.state)),
            ("Added", plain(&one.added)),
            ("Namespace", plain(&one.netns)),
        ];
        let facts = output::table(facts.map(|(title, value)| [styled(STRONG, title), value]))?;
        let heading = output::heading(["PART", "WANTED", "ACTUAL"]);
        let parts = output::table(
            [heading]
                .into_iter()
                .chain(self.parts.iter().flat_map(Comparison::rows)),
        )?;
        let recent = self
            .history
            .iter()
            .skip(self.history.len().saturating_sub(LINES_SHOWN));
        let events =
            recent.map(|line| [plain(&line.time), line.styled_action(), plain(&line.detail)]);
        let heading = output::heading(["TIME", "EVENT", "DETAIL"]);
        let history = output::table([heading].into_iter().chain(events))?;
        Ok([facts, parts, history].join("\n"))
    }
}

impl Comparison {
    fn rows(&self) -> Vec<[String; 3]> {
        let wanted: Vec<_> = output::at_most(LINES_SHOWN, &self.wanted)
            .iter()
            .map(plain)
            .collect();
        let actual = match self.differences.as_deref() {
            None => vec![plain("-")],
            Some([]) => vec![styled(GOOD, "as wanted")],
            Some(differences) => {
                let shown = output::at_most(LINES_SHOWN, differences);
                shown.iter().map(|text| styled(BAD, text)).collect()
            }
        };
        let columns = [vec![plain(self.part)], wanted, actual];
        let height = columns.iter().map(Vec::len).max().unwrap_or_default();
        let row = |index| {
            columns
                .each_ref()
                .map(|cells| cells.get(index).cloned().unwrap_or_default())
        };
        (0..height).map(row).collect()
    }
}
