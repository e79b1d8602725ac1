//! Every call that the runtimes have cached.

use std::cmp::Reverse;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use cni::Args;
use cni::cache::{self, CachedCall};
use journal::if_present;
use plugins::checkpoint::{self, Checkpoint};

use crate::cli::{self, Places};
use crate::podman;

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
        calls.sort_by_key(|call| Reverse(call.written));
        unreadable.sort();
        Ok(Self { calls, unreadable })
    }
}

/// With the plugins inside a `checkpoint` in its place.
fn read_file(path: &Path, places: &Places) -> Result<CachedCall> {
    let mut call = cache::read(path, &places.config)?.context("it has no configuration")?;
    let search_path = search_path(&call.target.args, &places.cni_path)?;
    for mut plugin in std::mem::take(&mut call.plugins) {
        plugin.search_path.clone_from(&search_path);
        if plugin.plugin == checkpoint::DEFINITION.name {
            call.plugins
                .extend(Checkpoint::read(&plugin.config()?)?.plugins);
        } else {
            call.plugins.push(plugin);
        }
    }
    Ok(call)
}

/// If no place was named, Podman's calls get Podman's.
fn search_path(args: &Args, given: &str) -> Result<String> {
    if given == cli::CNI_PATH && podman::is_caller(args) {
        return podman::search_path();
    }
    Ok(given.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_was_given_and_a_kubernetes_pods_are_not_replaced_by_podmans() {
        let path_for = |args: &str, given| search_path(&Args(args.into()), given).unwrap();
        assert_eq!(path_for("K8S_POD_NAME=web", "/bin"), "/bin");
        let usual = cli::CNI_PATH;
        assert_eq!(
            path_for("K8S_POD_NAME=web;K8S_POD_NAMESPACE=shop", usual),
            usual
        );
    }
}
