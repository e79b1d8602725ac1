//! Giving a running container its interface again. That is a replay of its whole list, and no packet passes
//! until all of it has succeeded: a task that came back without its sidecar's redirects would be outside
//! its mesh.
//!
//! The record says that one is under way, so whichever repair comes next finishes it.

use cni::cache::{self, CachedCall};
use cni::{CniResult, Environment, Invocation, Target, Verb, Version};
use kernel::{Namespace, Release};
use model::{Difference, Mode, Problem, Rebuild, Record, Resource, Scope, Spec, moved_to};
use netfilter::gate;

use crate::attachment::{Attachment, Mandate};
use crate::error::{best_effort, despite_the_disk};
use crate::reconcile::{self, Options};
use crate::{Error, Result, chain, check, inspect, liveness, loopback, settings, unleased};

/// Call before the interface is made.
pub(crate) fn begin(attachment: &mut Attachment, namespace: &Namespace) -> Result<()> {
    if attachment.mandate == Mandate::Add {
        return Ok(());
    }
    unleased::refuse_if_taken(attachment)?;
    let record = &mut attachment.record;
    let in_place = Rebuild {
        is_in_place: !record.is_partial,
        ..Rebuild::default()
    };
    record.rebuild.get_or_insert(in_place).replayed = 0;
    despite_the_disk(attachment.save())?;
    let (key, ifname) = (&attachment.key, &attachment.record.id.ifname);
    Ok(namespace.enter(|| gate::close(key, ifname))?)
}

/// For an ADD or a DEL, after which the list is the runtime's to run.
pub(crate) fn call_off(attachment: &mut Attachment) -> Result<()> {
    if attachment.record.rebuild.is_none() || attachment.is_beneath_a_call() {
        return Ok(());
    }
    if let Some(namespace) = liveness::namespace_of(attachment.host, &attachment.record)? {
        namespace.enter(|| gate::open(&attachment.key))?;
    }
    attachment.record.rebuild = None;
    Ok(())
}

pub(crate) fn unfinished(record: &Record) -> Option<Difference> {
    let problem = Problem::Rebuilding(record.rebuild.as_ref()?.failure.clone());
    Some(Difference::unnamed(
        Resource::Link(model::LinkId::Container),
        problem,
    ))
}

/// Whether a chain inside `checkpoint` has yet to be run again. Its own repair does that.
pub(crate) fn waits_for_a_chain(record: &Record) -> bool {
    record.chains.iter().any(|chain| chain.pending().is_some())
}

/// Runs the rest of the list, and lets packets pass. Returns whether there was anything to finish.
pub(crate) fn finish(attachment: &mut Attachment, namespace: &Namespace) -> Result<bool> {
    let record = &attachment.record;
    if record.rebuild.is_none()
        || waits_for_a_chain(record)
        || attachment.is_beneath_a_call()
        || attachment.is_deleted()
    {
        return Ok(false);
    }
    let outcome = replay(attachment, namespace)
        .and_then(|()| Ok(namespace.enter(|| gate::open(&attachment.key))?));
    match (&outcome, &mut attachment.record.rebuild) {
        (Err(error), Some(rebuild)) => rebuild.failure = Some(error.to_string()),
        (_, rebuild) => *rebuild = None,
    }
    despite_the_disk(attachment.save())?;
    unfinished(&attachment.record).map_or(Ok(true), |one| Err(Error::Differences(vec![one])))
}

fn replay(attachment: &mut Attachment, namespace: &Namespace) -> Result<()> {
    let (spec, whole) = inspect::whole(&attachment.record, Some(namespace))?;
    let is_resumed = attachment
        .record
        .rebuild
        .as_ref()
        .is_some_and(|one| one.replayed > 0);
    // What a foreign plugin has changed since must stay.
    if !is_resumed {
        loopback::check(attachment, Options::new(Mode::Repair, Some(namespace)))?;
        restore(attachment, namespace, &spec, whole)?;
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
    let mut follows_foreign = is_resumed;
    for (place, plugin) in plugins.into_iter().enumerate() {
        if attachment
            .record
            .rebuild
            .as_ref()
            .is_some_and(|one| place < one.replayed)
        {
            continue;
        }
        let plugin = Invocation {
            search_path: search_path.clone(),
            ..plugin
        };
        let own = Scope::of(attachment.record.edits_of(&plugin.plugin));
        if !own.is_empty() && follows_foreign {
            restore(attachment, namespace, &spec, own)?;
        } else if own.is_empty() && Release::of(&plugin.locate()?)? == Release::None {
            run_again(attachment, &plugin, &target, (place > 0).then_some(&result))?;
            follows_foreign = true;
            attachment
                .record
                .rebuild
                .iter_mut()
                .for_each(|one| one.replayed = place + 1);
            despite_the_disk(attachment.save())?;
        }
    }
    Ok(())
}

/// Fails over anything of `scope` that the container's traffic needs, and still lacks.
fn restore(
    attachment: &mut Attachment,
    namespace: &Namespace,
    spec: &Spec,
    mut scope: Scope,
) -> Result<()> {
    // A foreign plugin may have yet to give it one of the result's addresses.
    scope.retain(|resource| *resource != Resource::FinalResult);
    let options = Options::new(Mode::Repair, Some(namespace));
    let mut report = reconcile::converge_on(attachment, spec, &scope, options)?;
    check::log_repair(attachment, &report.corrected);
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
        let previous = previous.filter(|_| {
            plugin
                .config()
                .is_ok_and(|one| one.version >= Version::CHECK)
        });
        let delete =
            |environment: Environment| plugin.call(Verb::Del, Some(target), previous, environment);
        // If something of it is in the way, the ADD will say so.
        best_effort(attachment.delegate(&repairing, delete));
        best_effort(chain::remove_shaping_of(attachment, plugin));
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
