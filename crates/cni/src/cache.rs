//! The calls that libcni caches: a file for each attachment, written after ADD and removed after DEL.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::conflist::{self, unreadable};
use crate::json::{self, Field};
use crate::{
    Args, AttachmentId, CniResult, Code, Error, Invocation, LinkName, Result, Target, capabilities,
};

/// libcni's, and the one in which Multus has its delegates' calls.
pub const USUAL_DIRECTORIES: [&str; 2] = ["/var/lib/cni/results", "/var/lib/cni/multus/results"];
/// Far above a call with every port mapped.
const LARGEST: u64 = 64 << 20;

/// An ADD that once succeeded.
pub struct CachedCall {
    pub target: Target,
    /// Each with the input that it was given. The cache does not say where their files are.
    pub plugins: Vec<Invocation>,
    pub result: CniResult,
    pub written: SystemTime,
}

fn unusable(why: impl std::fmt::Display) -> Error {
    Code::UNDECODABLE.because(why)
}

/// From the usual places. `None` if no list is cached for it.
pub fn call_of(id: &AttachmentId) -> Result<Option<CachedCall>> {
    let mut paths = USUAL_DIRECTORIES
        .into_iter()
        .map(|one| Path::new(one).join(file_name(id)));
    let Some(path) = paths.find(|path| path.exists()) else {
        return Ok(None);
    };
    let call = read(&path, &conflist::USUAL_DIRECTORIES.map(PathBuf::from));
    call.map_err(|error| {
        unusable(format_args!(
            "cannot use the runtime's cache {path:?}: {error}"
        ))
    })
}

fn file_name(id: &AttachmentId) -> String {
    format!("{}-{}-{}", id.network, id.container, id.ifname)
}

/// `lists` are the directories that its list may be in. `None` for the oldest files, which are a bare result.
pub fn read(path: &Path, lists: &[PathBuf]) -> Result<Option<CachedCall>> {
    let metadata = fs::metadata(path).map_err(unreadable(path))?;
    // Opening a pipe would block.
    if !metadata.is_file() || metadata.len() > LARGEST {
        return Err(unusable("it is not a plain file, or is too large"));
    }
    let written = metadata.modified().map_err(unreadable(path))?;
    match parse(&fs::read(path).map_err(unreadable(path))?, lists, written)? {
        // No DEL would remove a copy.
        Some(call) if !path.ends_with(file_name(&call.target.id)) => {
            Err(unusable("it is not named after its attachment"))
        }
        call => Ok(call),
    }
}

fn parse(bytes: &[u8], lists: &[PathBuf], written: SystemTime) -> Result<Option<CachedCall>> {
    let document: Value = serde_json::from_slice(bytes)
        .map_err(|error| unusable(format_args!("it is not JSON: {error}")))?;
    let entry = Field::root(&document);
    let text = |key| entry.get(key).text().map(Option::unwrap_or_default);
    if text("kind")? != "cniCacheV1" {
        return Ok(None);
    }
    let (network, ifname) = (text("networkName")?, text("ifName")?);
    let id = AttachmentId::new(network, text("containerId")?, ifname);
    let id = id.filter(|_| LinkName::new(ifname).is_some());
    let id = id.ok_or_else(|| unusable("it has no valid containerId and ifName"))?;
    let result = CniResult::read(&entry.get("result"))?;
    // Older caches have the path only in the result.
    let in_result = result.inside(ifname).and_then(|one| one.sandbox.as_deref());
    let sandbox = entry.get("netns").text()?.or(in_result).unwrap_or_default();
    let pairs = (entry.get("cniArgs")).each(|pair| Ok(pair.texts()?.join("=")))?;
    let args = Args(pairs.join(";"));

    let list = BASE64_STANDARD.decode(text("config")?);
    let mut list = json::parse(
        "its config",
        &list.map_err(|_| unusable("its config is not base64"))?,
    )?;
    // libcni caches only the list's own file.
    let is_a_list = !Field::root(&list).has("type");
    let has_folder = |directory: &&PathBuf| is_a_list && directory.join(&id.network).is_dir();
    conflist::complete(
        &mut list,
        lists.iter().find(has_folder).map(PathBuf::as_path),
    )?;
    let list = Field::root(&list);
    let invoke = |plugin: Field| -> Result<_> {
        Ok(Invocation {
            plugin: plugin.get("type").text()?.unwrap_or_default().into(),
            search_path: String::new(),
            args: args.0.clone(),
            input: input_for(&plugin, &list, &entry)?.to_string(),
        })
    };
    let plugins = match list.get("plugins") {
        plugins if plugins.is_set() => plugins.each(invoke)?,
        _ => vec![invoke(list.clone())?],
    };
    let target = Target {
        id,
        sandbox: sandbox.into(),
        args,
    };
    Ok(Some(CachedCall {
        target,
        plugins,
        result,
        written,
    }))
}

/// A plugin's entry of the list, with what the runtime added to it.
fn input_for(plugin: &Field, list: &Field, entry: &Field) -> Result<Value> {
    let mut input = capabilities::grant(plugin, &entry.get("capabilityArgs"))?;
    let copy = |field: Field| field.raw().cloned();
    let name = copy(entry.get("networkName"));
    json::set(&mut input, "name", name.unwrap_or_default());
    // A list may offer several versions. The result has the one that was chosen.
    let version = copy(entry.get("result").get("cniVersion")).or(copy(list.get("cniVersion")));
    json::set(&mut input, "cniVersion", version.unwrap_or_default());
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
        let call = parse(entry.to_string().as_bytes(), &[], SystemTime::UNIX_EPOCH)?;
        call.ok_or(unusable("a bare result"))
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
