//! The calls that libcni caches: a file for each attachment, written after ADD and removed after DEL.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use cni::json::{self, Field};
use cni::{Args, AttachmentId, CniResult, Invocation, LinkName, Target};
use engine::CachedCall;
use journal::if_present;
use plugins::checkpoint::{self, Checkpoint};
use serde_json::{Map, Value};

use crate::cli::{self, Places};
use crate::{conflist, podman};

/// Far above a call with every port mapped.
const LARGEST: u64 = 64 << 20;

#[derive(Default)]
pub struct Cache {
    /// Newest first.
    pub calls: Vec<CachedCall>,
    /// What is wrong with each other file.
    pub unreadable: Vec<String>,
}

impl Cache {
    pub fn read(places: &Places) -> Result<Self> {
        let mut entries = Vec::new();
        for directory in &places.cache {
            let listing = if_present(
                fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>),
            );
            entries.extend(
                listing
                    .with_context(|| format!("cannot list {directory:?}"))?
                    .into_iter()
                    .flatten(),
            );
        }
        let (mut calls, mut unreadable) = (Vec::new(), Vec::new());
        for path in entries.iter().map(fs::DirEntry::path) {
            match read_file(&path, places) {
                Ok(call) => calls.push(call),
                // Its DEL has just come.
                Err(_) if !path.exists() => {}
                Err(error) => unreadable.push(format!("cannot use {path:?}: {error:#}")),
            }
        }
        calls.sort_by_key(|&(written, _)| Reverse(written));
        unreadable.sort();
        let calls = calls.into_iter().map(|(_, call)| call).collect();
        Ok(Self { calls, unreadable })
    }
}

/// `None` unless its call is cached, and can be read.
pub fn call_of(id: &AttachmentId, places: &Places) -> Option<CachedCall> {
    let read = |directory: &PathBuf| read_file(&directory.join(file_name(id)), places).ok();
    places.cache.iter().find_map(read).map(|(_, call)| call)
}

fn file_name(id: &AttachmentId) -> String {
    format!("{}-{}-{}", id.network, id.container, id.ifname)
}

fn read_file(path: &Path, places: &Places) -> Result<(SystemTime, CachedCall)> {
    // Opening a pipe would block.
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a plain file");
    ensure!(metadata.len() <= LARGEST, "it is too large");
    let written = metadata.modified()?;
    let since_epoch = written.duration_since(SystemTime::UNIX_EPOCH);
    let unix_seconds = since_epoch.unwrap_or_default().as_secs();
    let call = parse(&fs::read(path)?, places, unix_seconds)?;
    let name = file_name(&call.target.id);
    // No DEL would remove a copy.
    ensure!(path.ends_with(name), "it is not named after its attachment");
    Ok((written, call))
}

fn parse(bytes: &[u8], places: &Places, unix_seconds: u64) -> Result<CachedCall> {
    let document: Value = serde_json::from_slice(bytes).context("it is not JSON")?;
    let entry = Field::root(&document);
    let text = |key| entry.get(key).text().map(Option::unwrap_or_default);
    // The oldest files are a bare result.
    ensure!(text("kind")? == "cniCacheV1", "it has no configuration");
    let (network, ifname) = (text("networkName")?, text("ifName")?);
    let id = AttachmentId::new(network, text("containerId")?, ifname);
    let id = id.filter(|_| LinkName::new(ifname).is_some());
    let id = id.context("it has no valid containerId and ifName")?;
    let result = CniResult::read(&entry.get("result"))?;
    // Older caches have the path only in the result.
    let in_result = result.inside(ifname).and_then(|one| one.sandbox.as_deref());
    let sandbox = entry.get("netns").text()?.or(in_result).unwrap_or_default();
    let pairs = (entry.get("cniArgs")).each(|pair| Ok(pair.texts()?.join("=")))?;
    let args = Args(pairs.join(";"));
    // The cache does not say where the plugins were. If no place was named, Podman's calls get Podman's.
    let search_path = if places.cni_path == cli::CNI_PATH && podman::is_caller(&args) {
        podman::search_path()?
    } else {
        places.cni_path.clone()
    };

    let list = BASE64_STANDARD.decode(text("config")?);
    let mut list = json::parse("its config", &list.context("its config is not base64")?)?;
    // libcni caches only the list's own file.
    let is_a_list = !Field::root(&list).has("type");
    let has_folder = |directory: &&PathBuf| is_a_list && directory.join(&id.network).is_dir();
    conflist::complete(
        &mut list,
        places.config.iter().find(has_folder).map(PathBuf::as_path),
    )?;
    let list = Field::root(&list);
    let invoke = |plugin: Field| -> cni::Result<_> {
        Ok(Invocation {
            plugin: plugin.get("type").text()?.unwrap_or_default().into(),
            search_path: search_path.clone(),
            args: args.0.clone(),
            input: input_for(&plugin, &list, &entry)?.to_string(),
        })
    };
    let outermost = match list.get("plugins") {
        plugins if plugins.is_set() => plugins.each(invoke)?,
        _ => vec![invoke(list.clone())?],
    };
    let mut plugins = Vec::new();
    for plugin in outermost {
        if plugin.plugin == checkpoint::DEFINITION.name {
            plugins.extend(Checkpoint::read(&plugin.config()?)?.plugins);
        } else {
            plugins.push(plugin);
        }
    }
    let target = Target {
        id,
        sandbox: sandbox.into(),
        args,
    };
    Ok(CachedCall {
        target,
        plugins,
        result,
        unix_seconds,
    })
}

/// A plugin's entry of the list, with what the runtime added to it.
fn input_for(plugin: &Field, list: &Field, entry: &Field) -> cni::Result<Value> {
    let mut input = plugin.raw().cloned().unwrap_or_default();
    let copy = |field: Field| field.raw().cloned();
    let name = copy(entry.get("networkName"));
    json::set(&mut input, "name", name.unwrap_or_default());
    // A list may offer several versions. The result has the one that was chosen.
    let version = copy(entry.get("result").get("cniVersion")).or(copy(list.get("cniVersion")));
    json::set(&mut input, "cniVersion", version.unwrap_or_default());
    let mut granted = Map::new();
    for (name, is_declared) in plugin.get("capabilities").members()? {
        if let (true, Some(value)) = (
            is_declared.flag()?,
            entry.get("capabilityArgs").get(name).raw(),
        ) {
            granted.insert(name.into(), value.clone());
        }
    }
    if !granted.is_empty() {
        json::set(&mut input, "runtimeConfig", granted.into());
    }
    Ok(input)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn entry(config: &Value) -> Value {
        json!({
            "kind": "cniCacheV1",
            "containerId": "web",
            "config": BASE64_STANDARD.encode(config.to_string()),
            "ifName": "eth0",
            "networkName": "net",
            "cniArgs": [["IgnoreUnknown", "true"], ["POD", "a"]],
            "capabilityArgs": {"portMappings": [{"HostPort": 80}], "mac": "02:00:00:00:00:01"},
            "result": {"cniVersion": "1.0.0", "interfaces": [{"name": "eth0", "sandbox": "/old"}]},
        })
    }

    fn read(entry: &Value) -> Result<CachedCall> {
        read_with(entry, "/bin")
    }

    fn read_with(entry: &Value, cni_path: &str) -> Result<CachedCall> {
        let places = Places {
            cni_path: cni_path.into(),
            cache: Vec::new(),
            config: Vec::new(),
        };
        parse(entry.to_string().as_bytes(), &places, 0)
    }

    #[test]
    fn each_plugin_gets_the_input_that_libcni_gave_it() {
        let portmap =
            json!({"type": "portmap", "capabilities": {"portMappings": true, "mac": false}});
        let list =
            json!({"cniVersions": ["1.0.0"], "name": "net", "plugins": [{"type": "ptp"}, portmap]});
        let call = read(&entry(&list)).unwrap();
        assert_eq!(call.target.args.0, "IgnoreUnknown=true;POD=a");
        let input = |place: usize| call.plugins[place].config().unwrap().document;
        assert_eq!(
            input(0),
            json!({"type": "ptp", "name": "net", "cniVersion": "1.0.0"})
        );
        assert_eq!(
            input(1)["runtimeConfig"],
            json!({"portMappings": [{"HostPort": 80}]})
        );
    }

    #[test]
    fn a_path_that_was_given_and_a_kubernetes_pods_are_not_replaced_by_podmans() {
        let path_for = |args: Value, given| {
            let mut entry = entry(&json!({"type": "bridge"}));
            entry["cniArgs"] = args;
            let call = read_with(&entry, given).unwrap();
            call.plugins[0].search_path.clone()
        };
        let (name, namespace) = (["K8S_POD_NAME", "web"], ["K8S_POD_NAMESPACE", "shop"]);
        assert_eq!(path_for(json!([name]), "/bin"), "/bin");
        let usual = cli::CNI_PATH;
        assert_eq!(path_for(json!([name, namespace]), usual), usual);
    }

    #[test]
    fn an_older_entry_has_its_namespace_in_the_result_and_may_be_of_one_plugin() {
        let mut entry = entry(&json!({"type": "bridge"}));
        let call = read(&entry).unwrap();
        assert_eq!(
            (&*call.target.sandbox, &*call.plugins[0].plugin),
            ("/old", "bridge")
        );
        entry["netns"] = "/new".into();
        assert_eq!(read(&entry).unwrap().target.sandbox, "/new");
    }

    #[test]
    fn an_entry_with_a_member_of_the_wrong_kind_is_refused() {
        let sound = entry(&json!({"type": "bridge"}));
        for key in [
            "kind",
            "containerId",
            "config",
            "ifName",
            "cniArgs",
            "result",
        ] {
            for junk in [json!(7), json!("../ ")] {
                let mut entry = sound.clone();
                entry[key] = junk;
                assert!(read(&entry).is_err(), "{entry}");
            }
        }
    }
}
