//! Finding and reading configurations as libcni does.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use cni::{Config, json};
use journal::if_present;
use serde_json::Value;

use crate::listing::files_in;

/// containerd's and Nomad's.
pub const USUAL_DIRECTORIES: [&str; 2] = ["/etc/cni/net.d", "/opt/cni/config"];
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
    let beside = file.parent().filter(|_| is_a_list(file));
    complete(&mut list.document, beside)?;
    Ok(list)
}

/// Makes a list into what libcni passes on. `directory` is where its file is.
pub fn complete(list: &mut Value, directory: Option<&Path>) -> Result<()> {
    let root = json::Field::root(list);
    if let Some((directory, network)) = directory.zip(root.get("name").text()?)
        && !root.get("loadOnlyInlinedPlugins").flag()?
    {
        let folder = directory.join(network);
        let files = if_present(files_in(&folder, &["conf"]));
        let files = files.with_context(|| format!("cannot list {folder:?}"))?;
        let raw = |plugin: json::Field| Ok(plugin.raw().cloned().unwrap_or_default());
        let mut plugins: Vec<Value> = root.get("plugins").each(raw)?;
        for file in files.unwrap_or_default() {
            plugins.push(json::parse(&format!("{file:?}"), &fs::read(&file)?)?);
        }
        json::set(list, "plugins", plugins.into());
    }
    respell_numbers(list);
    Ok(())
}

/// libcni reads every number as a float, and writes a whole one without a fraction or an exponent.
fn respell_numbers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(respell_numbers),
        Value::Object(members) => members.values_mut().for_each(respell_numbers),
        _ => {
            let float = value.as_f64().filter(|_| value.is_f64());
            if let Some(whole) = float.and_then(|float| float.to_string().parse::<i64>().ok()) {
                *value = whole.into();
            }
        }
    }
}

pub fn is_a_list(file: &Path) -> bool {
    file.extension() == Some("conflist".as_ref())
}
