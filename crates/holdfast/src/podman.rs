//! Podman looks for plugins in other places than other runtimes do, and in `/opt/cni/bin` last.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use cni::conflist::files_in;
use cni::json::Field;
use cni::{Args, Config, Version};
use journal::if_present;
use serde::Deserialize;

const DEFAULT_PATH: &str =
    "/usr/local/libexec/cni:/usr/libexec/cni:/usr/local/lib/cni:/usr/lib/cni:/opt/cni/bin";
const DROP_INS: &str = "/etc/containers/containers.conf.d";
/// Where Podman notes its choice, if its settings name no back end.
const CHOSEN_BACKEND: &str = "/var/lib/containers/storage/defaultNetworkBackend";
/// Podman writes every list in 0.4.0.
const LIST_VERSION: Version = Version::CHECK;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainersConf {
    network: Network,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Network {
    network_backend: String,
    cni_plugin_dirs: Option<Vec<toml::Value>>,
}

/// Whether Podman made the list. It names its bridges. A macvlan or ipvlan list has no such mark,
/// so that is Podman's if it has the shape and the file name that Podman gives, and Podman uses CNI.
pub fn owns(file: &Path, list: &Config, plugins: &[Field]) -> Result<bool> {
    let is_podmans = |name: Option<&str>| name.is_some_and(|name| name.starts_with("cni-podman"));
    if (plugins.iter()).any(|plugin| plugin.get("bridge").text().is_ok_and(is_podmans)) {
        return Ok(true);
    }
    let [plugin] = plugins else {
        return Ok(false);
    };
    let is_stacked = matches!(plugin.get("type").text(), Ok(Some("macvlan" | "ipvlan")));
    let is_named_so = file.ends_with(format!("{}.conflist", list.network));
    Ok(is_stacked && is_named_so && list.version == LIST_VERSION && uses_cni()?)
}

/// Podman gives a container's name as a pod's. Kubernetes' runtimes add the pod's namespace.
pub fn is_caller(args: &Args) -> bool {
    args.get("K8S_POD_NAME").is_some() && args.get("K8S_POD_NAMESPACE").is_none()
}

fn uses_cni() -> Result<bool> {
    let mut named = settings()?.into_iter().map(|one| one.network_backend);
    let backend = match named.rfind(|backend| !backend.is_empty()) {
        Some(backend) => Some(backend),
        None => if_present(fs::read_to_string(CHOSEN_BACKEND))
            .with_context(|| format!("cannot read Podman's {CHOSEN_BACKEND:?}"))?,
    };
    Ok(backend.is_some_and(|backend| backend == "cni"))
}

pub fn search_path() -> Result<String> {
    let mut path = DEFAULT_PATH.to_owned();
    for items in settings()?
        .into_iter()
        .filter_map(|one| one.cni_plugin_dirs)
    {
        let mut directories = Vec::from_iter(items.iter().filter_map(toml::Value::as_str));
        // The item `{append = true}` keeps the earlier ones.
        if (items.iter()).any(|item| item.get("append") == Some(&true.into())) {
            directories.insert(0, &path);
        }
        path = directories.join(":");
    }
    Ok(path)
}

/// Each file's. The later wins.
fn settings() -> Result<Vec<Network>> {
    let read = |file: &PathBuf| {
        let failed = || format!("cannot read Podman's {file:?}");
        let text = if_present(fs::read_to_string(file)).with_context(failed)?;
        let settings: ContainersConf =
            toml::from_str(&text.unwrap_or_default()).with_context(failed)?;
        Ok(settings.network)
    };
    settings_files()?.iter().map(read).collect()
}

fn settings_files() -> Result<Vec<PathBuf>> {
    if let Some(only) = env::var_os("CONTAINERS_CONF") {
        return Ok(vec![only.into()]);
    }
    let drop_ins = if_present(files_in(DROP_INS.as_ref(), &["conf"]))
        .with_context(|| format!("cannot list Podman's {DROP_INS:?}"))?;
    let usual = ["/usr/share", "/etc"].map(|root| format!("{root}/containers/containers.conf"));
    Ok(usual
        .into_iter()
        .map(PathBuf::from)
        .chain(drop_ins.unwrap_or_default())
        .collect())
}
