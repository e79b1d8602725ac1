//! The settings of the whole host. Each has a key in the file, and a variable that wins over it.

use std::ffi::OsStr;
use std::path::{self, Path};
use std::time::Duration;

use model::BackendKind;
use serde_json::Value;

use crate::file::Entry;
use crate::variables::{PREFIX, Variables};
use crate::{Problem, Settings, Source, overrides, spelling};

pub const REPAIR_VARIABLE: &str = "HOLDFAST_REPAIR";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Setting {
    Backend,
    Repair,
    StateDirectory,
    Timeout,
}

impl Setting {
    pub const ALL: [Self; 4] = [
        Self::Backend,
        Self::Repair,
        Self::StateDirectory,
        Self::Timeout,
    ];

    pub fn key(self) -> &'static str {
        match self {
            Self::Backend => "backend",
            Self::Repair => "repair",
            Self::StateDirectory => "state_dir",
            Self::Timeout => "timeout",
        }
    }

    pub fn with_key(key: &str) -> Option<Self> {
        (Self::ALL.into_iter()).find(|setting| setting.key().eq_ignore_ascii_case(key))
    }
}

/// Where a setting's value comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chosen {
    pub key: &'static str,
    pub source: Source,
}

impl Settings {
    pub(crate) fn take_entry(&mut self, entry: Entry) -> cni::Result<()> {
        let key = entry.keys.join(".");
        let Some(setting) = Setting::with_key(&key) else {
            let advice = self.advice_on(entry.keys.first().map_or("", String::as_str));
            return Err((entry.source).refuses(format_args!("{key} is no setting: {advice}")));
        };
        let text = match entry.value {
            Value::String(text) if text.is_empty() => return Ok(()),
            Value::String(text) => text,
            other => other.to_string(),
        };
        self.choose(setting, &key, text.as_ref(), entry.source)
    }

    fn advice_on(&self, unknown: &str) -> String {
        let known = Setting::ALL.map(Setting::key);
        let likely = spelling::likely(unknown, known.into_iter().chain([overrides::TABLE]));
        match (self.overrides.plugin_with(unknown), likely) {
            (Some(plugin), _) => format!("put it under [networks.NAME.{plugin}]"),
            (None, Some(likely)) => format!("did you mean {likely}?"),
            (None, None) => "expected backend, repair, state_dir, timeout or networks".into(),
        }
    }

    pub(crate) fn take_variables(&mut self, variables: &Variables) {
        for setting in Setting::ALL {
            if let Some(value) = variables.value_of(setting) {
                let name = format!("{PREFIX}{}", setting.key().to_ascii_uppercase());
                let chosen = self.choose(setting, &name, value, Source::Variable(name.clone()));
                self.problems.extend(chosen.err().map(Problem::of_all));
            }
        }
    }

    fn choose(
        &mut self,
        setting: Setting,
        name: &str,
        value: &OsStr,
        source: Source,
    ) -> cni::Result<()> {
        let text = value.to_string_lossy();
        let refusal = |expected: &str| {
            source.refuses(format_args!("{name} is {text:?}: expected {expected}"))
        };
        match setting {
            Setting::Backend => {
                let backend = word(&text, &BackendKind::NAMES);
                self.backend = Some(backend.ok_or_else(|| refusal("iptables or nftables"))?);
            }
            Setting::Repair => {
                let repair = word(&text, &[("always", true), ("never", false)]);
                self.repair = Some(repair.ok_or_else(|| refusal("always or never"))?);
            }
            Setting::StateDirectory => {
                // The file's readers each have a working directory of their own.
                let is_clear =
                    Path::new(value).is_absolute() || matches!(source, Source::Variable(_));
                self.state_directory = match path::absolute(value) {
                    Ok(directory) if is_clear && !text.contains('\0') => directory,
                    _ => return Err(refusal("an absolute path")),
                };
            }
            Setting::Timeout => match text.parse::<u16>() {
                Ok(seconds @ 1..) => self.timeout = Some(Duration::from_secs(seconds.into())),
                _ => return Err(refusal("whole seconds, from 1 to 65535")),
            },
        }
        let key = setting.key();
        self.chosen.retain(|earlier| earlier.key != key);
        self.chosen.push(Chosen { key, source });
        Ok(())
    }
}

fn word<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    let mut choices = choices.iter();
    let (_, chosen) = choices.find(|(word, _)| word.eq_ignore_ascii_case(text))?;
    Some(*chosen)
}
