//! The network configurations that runtimes will read. Our plugins judge their
//! own settings, through STATUS; no other plugin is given a call.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cni::json::{self, Field};
use cni::{Config, Invocation, Verb, Version};
use engine::DIAGNOSE;
use kernel::Release;
use plugins::{BUILTINS, checkpoint};
use serde_json::Value;
use settings::Settings;

use super::{Finding, Severity};
use crate::cli::Doctor;
use crate::config;

/// containerd's and Nomad's.
const USUAL_DIRECTORIES: [&str; 2] = ["/etc/cni/net.d", "/opt/cni/config"];
const EXTENSIONS: [&str; 3] = ["conflist", "conf", "json"];

pub(super) fn check(options: &Doctor, settings: &Settings) -> Result<Vec<Finding>> {
    let bad_settings = config::errors(settings);
    let mut reader = Reader {
        search_path: &options.cni_path,
        settings,
        is_ours: BTreeMap::new(),
        problems: Vec::new(),
        starved: Vec::new(),
        misspelt: Vec::new(),
    };
    let mut findings = Vec::new();
    let mut paths = options.config.clone();
    if paths.is_empty() {
        paths.extend(
            USUAL_DIRECTORIES
                .map(PathBuf::from)
                .into_iter()
                .filter(|path| path.exists()),
        );
    }
    for path in &paths {
        for file in files(path).with_context(|| format!("cannot list {path:?}"))? {
            if let Err(error) = reader.read(&file) {
                reader.problems.push(error.to_string());
            }
            // A bad setting has a finding of its own, and is not the fault of each list that it fails.
            (reader.problems)
                .retain(|problem| !bad_settings.iter().any(|bad| problem.contains(bad)));
            findings.push(Finding {
                severity: Severity::Error,
                kind: "config",
                summary: format!("an ADD with {} would fail", file.display()),
                details: std::mem::take(&mut reader.problems),
                cause: "the file has a mistake, or the host lacks something that it names",
                fix: "correct or remove the file; if its plugins are elsewhere, say so with --cni-path".into(),
            });
            findings.push(Finding {
                severity: Severity::Warning,
                kind: "capability",
                summary: format!("plugins inside checkpoint will not get what they ask for in {}", file.display()),
                details: std::mem::take(&mut reader.starved),
                cause: "a runtime fills in only the capabilities of the plugins that it runs itself",
                fix: "add each to the \"capabilities\" of checkpoint".into(),
            });
            findings.push(Finding {
                severity: Severity::Warning,
                kind: "misspelt",
                summary: format!("some keys in {} have no effect", file.display()),
                details: std::mem::take(&mut reader.misspelt),
                cause: "each is close to a key of its plugin, and is not the same",
                fix: "correct the keys".into(),
            });
        }
    }
    let foreign = reader.is_ours.iter().filter(|(_, is_ours)| !**is_ours);
    findings.push(Finding {
        severity: Severity::Warning,
        kind: "foreign-plugin",
        summary: "some plugins in use are not Holdfast's".into(),
        details: foreign.map(|(path, _)| path.display().to_string()).collect(),
        cause: "a package upgrade put the reference plugins back, or Holdfast is installed elsewhere",
        fix: "install Holdfast's plugins there again".into(),
    });
    findings.retain(|finding| !finding.details.is_empty());
    Ok(findings)
}

fn files(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<std::io::Result<Vec<_>>>()?;
    let is_config = |extension: &OsStr| EXTENSIONS.iter().any(|known| extension == *known);
    files.retain(|file| file.is_file() && file.extension().is_some_and(is_config));
    files.sort();
    Ok(files)
}

struct Reader<'a> {
    search_path: &'a str,
    settings: &'a Settings,
    /// Of each program that has the name of one of our plugins.
    is_ours: BTreeMap<PathBuf, bool>,
    problems: Vec<String>,
    starved: Vec<String>,
    misspelt: Vec<String>,
}

impl Reader<'_> {
    fn read(&mut self, file: &Path) -> Result<()> {
        let list = Config::parse(&fs::read(file)?)?;
        let (root, plugins) = (list.root(), list.get("plugins"));
        let is_a_list = file
            .extension()
            .is_some_and(|extension| extension == "conflist");
        if !is_a_list && root.has("type") {
            return self.plugin(&list, &root, None);
        }
        let plugins = plugins.each(Ok)?;
        if plugins.is_empty() {
            return Err(list.get("plugins").invalid("a list of plugins").into());
        }
        self.plugins(&list, &plugins, None);
        Ok(())
    }

    fn plugins(&mut self, list: &Config, plugins: &[Field], checkpoint: Option<&Field>) {
        for plugin in plugins {
            if let Err(error) = self.plugin(list, plugin, checkpoint) {
                self.problems.push(error.to_string());
            }
        }
    }

    /// `checkpoint` is the outermost one around the plugin, which is the one that the runtime sees.
    fn plugin(&mut self, list: &Config, plugin: &Field, checkpoint: Option<&Field>) -> Result<()> {
        let capabilities = plugin.get("capabilities");
        let names = capabilities
            .raw()
            .and_then(Value::as_object)
            .into_iter()
            .flatten();
        for (name, _) in names {
            if let Some(checkpoint) = checkpoint
                && capabilities.get(name).flag()?
                && !checkpoint.get("capabilities").get(name).flag()?
            {
                self.starved
                    .push(format!("{} has the capability {name:?}", plugin.path()));
            }
        }

        // STATUS came with the newest version. The settings mean the same in all.
        let mut input = plugin.raw().cloned().unwrap_or_default();
        json::set(&mut input, "name", list.network.clone().into());
        json::set(&mut input, "cniVersion", Version::NEWEST.to_string().into());
        json::set(&mut input, "plugins", Value::Null);
        let status = self.invocation(list, &plugin.get("type"), input)?;
        if status.plugin == checkpoint::DEFINITION.name {
            self.plugins(
                list,
                &plugin.get("plugins").each(Ok)?,
                checkpoint.or(Some(plugin)),
            );
        }
        let path = status.locate()?;
        let mut ours = BUILTINS.iter().copied().chain([&checkpoint::DEFINITION]);
        if !ours.any(|one| one.name == status.plugin) || !self.is_ours(path)? {
            let ipam = plugin.get("ipam").get("type");
            if ipam.is_set() {
                self.invocation(list, &ipam, Value::Null)?.locate()?;
            }
            return Ok(());
        }
        let entry = plugin.raw().unwrap_or(&Value::Null);
        for mut one in self.settings.overrides.misspellings(&status.plugin, entry) {
            one.key = plugin.get(&one.key).path().to_string();
            self.misspelt.push(one.to_string());
        }
        Ok(status.call(Verb::Status, None, None, &[(DIAGNOSE, "1".into())])?)
    }

    fn invocation(&self, list: &Config, kind: &Field, input: Value) -> Result<Invocation> {
        Ok(Invocation {
            search_path: self.search_path.into(),
            ..Invocation::new(list, kind, input)?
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
