//! The `HOLDFAST_*` variables. They exist because Nomad's built-in list cannot be edited.
//!
//! A bad value fails ADD. To everything else it is unset, so that no running container pays for it.

use std::env;
use std::path::PathBuf;

use cni::{Code, Result};

pub(crate) const REPAIR: &str = "HOLDFAST_REPAIR";
/// How `holdfast doctor` asks STATUS whether an ADD would succeed now. It is not for operators.
pub const DIAGNOSE: &str = "HOLDFAST_INTERNAL_DIAGNOSE";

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

fn read_repair() -> Result<Option<bool>> {
    read(REPAIR, "always or never", |word| {
        (word == "always" || word == "never").then_some(word == "always")
    })
}

fn read_backend() -> Result<Option<BackendKind>> {
    let find = |word: &str| {
        BackendKind::NAMES
            .into_iter()
            .find(|&(name, _)| name == word)
            .map(|(_, kind)| kind)
    };
    read("HOLDFAST_BACKEND", "iptables or nftables", find)
}

pub(crate) fn repair() -> Option<bool> {
    read_repair().unwrap_or_default()
}

pub(crate) fn backend() -> Option<BackendKind> {
    read_backend().unwrap_or_default()
}

/// A runtime takes its node out of service when STATUS fails, or stops sending DEL. So for a
/// runtime, STATUS judges only the list and not the state of the host.
pub fn is_diagnosing() -> bool {
    env::var_os(DIAGNOSE).is_some()
}

/// Refuses any bad value.
pub(crate) fn validate() -> Result<()> {
    deadline::configured()
        .map_err(|value| refuse(deadline::VARIABLE, &value, "whole seconds, from 1 to 65535"))?;
    read_repair().and(read_backend()).map(drop)
}
