//! Commits a chain's result to the journal. Last in a list, it records what the plugins before it
//! made. With `plugins`, it runs those and records each call.

mod config;

use cni::{Answer, Config, Result, Target, Verbs};
use engine::{Host, List};
use model::{Definition, Edit, Facts, FinalResult, Hints, Part, Plugin};

pub use self::config::Checkpoint;
use crate::program::{self, host};

pub const DEFINITION: Definition = Definition {
    name: "checkpoint",
    part: Part::FinalResult,
    read: |config, _| Ok(Box::new(Checkpoint::read(config)?)),
    hints: Hints::of,
};

pub const KEYS: &[&str] = &["plugins", "repair"];

/// As the last of a list.
const LAST: program::Program = program::Program(&DEFINITION);

impl Plugin for Checkpoint {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let result = facts.require_previous()?;
        Ok(vec![Edit::Finish(FinalResult {
            result: result.clone(),
            addresses: result.addresses_of(&facts.target.id.ifname),
            repair: self.repair,
        })])
    }
}

impl From<Checkpoint> for List {
    fn from(checkpoint: Checkpoint) -> Self {
        Self {
            name: DEFINITION.name,
            plugins: checkpoint.plugins,
            repair: checkpoint.repair,
            builtins: crate::BUILTINS,
        }
    }
}

/// Serves both forms.
pub struct Program;

impl Verbs for Program {
    fn name(&self) -> &str {
        DEFINITION.name
    }

    fn add(&self, config: &Config, target: &Target, answer: Answer) -> Result<()> {
        program::add(target, |host| {
            let overrides = &host.settings.overrides;
            let checkpoint = overrides.read(self.name(), config, Checkpoint::read)?;
            for capability in &checkpoint.starved {
                cni::warn(format_args!(
                    "a plugin inside checkpoint has the capability {capability:?}, which the \
                     runtime fills only if checkpoint has it too"
                ));
            }
            if checkpoint.plugins.is_empty() {
                engine::add(host, &DEFINITION, config, target, answer)?;
            } else {
                engine::add_list(host, &checkpoint.into(), config.previous()?, target, answer)?;
            }
            Ok(())
        })
    }

    fn check(&self, config: &Config, target: &Target) -> Result<()> {
        let host = &host()?;
        let checkpoint = read_leniently(host, config)?;
        if checkpoint.plugins.is_empty() {
            return Ok(engine::check(host, &DEFINITION, config, target)?);
        }
        let previous = config.require_previous()?;
        Ok(engine::check_list(
            host,
            &checkpoint.into(),
            &previous,
            target,
        )?)
    }

    /// The record says which form it had.
    fn del(&self, config: &Config, target: &Target) -> Result<()> {
        let host = &host()?;
        // A list that ADD refused has made nothing.
        let checkpoint = read_leniently(host, config).unwrap_or_default();
        let previous = Hints::of(config).previous;
        Ok(engine::delete_list(
            host,
            &checkpoint.into(),
            previous.as_ref(),
            target,
        )?)
    }

    fn gc(&self, config: &Config) -> Result<()> {
        config.valid_attachments()?;
        let list = read_leniently(&host()?, config)?.into();
        LAST.gc(config)
            .and(engine::collect_garbage_of_list(&list).map_err(Into::into))
    }

    fn status(&self, config: &Config) -> Result<()> {
        let host = &host()?;
        engine::status(host, &DEFINITION, config)?;
        Ok(engine::status_of_list(
            &read_leniently(host, config)?.into(),
        )?)
    }
}

fn read_leniently(host: &Host, config: &Config) -> Result<Checkpoint> {
    (host.settings.overrides).read_leniently(DEFINITION.name, config, Checkpoint::read)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{Scene, dual_stack};

    #[test]
    fn last_in_a_list_it_records_the_result_and_passes_it_on() {
        let mut scene = Scene::new(&DEFINITION, json!({"repair": true}));
        assert!(scene.plan().unwrap_err().message.contains("prevResult"));
        scene.previous = Some(dual_stack());
        let end = scene.spec().final_result.unwrap();
        assert_eq!(
            (end.result, end.addresses.len(), end.repair),
            (dual_stack(), 2, true)
        );
        assert_eq!(scene.result(), dual_stack());
    }
}
