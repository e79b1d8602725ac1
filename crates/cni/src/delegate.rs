//! Running another plugin.

use std::collections::BTreeMap;
use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Output};

use kernel::program;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::error::excerpt;
use crate::json::{self, Field};
use crate::{CniResult, Code, Config, Error, Result, Target, Verb, Version};

/// Where plugins are, if nothing says.
pub const USUAL_SEARCH_PATH: &str = "/opt/cni/bin:/usr/lib/cni:/usr/libexec/cni";

/// Variables that are added to a plugin's environment.
pub type Environment<'a> = &'a [(&'a str, String)];

/// A plugin and its exact input: enough to call it again after the configuration has changed.
#[derive(Clone, Debug, PartialEq)]
pub struct Invocation {
    pub plugin: String,
    /// `CNI_PATH` at the time.
    pub search_path: String,
    /// `CNI_ARGS` at the time.
    pub args: String,
    /// Its standard input, without `prevResult`.
    pub input: String,
}

/// A key by which one of our plugins learns that its caller cannot wait, and will call again.
pub const HURRIED: &str = "holdfast/hurried";

impl Invocation {
    /// The same call, with [`HURRIED`].
    pub fn hurried(&self) -> Result<Self> {
        let mut document = self.config()?.document;
        json::set(&mut document, HURRIED, true.into());
        Ok(Self {
            input: document.to_string(),
            ..self.clone()
        })
    }

    /// The order of the keys makes no difference.
    pub fn has_input_of(&self, other: &Self) -> bool {
        let keys = |one: &Self| serde_json::from_str::<Value>(&one.input).ok();
        self.input == other.input || keys(self).is_some_and(|ours| Some(ours) == keys(other))
    }

    /// The plugin that the field `plugin_type` names, with `input` as its configuration and the
    /// environment of `caller`.
    pub fn new(caller: &Config, plugin_type: &Field, input: &Value) -> Result<Self> {
        const EXPECTED: &str = "the name of a plugin, without '/'";
        let plugin = plugin_type.parsed(EXPECTED, |name| {
            (!name.contains(['/', '\0'])).then(|| name.to_owned())
        })?;
        // A parsed document takes many times its size, so it is never copied.
        let members = input.as_object().into_iter().flatten();
        let kept = members.filter(|(key, _)| !key.eq_ignore_ascii_case("prevResult"));
        let kept = kept.map(|(key, value)| format!("{}:{value}", Value::from(key.as_str())));
        Ok(Self {
            plugin: plugin.ok_or_else(|| plugin_type.invalid(EXPECTED))?,
            search_path: caller.search_path.clone(),
            args: caller.args.clone(),
            input: format!("{{{}}}", Vec::from_iter(kept).join(",")),
        })
    }

    pub fn config(&self) -> Result<Config> {
        Ok(Config {
            search_path: self.search_path.clone(),
            args: self.args.clone(),
            ..Config::parse(self.input.as_bytes())?
        })
    }

    /// The input's `cniVersion`, read without building the rest.
    fn version(&self) -> Result<Version> {
        let undecodable = |error| {
            Code::UNDECODABLE.because(format_args!(
                "the input of the plugin {:?} is not valid: {error}",
                self.plugin
            ))
        };
        let members: BTreeMap<String, &RawValue> =
            serde_json::from_str(&self.input).map_err(undecodable)?;
        let named = members
            .into_iter()
            .find(|(key, _)| key.eq_ignore_ascii_case("cniVersion"));
        let named = json!({"cniVersion": named.map(|(_, version)| version)});
        Version::of(&Field::root(&named))
    }

    /// Where the plugin is: on the recorded `CNI_PATH`, or else on the present one.
    pub fn locate(&self) -> Result<PathBuf> {
        let present = env::var_os("CNI_PATH").unwrap_or_default();
        let directories = env::split_paths(&self.search_path).chain(env::split_paths(&present));
        let found = program::find_in(
            directories.filter(|one| !one.as_os_str().is_empty()),
            &self.plugin,
        );
        found.ok_or_else(|| {
            let (plugin, path) = (excerpt(&self.plugin), &self.search_path);
            Code::OTHER.because(format_args!(
                "failed to find the plugin {plugin:?} in CNI_PATH {path:?}: install it there"
            ))
        })
    }

    pub fn add(
        &self,
        target: &Target,
        previous: Option<&CniResult>,
        environment: Environment,
    ) -> Result<CniResult> {
        let output = self.run(Verb::Add, Some(target), previous, environment)?;
        if !output.status.success() {
            return Err(self.failure(Verb::Add, &output));
        }
        let what = format!("the result of the plugin {:?}", self.plugin);
        CniResult::read(&Field::root(&json::parse(&what, &output.stdout)?))
            .map_err(|error| self.blame(Verb::Add, error.code, &error.message))
    }

    /// Any verb but ADD. One that the configuration's version lacks is left out, as libcni does.
    pub fn call(
        &self,
        verb: Verb,
        target: Option<&Target>,
        previous: Option<&CniResult>,
        environment: Environment,
    ) -> Result<()> {
        if self.version()? < verb.since() {
            return Ok(());
        }
        let output = self.run(verb, target, previous, environment)?;
        if !output.status.success() {
            return Err(self.failure(verb, &output));
        }
        Ok(())
    }

    /// CHECK. Returns what the plugin found wrong, and fails if it could not look.
    pub fn find_drift(
        &self,
        target: &Target,
        result: &CniResult,
        environment: Environment,
    ) -> Result<Option<Error>> {
        const COULD_NOT_LOOK: [Code; 5] = [
            Code::INCOMPATIBLE_VERSION,
            Code::INVALID_ENVIRONMENT,
            Code::IO_FAILURE,
            Code::UNDECODABLE,
            Code::TRY_AGAIN,
        ];
        if self.version()? < Version::CHECK {
            return Ok(None);
        }
        let output = self.run(Verb::Check, Some(target), Some(result), environment)?;
        if output.status.success() {
            return Ok(None);
        }
        let error = self.failure(Verb::Check, &output);
        let has_crashed = json::parse("the error", &output.stdout).is_err();
        if has_crashed || COULD_NOT_LOOK.contains(&error.code) {
            return Err(error);
        }
        Ok(Some(error))
    }

    fn run(
        &self,
        verb: Verb,
        target: Option<&Target>,
        previous: Option<&CniResult>,
        environment: Environment,
    ) -> Result<Output> {
        let input = match previous.zip(self.input.strip_suffix('}')) {
            Some((previous, members)) => {
                format!(
                    "{members},\"prevResult\":{}}}",
                    previous.to_json(self.version()?)?
                )
            }
            None => self.input.clone(),
        };
        let mut command = Command::new(self.locate()?);
        command
            .env("CNI_COMMAND", verb.to_string())
            .env("CNI_PATH", &self.search_path)
            .env("CNI_ARGS", &self.args);
        command.envs(environment.iter().map(|(name, value)| (name, value)));
        if let Some(Target { id, sandbox, .. }) = target {
            command
                .env("CNI_CONTAINERID", &id.container)
                .env("CNI_IFNAME", &id.ifname)
                .env("CNI_NETNS", sandbox);
        }
        let output = program::run(&mut command, input.as_bytes(), json::SIZE_LIMIT)?;
        // A runtime that has closed our standard error has no use for the delegate's.
        let _ = io::stderr().write_all(&output.stderr);
        Ok(output)
    }

    /// The delegate's own error, with its code kept.
    fn failure(&self, verb: Verb, output: &Output) -> Error {
        let document = json::parse("the error", &output.stdout).unwrap_or_default();
        let member = |key| Field::root(&document).get(key).raw();
        let code = member("code")
            .and_then(|code| code.as_u64())
            .filter(|&code| code != 0);
        let words: Vec<_> = ["msg", "details"]
            .into_iter()
            .filter_map(|key| member(key)?.as_str())
            .collect();
        let message = if words.is_empty() {
            let printed = [output.stdout.as_slice(), &output.stderr].concat();
            format!(
                "{}, having printed {:?}",
                output.status,
                excerpt(String::from_utf8_lossy(&printed).trim())
            )
        } else {
            words.join("; ")
        };
        self.blame(verb, code.map_or(Code::OTHER, Code), &message)
    }

    fn blame(&self, verb: Verb, code: Code, message: &str) -> Error {
        code.because(format_args!(
            "the plugin {:?} failed {verb}: {message}",
            self.plugin
        ))
    }
}
