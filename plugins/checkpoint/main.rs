//! Commits a chain's result to the journal. Last in a list, it records what the
//! plugins before it made; with `plugins`, it runs those and records each call.

mod config;

use std::process::ExitCode;

use attachment::{Clues, Host};
use cni::{CniResult, Code, Config, Plugin, Result, Target, Verb};

use crate::config::Settings;

struct Checkpoint;

impl Plugin for Checkpoint {
    const NAME: &str = "checkpoint";

    fn add(config: &Config, target: &Target) -> Result<CniResult> {
        let Settings {
            plugins,
            repair,
            starved,
        } = Settings::read(config)?;
        for capability in starved {
            cni::warn(format_args!(
                "a plugin inside checkpoint has the capability {capability:?}, which the runtime \
                 fills only if checkpoint has it too"
            ));
        }
        if plugins.is_empty() {
            let result = config.require_previous()?;
            Host::open()?.add_checkpoint(target, &result, repair)?;
            return Ok(result);
        }
        Ok(Host::open()?.add_chain(target, config.previous()?, plugins, repair)?)
    }

    fn check(config: &Config, target: &Target) -> Result<()> {
        let (
            Settings {
                plugins, repair, ..
            },
            previous,
        ) = (Settings::read(config)?, config.require_previous()?);
        if plugins.is_empty() {
            return Ok(Host::open()?.check_checkpoint(target, &previous, repair)?);
        }
        Ok(Host::open()?.check_chain(target, &previous, plugins)?)
    }

    fn del(config: &Config, target: &Target) -> Result<()> {
        // A list that ADD refused, or a plugin that is not there, has made nothing.
        let mut plugins = Settings::read(config)
            .map(|settings| settings.plugins)
            .unwrap_or_default();
        plugins.retain(|plugin| plugin.locate().is_ok());
        Ok(Host::open()?.delete_checkpoint(
            target,
            Clues::from(config).previous.as_ref(),
            plugins,
        )?)
    }

    fn gc(config: &Config) -> Result<()> {
        let (valid, settings) = (config.valid_attachments()?, Settings::read(config)?);
        let collected =
            Host::open()?.collect_garbage(&config.network, valid.as_deref(), &Clues::default());
        let delegated = settings
            .plugins
            .iter()
            .map(|plugin| plugin.call(Verb::Gc, None, None));
        // Each is called although another fails.
        delegated.fold(collected.map_err(Into::into), Result::and)
    }

    fn status(config: &Config) -> Result<()> {
        let settings = Settings::read(config)?;
        if attachment::settings::is_diagnosing() {
            Host::open()?.ready_for_add(None, false)?;
        }
        settings.plugins.iter().try_for_each(|plugin| {
            plugin
                .locate()
                .map_err(|error| Code::UNAVAILABLE.because(error))?;
            plugin.call(Verb::Status, None, None)
        })
    }
}

fn main() -> ExitCode {
    cni::serve::<Checkpoint>()
}
