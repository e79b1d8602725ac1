//! A plugin as a program of its own.

use std::process::ExitCode;

use cni::{Answer, Config, Result, Target, Verbs};
use engine::{Host, Settings};
use model::{Definition, Part};

pub fn serve(definition: &'static Definition) -> ExitCode {
    cni::serve(&Program(definition))
}

pub(crate) struct Program(pub &'static Definition);

pub(crate) fn host() -> Result<Host> {
    Ok(Host::open(Settings::load(crate::VOCABULARY))?)
}

/// Runs an ADD, and logs its failure.
pub(crate) fn add(target: &Target, add: impl FnOnce(&Host) -> Result<()>) -> Result<()> {
    let host = host()?;
    add(&host).inspect_err(|error| engine::log_failed_add(&host, target, error))
}

impl Verbs for Program {
    fn name(&self) -> &str {
        self.0.name
    }

    fn add(&self, config: &Config, target: &Target, answer: Answer) -> Result<()> {
        add(target, |host| {
            Ok(engine::add(host, self.0, config, target, answer)?)
        })
    }

    fn check(&self, config: &Config, target: &Target) -> Result<()> {
        Ok(engine::check(&host()?, self.0, config, target)?)
    }

    fn del(&self, config: &Config, target: &Target) -> Result<()> {
        Ok(engine::delete(&host()?, self.0, config, target)?)
    }

    fn gc(&self, config: &Config) -> Result<()> {
        if !Part::HELD.contains(&self.0.part) {
            return Ok(());
        }
        let valid = config.valid_attachments()?;
        let host = host()?;
        let overridden = host.settings.overrides.apply(self.0.name, config);
        let hints = (self.0.hints)(overridden.as_ref().unwrap_or(config));
        Ok(engine::collect_garbage(
            &host,
            &config.network,
            valid.as_deref(),
            &hints,
        )?)
    }

    fn status(&self, config: &Config) -> Result<()> {
        Ok(engine::status(&host()?, self.0, config)?)
    }
}
