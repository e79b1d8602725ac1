//! A plugin's `main`: from the environment to a verb, and from its outcome to standard output.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::panic;
use std::process::{self, ExitCode};

use serde_json::{Value, json};

use crate::call::variable;
use crate::{CniResult, Code, Config, Error, Result, Target, Verb, Version, json};

/// The release of the reference plugins that we stand in for. Nomad and nerdctl
/// read it from the banner, and go without features if it is older or has a `-suffix`.
const REFERENCE_RELEASE: &str = "v1.9.1";

pub trait Plugin {
    const NAME: &str;

    fn add(config: &Config, target: &Target) -> Result<CniResult>;
    fn check(config: &Config, target: &Target) -> Result<()>;
    fn del(config: &Config, target: &Target) -> Result<()>;
    fn gc(config: &Config) -> Result<()>;
    fn status(config: &Config) -> Result<()>;
}

/// Tells whoever reads standard error of a problem that does not fail the call.
pub fn warn(problem: impl Display) {
    // There is nowhere left to report that this failed.
    let _ = writeln!(io::stderr(), "holdfast: {problem}");
}

pub fn serve<P: Plugin>() -> ExitCode {
    panic::set_hook(Box::new(|panic| {
        fail(
            Version::NEWEST,
            &Code::OTHER.because(format_args!("a bug in Holdfast: {panic}")),
        );
        process::exit(1)
    }));
    let mut version = Version::NEWEST;
    match respond::<P>(&mut version) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            fail(version, &error);
            ExitCode::FAILURE
        }
    }
}

/// Sets `version` as soon as it is known, for the sake of errors.
fn respond<P: Plugin>(version: &mut Version) -> Result<()> {
    let verb = match variable("CNI_COMMAND")?.as_str() {
        "" => return banner(P::NAME),
        "VERSION" => {
            return print(
                &json!({"cniVersion": version.to_string(), "supportedVersions": Version::supported()}),
            );
        }
        command => Verb::parse(command)?,
    };
    let config = Config::parse(&standard_input()?)?;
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
        Verb::Add => print(&P::add(&config, &target()?)?.to_json(config.version)?),
        Verb::Check => P::check(&config, &target()?),
        Verb::Del => P::del(&config, &target()?).map_err(unmistakable),
        Verb::Gc => P::gc(&config),
        Verb::Status => P::status(&config),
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
fn unmistakable(error: Error) -> Error {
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
