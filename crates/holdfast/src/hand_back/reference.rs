//! The plugins that are to take over: whether they are installed, and where they would put NAT.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cni::{Args, Invocation};
use kernel::{Release, program};
use model::{BackendKind, Need, Part, Record};
use netfilter::{Backend, Flavour};
use ops::ReferenceBackends;
use plugins::{BUILTINS, checkpoint, host_local};

use crate::inventory::Inventory;

pub struct Reference {
    /// The plugins that the records need, and that are missing or still Holdfast's.
    pub lacking: Vec<String>,
    /// For each of the others that may do NAT, whether it has an nftables back end.
    has_nftables: BTreeMap<String, bool>,
    has_iptables: bool,
}

impl Reference {
    pub fn find(inventory: &Inventory, search_path: &str) -> Result<Self> {
        let records = || inventory.running().map(|one| &one.record);
        let mut doing_nat = BTreeSet::new();
        for record in records() {
            let parts = [Part::Interface, Part::Ports].into_iter();
            doing_nat.extend(parts.filter_map(|part| plugin_of(record, part)));
        }
        let mut reference = Self {
            lacking: Vec::new(),
            has_nftables: BTreeMap::new(),
            has_iptables: Flavour::of_host()?.is_some(),
        };
        for name in plugins_needed_by(records()) {
            match locate(name, search_path) {
                Some(file) if Release::of(&file)? == Release::None => {
                    if doing_nat.contains(name) {
                        let has_it = has_nftables(&file)?;
                        reference.has_nftables.insert(name.into(), has_it);
                    }
                }
                _ => reference.lacking.push(name.into()),
            }
        }
        Ok(reference)
    }

    /// `list` has the plugins' inputs, as far as they are known.
    pub fn backends(&self, record: &Record, list: &[&Invocation]) -> ReferenceBackends {
        let backend = |part| {
            let name = plugin_of(record, part).unwrap_or_default();
            let input = list.iter().rfind(|plugin| plugin.plugin == name);
            let named = input.and_then(|input| named_backend(input));
            let has_nftables = self.has_nftables.get(name).is_none_or(|&has_it| has_it);
            let implied = (part == Part::Ports).then(|| implied_backend(record));
            choose(named.or(implied.flatten()), has_nftables, self.has_iptables)
        };
        ReferenceBackends {
            masquerade: backend(Part::Interface),
            ports: backend(Part::Ports),
        }
    }
}

/// Those of the reference that have to take over.
pub fn plugins_needed_by<'a>(records: impl Iterator<Item = &'a Record>) -> BTreeSet<&'a str> {
    let mut needed = BTreeSet::new();
    for record in records {
        needed.extend(record.steps.iter().map(|step| &*step.slot.plugin));
        needed.extend(record.leases().map(|_| host_local::NAME));
        needed.extend(
            record
                .external_ipam()
                .map(|one| &*one.plugin)
                .filter(|&name| name == dhcp::PLUGIN),
        );
    }
    // The reference has none, and ours needs no journal.
    needed.remove(checkpoint::DEFINITION.name);
    needed
}

/// A release without an nftables back end ignores the key that names one.
fn choose(named: Option<BackendKind>, has_nftables: bool, has_iptables: bool) -> BackendKind {
    match named {
        _ if !has_nftables => BackendKind::Iptables,
        Some(named) => named,
        None if has_iptables => BackendKind::Iptables,
        None => BackendKind::Nftables,
    }
}

fn plugin_of(record: &Record, part: Part) -> Option<&str> {
    let mut steps = record.steps.iter();
    let step = steps.find(|step| step.edits.iter().any(|edit| edit.part() == part))?;
    Some(&step.slot.plugin)
}

fn named_backend(input: &Invocation) -> Option<BackendKind> {
    let definition = BUILTINS.iter().find(|one| one.name == input.plugin)?;
    let args = Args(input.args.clone());
    let plugin = (definition.read)(&input.config().ok()?, Some(&args)).ok()?;
    plugin.needs().into_iter().find_map(|need| match need {
        Need::Nat(named) => named,
        _ => None,
    })
}

/// Conditions are in the words of one back end.
fn implied_backend(record: &Record) -> Option<BackendKind> {
    (record.ports().iter())
        .any(|ports| ports.has_conditions() && ports.backend == Backend::Nftables)
        .then_some(BackendKind::Nftables)
}

fn locate(name: &str, search_path: &str) -> Option<PathBuf> {
    let plugin = Invocation {
        plugin: name.into(),
        search_path: search_path.into(),
        args: String::new(),
        input: String::new(),
    };
    plugin.locate().ok()
}

/// That back end came with the release that first spoke CNI 1.1.0. Distributions' builds have no
/// version in their banner.
fn has_nftables(file: &Path) -> Result<bool> {
    let failed = || format!("cannot ask {file:?} for its versions");
    let mut command = Command::new(file);
    let input = br#"{"cniVersion":"1.0.0"}"#;
    let output = program::run(
        command.env("CNI_COMMAND", "VERSION"),
        input,
        cni::json::SIZE_LIMIT,
    )
    .with_context(failed)?;
    ensure!(output.status.success(), "{}: {}", failed(), output.status);
    let answer = cni::json::parse("its answer", &output.stdout).with_context(failed)?;
    let versions = cni::json::Field::root(&answer).get("supportedVersions");
    Ok(versions.texts()?.iter().any(|version| version == "1.1.0"))
}

#[cfg(test)]
mod tests {
    use BackendKind::{Iptables, Nftables};

    use super::*;

    #[test]
    fn the_reference_prefers_iptables_and_an_old_one_has_nothing_else() {
        assert_eq!(choose(None, true, true), Iptables);
        assert_eq!(choose(None, true, false), Nftables);
        assert_eq!(choose(Some(Nftables), true, true), Nftables);
        assert_eq!(choose(Some(Nftables), false, true), Iptables);
    }
}
