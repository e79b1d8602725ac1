//! Podman looks for plugins in other places than other runtimes do, and in `/opt/cni/bin` last.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use cni::json::Field;
use journal::if_present;
use serde::Deserialize;

const DEFAULT_PATH: &str =
    "/usr/local/libexec/cni:/usr/libexec/cni:/usr/local/lib/cni:/usr/lib/cni:/opt/cni/bin";

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainersConf {
    network: Network,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Network {
    cni_plugin_dirs: Option<Vec<toml::Value>>,
}

/// Podman names the bridges of the networks that it makes.
pub fn owns(plugins: &[Field]) -> bool {
    let is_podmans = |name: Option<&str>| name.is_some_and(|name| name.starts_with("cni-podman"));
    (plugins.iter()).any(|plugin| plugin.get("bridge").text().is_ok_and(is_podmans))
}

pub fn search_path() -> Result<String> {
    let mut path = DEFAULT_PATH.to_owned();
    for file in settings_files() {
        let failed = || format!("cannot read Podman's {file:?}");
        let text = if_present(fs::read_to_string(&file)).with_context(failed)?;
        let settings: ContainersConf =
            toml::from_str(&text.unwrap_or_default()).with_context(failed)?;
        if let Some(items) = settings.network.cni_plugin_dirs {
            let mut directories = Vec::from_iter(items.iter().filter_map(toml::Value::as_str));
            // The item `{append = true}` keeps the earlier ones.
            if (items.iter()).any(|item| item.get("append") == Some(&true.into())) {
                directories.insert(0, &path);
            }
            path = directories.join(":");
        }
    }
    Ok(path)
}

/// The later wins.
fn settings_files() -> Vec<PathBuf> {
    if let Some(only) = env::var_os("CONTAINERS_CONF") {
        return vec![only.into()];
    }
    let drop_ins = super::files::at("/etc/containers/containers.conf.d".as_ref());
    let mut drop_ins = drop_ins.unwrap_or_default();
    drop_ins.retain(|file| file.extension() == Some("conf".as_ref()));
    let usual = ["/usr/share", "/etc"].map(|root| format!("{root}/containers/containers.conf"));
    usual
        .into_iter()
        .map(PathBuf::from)
        .chain(drop_ins)
        .collect()
}
