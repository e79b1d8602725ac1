//! Finding and reading configurations as libcni does.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use cni::{Config, json};
use journal::if_present;
use serde_json::Value;

use crate::listing::files_in;

const EXTENSIONS: [&str; 3] = ["conflist", "conf", "json"];

/// The file itself, or those in the directory.
pub fn at(path: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::metadata(path)?.is_dir() {
        true => files_in(path, &EXTENSIONS),
        false => Ok(vec![path.to_owned()]),
    }
}

/// A list's own plugins are followed by those in the folder beside it that has the network's name.
pub fn read(file: &Path) -> Result<Config> {
    let mut list = Config::parse(&fs::read(file)?)?;
    if !is_a_list(file) || list.get("loadOnlyInlinedPlugins").flag()? {
        return Ok(list);
    }
    let folder = file.with_file_name(&list.network);
    let files = if_present(files_in(&folder, &["conf"]));
    let files = files.with_context(|| format!("cannot list {folder:?}"))?;
    let raw = |plugin: json::Field| Ok(plugin.raw().cloned().unwrap_or_default());
    let mut plugins: Vec<Value> = list.get("plugins").each(raw)?;
    for file in files.unwrap_or_default() {
        plugins.push(json::parse(&format!("{file:?}"), &fs::read(&file)?)?);
    }
    json::set(&mut list.document, "plugins", plugins.into());
    Ok(list)
}

pub fn is_a_list(file: &Path) -> bool {
    file.extension() == Some("conflist".as_ref())
}
