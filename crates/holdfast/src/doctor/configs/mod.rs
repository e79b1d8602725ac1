//! The network configurations that runtimes will read. Our plugins judge their
//! own settings, through STATUS; no other plugin is given a call.

mod overlap;
mod remarks;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cni::conflist;
use cni::json::{self, Field};
use cni::{Config, Invocation, Verb, Version};
use engine::{DIAGNOSE, Host};
use kernel::Release;
use model::{Definition, Part};
use plugins::checkpoint;
use serde_json::Value;

use self::remarks::Remark;
use super::{Finding, Severity};
use crate::cli::{self, Doctor};
use crate::podman;

/// `known` are the host's findings. What they say is not the fault of each list that it fails.
pub(super) fn check(host: &Host, options: &Doctor, known: &[Finding]) -> Result<Vec<Finding>> {
    let known = Vec::from_iter(known.iter().flat_map(|finding| &finding.details));
    let mut paths = options.config.clone();
    if paths.is_empty() {
        paths.extend(conflist::USUAL_DIRECTORIES.map(PathBuf::from));
        paths.retain(|path| path.exists());
    }
    let (mut findings, mut is_ours) = (Vec::new(), BTreeMap::new());
    for path in &paths {
        for file in conflist::at(path).with_context(|| format!("cannot list {path:?}"))? {
            let mut reader = Reader {
                host,
                search_path: options.cni_path.clone(),
                is_ours: &mut is_ours,
                remarks: BTreeMap::new(),
            };
            if let Err(error) = reader.read(&file) {
                reader.remark(Remark::Fails, [format!("{error:#}")]);
            }
            for (remark, mut details) in reader.remarks {
                details.retain(|detail| !known.iter().any(|known| detail.contains(*known)));
                findings.push(remark.about(&file, details));
            }
        }
    }
    let foreign = is_ours.iter().filter(|(_, is_ours)| !**is_ours);
    findings.push(Finding {
        severity: Severity::Warning,
        kind: "foreign-plugin",
        summary: "some plugins in use are not Holdfast's".into(),
        details: foreign.map(|(path, _)| path.display().to_string()).collect(),
        cause: "an installer has put them in the place of Holdfast's, or the runtime finds them first",
        fix: "install Holdfast's there, or put its directory first on the runtime's path (for \
              Podman, cni_plugin_dirs in containers.conf)"
            .into(),
    });
    findings.retain(|finding| !finding.details.is_empty());
    Ok(findings)
}

/// Of one file.
struct Reader<'a> {
    host: &'a Host,
    search_path: String,
    /// Of each program that has the name of one of our plugins.
    is_ours: &'a mut BTreeMap<PathBuf, bool>,
    remarks: BTreeMap<Remark, Vec<String>>,
}

impl Reader<'_> {
    fn remark(&mut self, remark: Remark, details: impl IntoIterator<Item = String>) {
        self.remarks.entry(remark).or_default().extend(details);
    }

    fn read(&mut self, file: &Path) -> Result<()> {
        let list = conflist::read(file)?;
        let plugins = match list.root() {
            root if !conflist::is_a_list(file) && root.has("type") => vec![root],
            root => root.get("plugins").each(Ok)?,
        };
        if plugins.is_empty() {
            return Err(list.get("plugins").invalid("a list of plugins").into());
        }
        if self.search_path == cli::CNI_PATH && podman::owns(file, &list, &plugins)? {
            self.search_path = podman::search_path()?;
        }
        self.plugins(&list, &plugins, None);
        Ok(())
    }

    fn plugins(&mut self, list: &Config, plugins: &[Field], checkpoint: Option<&Field>) {
        for plugin in plugins {
            if let Err(error) = self.plugin(list, plugin, checkpoint) {
                self.remark(Remark::Fails, [error.to_string()]);
            }
        }
    }

    /// `checkpoint` is the outermost one around the plugin, which is the one that the runtime sees.
    fn plugin(&mut self, list: &Config, plugin: &Field, checkpoint: Option<&Field>) -> Result<()> {
        if let Some(checkpoint) = checkpoint {
            let withheld = cni::capabilities::withheld(plugin, checkpoint)?.into_iter();
            let words = |name| format!("{} has the capability {name:?}", plugin.path());
            self.remark(Remark::CapabilityNotPassedOn, withheld.map(words));
        }
        // STATUS came with the newest version. The settings mean the same in all.
        let mut input = plugin.raw().cloned().unwrap_or_default();
        json::set(&mut input, "name", list.network.clone().into());
        json::set(&mut input, "cniVersion", Version::NEWEST.to_string().into());
        json::set(&mut input, "plugins", Value::Null);
        let status = self.invocation(list, &plugin.get("type"), input)?;
        if status.plugin == checkpoint::DEFINITION.name {
            let inner = plugin.get("plugins").each(Ok)?;
            self.plugins(list, &inner, checkpoint.or(Some(plugin)));
        }
        let path = status.locate()?;
        match plugins::named(&status.plugin) {
            Some(definition) if self.is_ours(path)? => {
                return self.own(definition, plugin, &status);
            }
            _ => {}
        }
        let ipam = plugin.get("ipam").get("type");
        if ipam.is_set() {
            self.invocation(list, &ipam, Value::Null)?.locate()?;
        }
        Ok(())
    }

    fn own(&mut self, definition: &Definition, plugin: &Field, status: &Invocation) -> Result<()> {
        let overrides = &self.host.settings.overrides;
        let entry = plugin.raw().unwrap_or(&Value::Null);
        for mut one in overrides.misspellings(definition.name, entry) {
            one.key = plugin.get(&one.key).path().into();
            self.remark(Remark::Misspelt, [one.to_string()]);
        }
        let capability = plugin.get("capabilities").get("portMappings");
        if definition.part == Part::Ports && !capability.flag()? && !plugin.has("runtimeConfig") {
            let words = format!("{} is not true", capability.path());
            self.remark(Remark::NoPortMappings, [words]);
        }
        status.call(Verb::Status, None, None, &[(DIAGNOSE, "1".into())])?;
        if definition.part == Part::Interface {
            let config = status.config()?;
            let config = overrides.apply(definition.name, &config).unwrap_or(config);
            self.remark(
                Remark::Overlap,
                overlap::find(self.host, definition, &config)?,
            );
        }
        Ok(())
    }

    fn invocation(&self, list: &Config, kind: &Field, input: Value) -> Result<Invocation> {
        Ok(Invocation {
            search_path: self.search_path.clone(),
            ..Invocation::new(list, kind, &input)?
        })
    }

    fn is_ours(&mut self, path: PathBuf) -> Result<bool> {
        if let Some(&known) = self.is_ours.get(&path) {
            return Ok(known);
        }
        let is_ours = Release::of(&path)? != Release::None;
        self.is_ours.insert(path, is_ours);
        Ok(is_ours)
    }
}
