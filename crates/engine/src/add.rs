//! The ADD that a plugin's program serves.

use cni::{CniResult, Config, Target};
use model::{Definition, Part};

use crate::attachment::{Attachment, Mandate};
use crate::counters::{ListEntry, count_add};
use crate::error::best_effort;
use crate::request::Request;
use crate::transaction::{Intent, Sync, Transaction};
use crate::{Action, Host, Result, events, loopback, notes, sweep};

/// ADD of one plugin, which is a chain of one.
pub fn add(
    host: &Host,
    definition: &Definition,
    config: &Config,
    target: &Target,
) -> Result<CniResult> {
    let intent = if host.settings.is_repairing {
        Intent::Repair
    } else {
        Intent::Add
    };
    let request = Request::read(host, definition, config, target, intent)?;
    if !request.part.gives_addresses() {
        config.previous()?;
    }
    let namespace = request.namespace(target)?;
    if request.part == Part::Loopback {
        return loopback::add(
            &mut Attachment::peek(host, &target.id),
            &request,
            target,
            namespace.as_ref(),
        );
    }
    refuse_bad_settings(host, target)?;
    let mut attachment = Attachment::lock(host, &target.id)?.readable()?;
    attachment.mandate = Mandate::Add;
    let transaction = Transaction::new(&mut attachment, target, namespace.as_ref(), intent);
    let result = transaction.run(vec![request], Sync::BeforeEffects)?.pop();
    count_add(&attachment, ListEntry::Plugin(definition.name));
    sweep::after_add(attachment);
    Ok(result.unwrap_or_default())
}

pub(crate) fn refuse_bad_settings(host: &Host, target: &Target) -> Result<()> {
    // An ADD around this one would have refused by now, so this is part of a repair.
    if host.settings.loan.is_some() {
        return Ok(());
    }
    let unknown = host.settings.unknown_variables.iter();
    unknown
        .filter(|one| one.likely.is_some())
        .for_each(cni::warn);
    let problem = host.settings.problem_of(&target.id.network);
    problem.map_or(Ok(()), |problem| Err(problem.clone().into()))
}

/// For a plugin's program, whatever its ADD has failed over.
pub fn log_failed_add(host: &Host, target: &Target, error: &cni::Error) {
    // A call of ours around this one logs what comes of it.
    if host.settings.loan.is_none() {
        // On a new host, this may be the first event.
        best_effort(notes::make_directory(host.store.root()));
        events::log(host, Action::Fail, target, &error.message);
    }
}
