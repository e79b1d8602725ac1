//! DEL. It spans several processes, and from its first on, repair keeps away.

use cni::{CniResult, Config, Target};
use model::{Definition, Part};

use crate::attachment::Attachment;
use crate::attachment::phase::Phase;
use crate::host::events;
use crate::resources::interface::Wait;
use crate::steps::delete::delete_parts;
use crate::steps::loopback;
use crate::{Action, Host, List, Result, chain};

pub fn delete(
    host: &Host,
    definition: &Definition,
    config: &Config,
    target: &Target,
) -> Result<()> {
    if definition.part == Part::Loopback {
        return loopback::delete(target);
    }
    let mut attachment = Attachment::lock(host, &target.id)?;
    let overridden = host.settings.overrides.apply(definition.name, config);
    let mut readings = vec![overridden.as_ref().unwrap_or(config)];
    // With no record, nothing says whether it was made with the settings file's keys.
    if overridden.is_some() && !attachment.record.has(definition.part) {
        readings.push(config);
    }
    attachment.enter(Phase::Deleting)?;
    readings.into_iter().try_for_each(|config| {
        let (parts, hints) = ([definition.part], (definition.hints)(config));
        delete_parts(
            &mut attachment,
            &parts,
            &hints,
            &target.sandbox,
            Wait::UntilUnlisted,
        )
    })
}

pub fn delete_list(
    host: &Host,
    list: &List,
    previous: Option<&CniResult>,
    target: &Target,
) -> Result<()> {
    let mut attachment = Attachment::lock(host, &target.id)?;
    attachment.enter(Phase::Deleting)?;
    let summary = events::summary(&attachment.record, Part::FinalResult);
    chain::delete::run(&mut attachment, list, previous, &target.sandbox)?;
    if let Some(summary) = summary {
        events::log(host, Action::Del, &attachment.record, &summary);
    }
    Ok(())
}
