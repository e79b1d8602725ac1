//! The `HOLDFAST_*` variables. They exist because Nomad's built-in list cannot be edited.

use std::env;
use std::path::PathBuf;

use cni::{Code, Result};

pub(crate) const REPAIR: &str = "HOLDFAST_REPAIR";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendKind {
    Nftables,
    Iptables,
}

impl BackendKind {
    pub const NAMES: [(&str, Self); 2] =
        [("iptables", Self::Iptables), ("nftables", Self::Nftables)];
}

fn read<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    let value = env::var_os(name)
        .unwrap_or_default()
        .to_string_lossy()
        .to_ascii_lowercase();
    if value.is_empty() {
        return Ok(None);
    }
    parse(&value)
        .map(Some)
        .ok_or_else(|| refuse(name, &value, expected))
}

fn refuse(name: &str, value: &str, expected: &str) -> cni::Error {
    Code::INVALID_ENVIRONMENT.because(format_args!("{name} is {value:?}: expected {expected}"))
}

pub fn state_directory() -> PathBuf {
    let configured =
        env::var_os("HOLDFAST_STATE_DIR").and_then(|path| std::path::absolute(path).ok());
    configured.unwrap_or("/var/lib/cni/holdfast".into())
}

pub(crate) fn repair() -> Result<Option<bool>> {
    read(REPAIR, "always or never", |word| {
        (word == "always" || word == "never").then_some(word == "always")
    })
}

pub(crate) fn backend() -> Result<Option<BackendKind>> {
    let find = |word: &str| {
        BackendKind::NAMES
            .into_iter()
            .find(|&(name, _)| name == word)
            .map(|(_, kind)| kind)
    };
    read("HOLDFAST_BACKEND", "iptables or nftables", find)
}

pub(crate) fn forward_mark_bit() -> Result<u8> {
    let bit = read(
        "HOLDFAST_FORWARD_MARK_BIT",
        "a number from 0 to 31",
        |text| text.parse().ok().filter(|&bit| bit < 32),
    )?;
    Ok(bit.unwrap_or(12))
}

/// Refuses any bad value. DEL does not ask, so that none can make it fail.
pub fn validate() -> Result<()> {
    deadline::configured()
        .map_err(|value| refuse(deadline::VARIABLE, &value, "whole seconds, from 1 to 65535"))?;
    repair().and(backend()).and(forward_mark_bit()).map(drop)
}
