//! Finding and reading configurations as libcni does.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::Value;

use crate::{Code, Config, Result, json};

/// containerd's and Nomad's.
pub const USUAL_DIRECTORIES: [&str; 2] = ["/etc/cni/net.d", "/opt/cni/config"];
const EXTENSIONS: [&str; 3] = ["conflist", "conf", "json"];

/// Those with one of these extensions, in the order of their names.
pub fn files_in(path: &Path, extensions: &[&str]) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<io::Result<Vec<_>>>()?;
    let is_config = |extension: &OsStr| extensions.iter().any(|known| extension == *known);
    files.retain(|file| file.is_file() && file.extension().is_some_and(is_config));
    files.sort();
    Ok(files)
}

pub(crate) fn unreadable(path: &Path) -> impl Fn(io::Error) -> crate::Error {
    move |error| Code::IO_FAILURE.because(format_args!("cannot read {path:?}: {error}"))
}

/// The file itself, or those in the directory.
pub fn at(path: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::metadata(path)?.is_dir() {
        true => files_in(path, &EXTENSIONS),
        false => Ok(vec![path.to_owned()]),
    }
}

/// A list's own plugins are followed by those in the folder beside it that has the network's name.
pub fn read(file: &Path) -> Result<Config> {
    let mut list = Config::parse(&fs::read(file).map_err(unreadable(file))?)?;
    let beside = file.parent().filter(|_| is_a_list(file));
    complete(&mut list.document, beside)?;
    Ok(list)
}

/// Makes a list into what libcni passes on. `directory` is where its file is.
pub(crate) fn complete(list: &mut Value, directory: Option<&Path>) -> Result<()> {
    let root = json::Field::root(list);
    if let Some((directory, network)) = directory.zip(root.get("name").text()?)
        && !root.get("loadOnlyInlinedPlugins").flag()?
    {
        let folder = directory.join(network);
        let files = match files_in(&folder, &["conf"]) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            listed => listed.map_err(unreadable(&folder))?,
        };
        let raw = |plugin: json::Field| Ok(plugin.raw().cloned().unwrap_or_default());
        let mut plugins: Vec<Value> = root.get("plugins").each(raw)?;
        for file in files {
            plugins.push(json::parse(
                &format!("{file:?}"),
                &fs::read(&file).map_err(unreadable(&file))?,
            )?);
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
