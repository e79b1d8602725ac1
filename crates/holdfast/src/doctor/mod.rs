//! `holdfast doctor`. Nothing under here makes a change that lasts.

mod attachments;
mod broken;
mod capacity;
mod configs;
mod dhcp;
mod drops;
mod firewall;
mod leftovers;
mod neighbours;
mod settings;

use std::process::ExitCode;

use anyhow::Result;
use engine::Host;
use serde::Serialize;

use crate::cli::Doctor;
use crate::inventory::Inventory;
use crate::output::{
    self, BAD, DOUBTFUL, FAINT, GOOD, PLAIN, STRONG, count, labelled, plain, styled,
};

/// The JSON has them all.
const DETAILS_SHOWN: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// A running container's network is broken, or an ADD could not succeed.
    Error,
    Warning,
    /// No fault, but worth knowing when one is looked for.
    Note,
}

#[derive(Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// For scripts: unlike the other texts, it stays the same between releases.
    pub kind: &'static str,
    summary: String,
    details: Vec<String>,
    cause: &'static str,
    fix: String,
}

/// What is wrong with the host. The configuration files are not read, and no probe is sent.
pub fn findings(host: &Host, inventory: &Inventory) -> Vec<Finding> {
    let checks = [
        ("settings", Ok(settings::check(host))),
        ("locks", capacity::stuck_lock(host)),
        ("containers", Ok(broken::check(host, inventory))),
        ("attachments", attachments::check(host, inventory)),
        ("capacity", capacity::check(host, inventory)),
        ("DHCP leases", dhcp::check(host, inventory)),
        ("firewall", firewall::check(host, inventory)),
        ("routes", neighbours::check(host, inventory)),
        ("leftovers", leftovers::check(host, inventory)),
    ];
    let outcomes = checks.into_iter();
    outcomes
        .flat_map(|(subject, found)| or_unchecked(subject, found))
        .collect()
}

fn or_unchecked(subject: &str, found: Result<Vec<Finding>>) -> Vec<Finding> {
    found.unwrap_or_else(|error| vec![unchecked(subject, &error)])
}

pub fn run(options: &Doctor) -> Result<ExitCode> {
    let host = crate::open_host()?;
    let inventory = Inventory::take(&host)?;
    let mut findings = findings(&host, &inventory);
    let of_configs = configs::check(&host, options, &findings);
    // A probe would only meet what has been found already.
    if !(findings.iter()).any(|one| [broken::KIND, drops::KIND].contains(&one.kind)) {
        findings.extend(or_unchecked("firewall", drops::check(&host, &inventory)));
    }
    findings.extend(or_unchecked("network configurations", of_configs));
    findings.sort_by_key(|finding| finding.severity);

    let errors = findings
        .iter()
        .filter(|one| one.severity == Severity::Error)
        .count();
    let text = if options.json {
        output::json(&findings)?
    } else {
        report(&findings, errors, inventory.attachments.len())
    };
    output::print(&text)?;
    Ok(output::exit_code(errors == 0))
}

fn report(findings: &[Finding], errors: usize, attachments: usize) -> String {
    let warnings = findings
        .iter()
        .filter(|one| one.severity == Severity::Warning);
    let tally = match (errors, warnings.count()) {
        (0, 0) => styled(GOOD, "no problems"),
        (errors, warnings) => format!("{}, {}", count(errors, "error"), count(warnings, "warning")),
    };
    let mut text: String = findings.iter().map(Finding::paragraph).collect();
    text += &format!("{} checked: {tally}\n", count(attachments, "attachment"));
    let broken = findings
        .iter()
        .filter(|one| one.kind == broken::KIND)
        .count();
    if broken > 1 {
        text += "`holdfast repair` mends every broken attachment at once\n";
    }
    text
}

/// A check that cannot run must neither hide the others nor pass for a clean one.
fn unchecked(subject: &str, error: &anyhow::Error) -> Finding {
    Finding {
        severity: Severity::Error,
        kind: "unchecked",
        summary: format!("cannot check the {subject}"),
        details: vec![format!("{error:#}")],
        cause: "a file, a program or the kernel refused",
        fix: "mend what the message names, and run this again as root".into(),
    }
}

impl Finding {
    fn paragraph(&self) -> String {
        let label = match self.severity {
            Severity::Error => styled(BAD.bold(), "error:"),
            Severity::Warning => styled(DOUBTFUL.bold(), "warning:"),
            Severity::Note => styled(STRONG, "note:"),
        };
        let mut text = labelled(&(label + " "), STRONG, &self.summary);
        for detail in output::at_most(DETAILS_SHOWN, &self.details) {
            text += &labelled("  - ", PLAIN, &detail);
        }
        text += &labelled(
            &format!("  {} ", styled(FAINT, "cause:")),
            PLAIN,
            self.cause,
        );
        // It may be a command, which has to stay on one line to be pasted.
        text + &format!("  {}   {}\n\n", styled(FAINT, "fix:"), plain(&self.fix))
    }
}
