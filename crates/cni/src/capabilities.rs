//! A plugin declares capabilities, and its caller fills in `runtimeConfig` for them.

use serde_json::{Map, Value};

use crate::Result;
use crate::json::{self, Field};

pub(crate) fn declared<'a>(plugin: &Field<'a>) -> Result<Vec<&'a str>> {
    let mut names = Vec::new();
    for (name, is_declared) in plugin.get("capabilities").members()? {
        names.extend(is_declared.flag()?.then_some(name));
    }
    Ok(names)
}

/// A plugin's entry of a list, with those of the `offered` values that it has declared.
pub fn grant(plugin: &Field, offered: &Field) -> Result<Value> {
    let value = |name: &str| Some((name.to_owned(), offered.get(name).raw()?.clone()));
    let granted = Map::from_iter(declared(plugin)?.into_iter().filter_map(value));
    let mut input = plugin.raw().cloned().unwrap_or_default();
    if !granted.is_empty() {
        json::set(&mut input, "runtimeConfig", granted.into());
    }
    Ok(input)
}

/// Those that a plugin declares, and that `caller` cannot pass on since it does not declare them itself.
pub fn withheld<'a>(plugin: &Field<'a>, caller: &Field) -> Result<Vec<&'a str>> {
    let mut names = Vec::new();
    for name in declared(plugin)? {
        let is_passed_on = caller.get("capabilities").get(name).flag()?
            || caller.get("runtimeConfig").get(name).is_set();
        names.extend((!is_passed_on).then_some(name));
    }
    Ok(names)
}
