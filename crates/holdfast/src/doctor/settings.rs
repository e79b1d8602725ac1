//! The settings file and the `HOLDFAST_` variables.

use engine::Host;

use super::{Finding, Severity};
use crate::config;

pub(super) fn check(host: &Host) -> Vec<Finding> {
    let (settings, in_use) = (&host.settings, host.state_directory());
    let former = (in_use != settings.state_directory)
        .then(|| format!("the journals are still in {in_use:?}"));
    // One that is close to no setting is likely another program's.
    let misspelt = (settings.unknown_variables.iter()).filter(|one| one.likely.is_some());
    let mut findings = vec![
        Finding {
            severity: Severity::Error,
            kind: "unavailable",
            summary: "a bad setting fails new ADDs; running containers are not affected".into(),
            details: config::errors(settings),
            cause: "the settings file or a HOLDFAST_ variable has a mistake",
            fix: "correct it, and check with `holdfast config`".into(),
        },
        Finding {
            severity: Severity::Warning,
            kind: "misspelt",
            summary: "a variable has no effect".into(),
            details: misspelt.map(ToString::to_string).collect(),
            cause: "its name is close to a setting's, and is not the same",
            fix: "correct the name, or move the setting to the settings file".into(),
        },
        Finding {
            severity: Severity::Note,
            kind: "state-dir",
            summary: "the new state_dir is not in use yet".into(),
            details: Vec::from_iter(former),
            cause: "attachments were made before it was changed, and would lose their records",
            fix: "none is needed: it is used once those have gone, or after a reboot".into(),
        },
    ];
    findings.retain(|finding| !finding.details.is_empty());
    findings
}
