//! DEL replays what was recorded, whatever the configuration says by now.

use cni::{CniResult, Environment, Invocation, Target, Verb, Version};
use model::{Call, Chain, Definition, Part};

use super::{Builtins, List, definition_of, recognise_own_calls};
use crate::attachment::Attachment;
use crate::error::{Failures, despite_the_disk};
use crate::teardown::{self, Removal};
use crate::{Host, Result, liveness, loopback};

/// The list's own plugins get the DEL only if no chain is recorded.
pub fn delete(
    host: &Host,
    list: &List,
    previous: Option<&CniResult>,
    target: &Target,
) -> Result<()> {
    let mut attachment = Attachment::lock(host, &target.id)?;
    teardown::begin_deletion(&mut attachment);
    // Foreign plugins delete by name, and fail on a path that is no namespace.
    let found = liveness::namespace_to_leave(host, &attachment.record, &target.sandbox)?;
    let removal = Removal {
        is_exiting: true,
        ..Removal::of(found.map_or("", |(path, _)| path))
    };
    let chains = &attachment.record.chains;
    let made_everything = chains
        .iter()
        .any(|chain| chain.input.is_none() && chain.latest_result().is_some());
    let summary = crate::events::summary(&attachment.record, Part::FinalResult);
    if chains.is_empty() {
        // A plugin that is not there has made nothing.
        let present = list.plugins.iter().filter(|plugin| plugin.locate().is_ok());
        let mut presumed = Chain::new(None, present.cloned().collect()).presumed(previous);
        recognise_own_calls(&mut presumed, list.builtins)?;
        undo(
            &mut attachment,
            &presumed,
            |_, _| true,
            list.builtins,
            &removal,
            &[],
        )?;
    }
    undo_all(&mut attachment, list.builtins, &removal)?;
    // A full disk may have kept the plugins from noting what they removed.
    if made_everything && !attachment.record.is_empty() {
        teardown::remove(&mut attachment, &Part::HELD, &removal)?;
    } else {
        teardown::remove(&mut attachment, &[Part::FinalResult], &removal)?;
    }
    if let Some(summary) = summary {
        crate::events::log(host, crate::Action::Del, &attachment.record, &summary);
    }
    Ok(())
}

/// Undoes every recorded chain, and forgets each one that went well.
pub(crate) fn undo_all(
    attachment: &mut Attachment,
    builtins: Builtins,
    removal: &Removal,
) -> Result<()> {
    let mut failures = Failures::default();
    for chain in attachment.record.chains.clone().iter().rev() {
        if failures
            .keep(undo(attachment, chain, |_, _| true, builtins, removal, &[]))
            .is_some()
        {
            attachment
                .record
                .chains
                .retain(|other| !other.has_plugins_of(chain));
            failures.keep(despite_the_disk(attachment.save()));
        }
    }
    failures.into_result()
}

/// DEL of the chosen calls that have been made, in reverse. Each is reached although another fails.
/// A plugin of ours that is not among `builtins` is left to the caller.
pub(super) fn undo(
    attachment: &mut Attachment,
    chain: &Chain,
    is_chosen: impl Fn(usize, &Call) -> bool,
    builtins: Builtins,
    removal: &Removal,
    environment: Environment,
) -> Result<()> {
    let target = attachment.target(&removal.sandbox);
    let previous = chain
        .latest_result()
        .or(chain.result_after(chain.calls.len()));
    let calls = chain.calls.iter().enumerate().rev();
    let calls = Vec::from_iter(
        calls
            .filter(|(place, call)| call.sent.is_some() && is_chosen(*place, call))
            .map(|(_, call)| call),
    );
    let mut failures = Failures::default();
    for neighbours in calls.chunk_by(|one, next| one.in_process && next.in_process) {
        match neighbours {
            [
                Call {
                    in_process: false,
                    sent: Some(plugin),
                    ..
                },
            ] => {
                let takes_result = plugin
                    .config()
                    .is_ok_and(|config| config.version >= Version::CHECK);
                let previous = previous.filter(|_| takes_result);
                let call = |environment: Environment| {
                    plugin.call(Verb::Del, Some(&target), previous, environment)
                };
                if failures
                    .keep(attachment.delegate(environment, call))
                    .is_some()
                    && !removal.is_exiting
                {
                    failures.keep(remove_shaping_of(attachment, plugin));
                }
            }
            own => drop(failures.keep(undo_own(attachment, own, builtins, previous, removal))),
        }
    }
    failures.into_result()
}

/// A plugin that limits rates leaves its queueing disciplines to go with the link. Where the link
/// stays, they would send its packets to a device that has gone, and fail the plugin's next ADD.
pub(crate) fn remove_shaping_of(attachment: &Attachment, plugin: &Invocation) -> Result<()> {
    if plugin.config()?.limits_rates()
        && let Some(link) = attachment.link()?
    {
        attachment.host.socket.remove_bucket(&link)?;
        attachment.host.socket.remove_ingress(&link)?;
    }
    Ok(())
}

/// One removal serves them all.
fn undo_own(
    attachment: &mut Attachment,
    calls: &[&Call],
    builtins: Builtins,
    previous: Option<&CniResult>,
    removal: &Removal,
) -> Result<()> {
    let mut removal = removal.clone();
    let mut parts = Vec::new();
    for call in calls {
        if let Some(Definition {
            name, part, hints, ..
        }) = definition_of(&call.configured, builtins)
        {
            let listed = call.configured.config()?;
            let overridden = attachment.host.settings.overrides.apply(name, &listed);
            removal.hints = removal.hints.or(hints(&overridden.unwrap_or(listed)));
            parts.push(*part);
        }
    }
    removal.hints.previous = previous.cloned();
    let has_loopback = parts.contains(&Part::Loopback);
    parts.retain(|&part| part != Part::Loopback);
    if !parts.is_empty() {
        teardown::delete_parts(attachment, &parts, &removal)?;
    }
    if has_loopback {
        loopback::delete(&attachment.target(&removal.sandbox))?;
    }
    Ok(())
}
