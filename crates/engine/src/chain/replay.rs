//! Giving a running container its interface again. That is a replay of its whole list, and no packet passes
//! until all of it has succeeded: a task that came back without its sidecar's redirects would be outside
//! its mesh.
//!
//! The record says that one is under way, so whichever repair comes next finishes it.

use cni::cache::{self, CachedCall};
use cni::{CniResult, Environment, Invocation, Target, Verb};
use kernel::{Namespace, Release};
use model::{Difference, Mode, Problem, Record, Resource, Scope, moved_to};

use crate::attachment::Attachment;
use crate::error::best_effort;
use crate::host::settings;
use crate::resources::{Options, delegates};
use crate::steps::loopback;
use crate::transition::{self, calls};
use crate::{Error, Result};

pub fn unfinished(record: &Record) -> Option<Difference> {
    let problem = Problem::Rebuilding(record.rebuild.as_ref()?.failure.clone());
    Some(Difference::unnamed(
        Resource::Link(model::LinkId::Container),
        problem,
    ))
}

/// Runs the rest of the list, and lets packets pass. Returns whether there was anything to finish.
pub(crate) fn finish(attachment: &mut Attachment, namespace: &Namespace) -> Result<bool> {
    let record = &attachment.record;
    // A chain's own repair runs that again.
    let waits_for_a_chain = record.chains.iter().any(|chain| chain.pending().is_some());
    if record.rebuild.is_none()
        || waits_for_a_chain
        || attachment.is_beneath_a_call()
        || attachment.is_deleted()
    {
        return Ok(false);
    }
    let outcome = replay(attachment, namespace);
    attachment.conclude_rebuild(namespace, outcome)?;
    unfinished(&attachment.record).map_or(Ok(true), |one| Err(Error::Differences(vec![one])))
}

fn replay(attachment: &mut Attachment, namespace: &Namespace) -> Result<()> {
    let replayed = attachment
        .record
        .rebuild
        .as_ref()
        .map_or(0, |one| one.replayed);
    // What a foreign plugin has changed since must stay.
    if replayed == 0 {
        let whole = calls::whole_scope(&attachment.record, Some(namespace))?;
        loopback::check(attachment, Options::new(Mode::Repair, Some(namespace)))?;
        restore(attachment, namespace, whole)?;
    }
    let Some(call) = cache::call_of(&attachment.record.id)? else {
        return Ok(());
    };
    let CachedCall {
        plugins, result, ..
    } = call;
    let target = attachment.target(&attachment.record.placement.sandbox);
    let result = moved_to(&result, &target.sandbox);
    let recorded_path = attachment.record.search_path.clone();
    let search_path = recorded_path.unwrap_or(cni::USUAL_SEARCH_PATH.into());
    let mut follows_foreign = replayed > 0;
    for (place, plugin) in plugins.into_iter().enumerate().skip(replayed) {
        let plugin = Invocation {
            search_path: search_path.clone(),
            ..plugin
        };
        let own = Scope::of(attachment.record.edits_of(&plugin.plugin));
        if !own.is_empty() && follows_foreign {
            restore(attachment, namespace, own)?;
        } else if own.is_empty() && Release::of(&plugin.locate()?)? == Release::None {
            run_again(attachment, &plugin, &target, (place > 0).then_some(&result))?;
            follows_foreign = true;
            attachment.note_replayed(place + 1)?;
        }
    }
    Ok(())
}

/// Fails over anything of `scope` that the container's traffic needs, and still lacks.
fn restore(attachment: &mut Attachment, namespace: &Namespace, mut scope: Scope) -> Result<()> {
    // A foreign plugin may have yet to give it one of the result's addresses.
    scope.retain(|resource| *resource != Resource::FinalResult);
    let options = Options::new(Mode::Repair, Some(namespace));
    let mut report = transition::repair(attachment, &scope, options)?;
    if !report.is_unfit_for_rules {
        // A failing disk is no reason to leave a container cut off.
        report.left.retain(|one| one.resource != Resource::Leases);
        report.errors.retain(|error| !error.is_of_the_disk());
    }
    report.into_result()
}

/// `previous` is the list's final result, which is the only one that the runtime keeps.
fn run_again(
    attachment: &mut Attachment,
    plugin: &Invocation,
    target: &Target,
    previous: Option<&CniResult>,
) -> Result<()> {
    let repairing = [(settings::REPAIRING, "1".to_owned())];
    // One that is first has made the interface through a plugin of ours, which its DEL would undo.
    if previous.is_some() {
        // If something of it is in the way, the ADD will say so.
        best_effort(delegates::delete(
            attachment, plugin, target, previous, &repairing,
        ));
        best_effort(delegates::remove_shaping_of(attachment, plugin));
    }
    let add = |environment: Environment| plugin.add(target, previous, environment);
    match attachment.delegate(&repairing, add) {
        Err(error) => excuse(attachment, plugin, target, previous, error),
        Ok(_) => Ok(()),
    }
}

/// For a failed ADD. What the plugin set up in the namespace may have outlasted the link, and its DEL, and
/// be in its own way. That is no failure if its CHECK passes.
pub(crate) fn excuse(
    attachment: &mut Attachment,
    plugin: &Invocation,
    target: &Target,
    previous: Option<&CniResult>,
    error: Error,
) -> Result<()> {
    let rebuild = attachment.record.rebuild.as_ref();
    let is_in_place = previous.is_some() && rebuild.is_some_and(|one| one.is_in_place);
    let check =
        |environment: Environment| plugin.call(Verb::Check, Some(target), previous, environment);
    if is_in_place && attachment.delegate(&[], check).is_ok() {
        cni::warn(format_args!("{error}; its work has outlasted the link"));
        return Ok(());
    }
    Err(error)
}
