//! Repair from the records alone, as the command and `watch` do it.

use std::path::Path;

use cni::AttachmentId;
use kernel::Namespace;
use model::{Mandate, Mode, Part, Resource, Scope};

use crate::attachment::{Attachment, inside, liveness};
use crate::chain::{replay, verify};
use crate::host::events;
use crate::resources::Options;
use crate::resources::rules::StaleFlows;
use crate::transition::group::{self, Member};
use crate::transition::{self, Report, placement};
use crate::{Builtins, Error, Host, Result};

/// So many share one change of the rules, and stay locked until it is made.
const GROUP: usize = 64;

/// An attachment to be repaired.
#[derive(Clone)]
pub struct Order {
    pub id: AttachmentId,
    /// A new, empty namespace to rebuild it in.
    pub new_sandbox: Option<String>,
    /// Whether what has changed inside the container is to be put back too.
    pub restores_inside: bool,
}

#[derive(Debug, Default)]
pub struct Repair {
    pub repaired: Vec<String>,
    /// What is still wrong afterwards, and why.
    pub remaining: Vec<String>,
    /// What it has left inside the container.
    pub changed: Vec<String>,
}

/// How far a look at an attachment goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// What Holdfast made. This waits for no server, and runs foreign plugins only for a rebuild.
    Own,
    /// Also the CHECK of each foreign plugin of a chain.
    Delegates,
}

/// Returns an outcome for each order. An attachment that a call is at work on gets
/// [`Error::Contended`]. One that is dead, or that a DEL has begun on, is left alone.
pub fn repair(
    host: &Host,
    orders: &[Order],
    depth: Depth,
    builtins: Builtins,
) -> Result<Vec<Result<Repair>>> {
    let mut flows = StaleFlows::default();
    let mut stages = Vec::new();
    for group in orders.chunks(GROUP) {
        let mut jobs = Vec::from_iter(group.iter().map(|order| repair_links(host, order, depth)));
        group::repair_rules(
            host,
            &mut Vec::from_iter(jobs.iter_mut().flatten().flatten()),
            &mut flows,
        );
        stages.extend(
            jobs.into_iter()
                .map(|job| Ok(job?.map(|job| finish(job, depth)))),
        );
    }
    // One walk over the tracked flows serves them all.
    flows.clear(host)?;
    // Last, and each under its own lock alone, since a delegate may take its time.
    let outcome = |(order, stage): (&Order, Result<Option<Stage>>)| match stage? {
        None => Ok(Repair::default()),
        Some(Stage::Done(repair)) => Ok(repair),
        Some(Stage::NeedsDelegates(repair)) => repair_chains(host, order, depth, repair, builtins),
    };
    Ok(orders.iter().zip(stages).map(outcome).collect())
}

enum Stage {
    Done(Repair),
    NeedsDelegates(Repair),
}

fn try_lock<'h>(host: &'h Host, id: &AttachmentId, depth: Depth) -> Result<Attachment<'h>> {
    let mut attachment =
        Attachment::try_lock(host, id)?.ok_or_else(|| Error::Contended(id.to_string()))?;
    attachment.is_hurried = depth == Depth::Own;
    attachment.readable()
}

/// `None` if there is nothing to repair.
fn repair_links<'h>(host: &'h Host, order: &Order, depth: Depth) -> Result<Option<Member<'h>>> {
    let mut attachment = try_lock(host, &order.id, depth)?;
    let record = &attachment.record;
    let namespace = match &order.new_sandbox {
        Some(path) => Some(open_new_namespace(Path::new(path))?),
        None => liveness::namespace_of(host, record)?,
    };
    if record.is_empty()
        || attachment.is_deleted()
        || (namespace.is_none() && liveness::is_gone(host, &attachment.key, record)?)
    {
        return Ok(None);
    }
    let origin = &record.placement.origin;
    if origin.boot_id == host.here.boot_id && origin.host != host.here.host {
        let id = &order.id;
        return Err(Error::Refused(format!(
            "{id} was attached from another host namespace: repair it from there"
        )));
    }
    if order.new_sandbox.is_some() || record.dead_since.is_some() || attachment.is_damaged() {
        let target = attachment.target(
            order
                .new_sandbox
                .as_ref()
                .unwrap_or(&record.placement.sandbox),
        );
        placement::prepare_repair(&mut attachment, &target, namespace.as_ref())?;
    }
    let refusal = take_mandate(&mut attachment, order, namespace.as_ref())?;
    let mut member = Member::repair_links(attachment, namespace.as_ref())?;
    let report = &mut member.report;
    report
        .errors
        .extend(refusal.filter(|_| !report.changed.is_empty()));
    Ok(Some(member))
}

/// Returns why the inside cannot be restored, if that was asked for.
fn take_mandate(
    attachment: &mut Attachment,
    order: &Order,
    namespace: Option<&Namespace>,
) -> Result<Option<Error>> {
    let Some(namespace) = namespace.filter(|_| order.restores_inside) else {
        return Ok(None);
    };
    let Some(how) = inside::handover(attachment, namespace)? else {
        attachment.mandate = Mandate::Restore;
        return Ok(None);
    };
    let advice = attachment.record.how_to_replace();
    Ok(Some(Error::Refused(format!(
        "the container has handed its link over, and restoring it would cut that off: {how}. If that is not meant, {advice}"
    ))))
}

fn finish(member: Member, depth: Depth) -> Stage {
    let Report {
        corrected,
        mut left,
        changed,
        errors,
        is_unfit_for_rules,
    } = member.report;
    events::log_repair(
        member.attachment.host,
        &member.attachment.record,
        &corrected,
    );
    let chains = &member.attachment.record.chains;
    let is_of_the_chain = |one: &model::Difference| {
        one.resource == Resource::FinalResult || one.resource.part().is_an_adjustment()
    };
    let is_due = chains.iter().any(|chain| chain.pending().is_some())
        || left.iter().any(|one| one.resource == Resource::FinalResult);
    let needs_delegates = !chains.is_empty() && (is_due || depth == Depth::Delegates);
    // Where it could not be begun, there is nothing to finish.
    let is_rebuilt = member.attachment.record.rebuild.is_some() && !is_unfit_for_rules;
    left.retain(|one| !(one.is_a_waiting_claim() || (needs_delegates && is_of_the_chain(one))));
    let mut remaining = Vec::from_iter(left.iter().map(ToString::to_string));
    remaining.extend(errors.iter().map(ToString::to_string));
    let repair = Repair {
        repaired: corrected.iter().map(ToString::to_string).collect(),
        remaining,
        changed: changed.iter().map(ToString::to_string).collect(),
    };
    if needs_delegates || is_rebuilt {
        Stage::NeedsDelegates(repair)
    } else {
        Stage::Done(repair)
    }
}

fn repair_chains(
    host: &Host,
    order: &Order,
    depth: Depth,
    mut repair: Repair,
    builtins: Builtins,
) -> Result<Repair> {
    let mut attachment = match try_lock(host, &order.id, depth) {
        // What has been done must still be told.
        Err(error) if !repair.repaired.is_empty() => {
            repair.remaining.push(error.to_string());
            return Ok(repair);
        }
        locked => locked?,
    };
    if attachment.is_deleted() {
        return Ok(repair);
    }
    match liveness::namespace_of(host, &attachment.record)? {
        Some(namespace) => {
            take_mandate(&mut attachment, order, Some(&namespace))?;
            if !attachment.record.chains.is_empty() {
                let (repaired, remaining) = verify::repair(&mut attachment, &namespace, builtins);
                repair.repaired.extend(repaired);
                repair
                    .remaining
                    .extend(remaining.iter().map(ToString::to_string));
                adjust_again(&mut attachment, &namespace, &mut repair)?;
            }
            match replay::finish(&mut attachment, &namespace) {
                Ok(true) if repair.repaired.is_empty() => {
                    repair.repaired.push("its rebuild was unfinished".into())
                }
                Ok(_) => {}
                Err(error) => repair.remaining.push(error.to_string()),
            }
        }
        None => {
            let unfinished = attachment
                .record
                .chains
                .iter()
                .filter_map(verify::unfinished_repair)
                .chain(replay::unfinished(&attachment.record));
            repair
                .remaining
                .extend(unfinished.map(|one| one.to_string()));
        }
    }
    Ok(repair)
}

/// A foreign plugin may just have made the interface again.
fn adjust_again(
    attachment: &mut Attachment,
    namespace: &Namespace,
    repair: &mut Repair,
) -> Result<()> {
    let scope = Scope::of(attachment.record.edits_for(&Part::ADJUSTMENTS));
    let report = transition::repair(
        attachment,
        &scope,
        Options::new(Mode::Repair, Some(namespace)),
    )?;
    let corrected = report.corrected.iter();
    repair.repaired.extend(corrected.map(ToString::to_string));
    let left = report.into_result().err();
    repair.remaining.extend(left.map(|error| error.to_string()));
    Ok(())
}

fn open_new_namespace(path: &Path) -> Result<Namespace> {
    if Namespace::is_current(path) {
        return Err(Error::Refused(format!(
            "{path:?} is the host's own network namespace"
        )));
    }
    Namespace::open(path)?
        .ok_or_else(|| Error::Refused(format!("{path:?} is not a network namespace")))
}
