//! A plugin's `main`: from the environment to a verb, and from its outcome to standard output.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::process::{self, ExitCode};
use std::{env, panic};

use serde_json::{Value, json};

use crate::call::variable;
use crate::{CniResult, Code, Config, Error, Result, Target, Verb, Version, json};

/// The release of the reference plugins that we stand in for. Nomad and nerdctl
/// read it from the banner, and go without features if it is older or has a `-suffix`.
const REFERENCE_RELEASE: &str = "v1.9.1";

/// Gives the runtime an ADD's result. If that fails, so has the ADD.
pub type Answer<'a> = &'a dyn Fn(&CniResult) -> Result<()>;

/// The five verbs of one plugin's program.
pub trait Verbs {
    fn name(&self) -> &str;
    fn add(&self, config: &Config, target: &Target, answer: Answer) -> Result<()>;
    fn check(&self, config: &Config, target: &Target) -> Result<()>;
    fn del(&self, config: &Config, target: &Target) -> Result<()>;
    fn gc(&self, config: &Config) -> Result<()>;
    fn status(&self, config: &Config) -> Result<()>;
}

/// Tells whoever reads standard error of a problem that does not fail the call.
pub fn warn(problem: impl Display) {
    // There is nowhere left to report that this failed.
    let _ = writeln!(io::stderr(), "holdfast: {problem}");
}

pub fn serve(plugin: &impl Verbs) -> ExitCode {
    panic::set_hook(Box::new(|panic| {
        fail(
            Version::NEWEST,
            &Code::OTHER.because(format_args!("a bug in Holdfast: {panic}")),
        );
        process::exit(1)
    }));
    let mut version = Version::NEWEST;
    match respond(plugin, &mut version) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            fail(version, &error);
            ExitCode::FAILURE
        }
    }
}

/// Sets `version` as soon as it is known, for the sake of errors.
fn respond(plugin: &impl Verbs, version: &mut Version) -> Result<()> {
    let verb = match variable("CNI_COMMAND")?.as_str() {
        "" => return banner(plugin.name()),
        "VERSION" => {
            return print(
                &json!({"cniVersion": version.to_string(), "supportedVersions": Version::supported()}),
            );
        }
        command => Verb::parse(command)?,
    };
    let lossy = |name| {
        env::var_os(name)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let config = Config {
        search_path: lossy("CNI_PATH"),
        args: lossy("CNI_ARGS"),
        ..Config::parse(&standard_input()?)?
    };
    *version = config.version;
    if config.version < verb.since() {
        let problem = format!(
            "cniVersion is \"{version}\", which has no {verb}: use {} or later",
            verb.since()
        );
        return Err(Code::INCOMPATIBLE_VERSION.because(problem));
    }
    let target = || Target::from_environment(verb, &config);
    match verb {
        Verb::Add => plugin.add(&config, &target()?, &|result| {
            print(&result.to_json(config.version)?)
        }),
        Verb::Check => plugin.check(&config, &target()?),
        Verb::Del => plugin
            .del(&config, &target()?)
            .map_err(reword_not_found_for_go_cni),
        Verb::Gc => plugin.gc(&config),
        Verb::Status => plugin.status(&config),
    }
}

fn banner(name: &str) -> Result<()> {
    let (ours, versions) = (env!("CARGO_PKG_VERSION"), Version::supported().join(", "));
    let banner = format!(
        "CNI {name} plugin {REFERENCE_RELEASE}+holdfast.{ours}\nCNI protocol versions supported: {versions}\n"
    );
    io::stderr()
        .write_all(banner.as_bytes())
        .map_err(|error| failed_to("write the banner", &error))
}

fn standard_input() -> Result<Vec<u8>> {
    let mut input = Vec::new();
    let mut limited = io::stdin().take(json::SIZE_LIMIT as u64 + 1);
    limited
        .read_to_end(&mut input)
        .map_err(|error| failed_to("read the configuration", &error))?;
    Ok(input)
}

/// go-cni takes a DEL error with either of these phrases for success.
fn reword_not_found_for_go_cni(error: Error) -> Error {
    error.code.because(
        error
            .message
            .replace("not found", "absent")
            .replace("no such file or directory", "no such path"),
    )
}

fn print(document: &Value) -> Result<()> {
    let line = format!("{document}\n");
    io::stdout()
        .write_all(line.as_bytes())
        .map_err(|error| failed_to("write the result", &error))
}

fn fail(version: Version, error: &Error) {
    if print(
        &json!({"cniVersion": version.to_string(), "code": error.code.0, "msg": error.message}),
    )
    .is_err()
    {
        warn(error);
    }
}

fn failed_to(action: &str, error: &io::Error) -> Error {
    Code::IO_FAILURE.because(format_args!("cannot {action}: {error}"))
}
