//! Repairing many attachments at once, as after a flush: links one by one, rules in groups.

use std::path::Path;

use cni::AttachmentId;
use kernel::Namespace;
use model::{Mode, Resource, Scope, Spec};
use netfilter::Purpose;

use crate::attachment::{Attachment, Mandate};
use crate::chain::{self, Builtins};
use crate::reconcile::{self, Options, Report};
use crate::rules::{self, Batch, StaleFlows, Subject};
use crate::{Depth, Error, Host, Result, check, inside, inspect, liveness, rebuild};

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

/// One attachment's repair so far.
struct Job<'h> {
    attachment: Attachment<'h>,
    spec: Spec,
    purposes: Vec<Purpose>,
    report: Report,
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
        let mut jobs = Vec::from_iter(group.iter().map(|order| repair_links(host, order)));
        repair_rules(
            host,
            &mut Vec::from_iter(jobs.iter_mut().flatten().flatten()),
            &mut flows,
        );
        stages.extend(
            jobs.into_iter()
                .map(|job| Ok(job?.map(|job| job.finish(depth)))),
        );
    }
    // One walk over the tracked flows serves them all.
    flows.clear(host)?;
    // Last, and each under its own lock alone, since a delegate may take its time.
    let outcome = |(order, stage): (&Order, Result<Option<Stage>>)| match stage? {
        None => Ok(Repair::default()),
        Some(Stage::Done(repair)) => Ok(repair),
        Some(Stage::NeedsDelegates(repair)) => repair_chains(host, order, repair, builtins),
    };
    Ok(orders.iter().zip(stages).map(outcome).collect())
}

enum Stage {
    Done(Repair),
    NeedsDelegates(Repair),
}

fn try_lock<'h>(host: &'h Host, id: &AttachmentId) -> Result<Attachment<'h>> {
    let attachment = Attachment::try_lock(host, id)?;
    attachment
        .ok_or_else(|| Error::Contended(id.to_string()))?
        .readable()
}

/// `None` if there is nothing to repair.
fn repair_links<'h>(host: &'h Host, order: &Order) -> Result<Option<Job<'h>>> {
    let mut attachment = try_lock(host, &order.id)?;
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
        check::prepare_repair(&mut attachment, &target, namespace.as_ref())?;
    }
    let refusal = take_mandate(&mut attachment, order, namespace.as_ref())?;
    let (spec, mut scope) = inspect::whole(&attachment.record, namespace.as_ref())?;
    let mut purposes = scope.purposes();
    scope.retain(|resource| !matches!(resource, Resource::Rules(_)));
    let options = Options::new(Mode::Repair, namespace.as_ref());
    let mut report = reconcile::reconcile(
        &mut attachment,
        &spec,
        &scope,
        options,
        &mut Default::default(),
    )?;
    report
        .errors
        .extend(refusal.filter(|_| !report.changed.is_empty()));
    if report.is_unfit_for_rules {
        purposes.clear();
    }
    Ok(Some(Job {
        attachment,
        spec,
        purposes,
        report,
    }))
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

fn repair_rules(host: &Host, jobs: &mut [&mut Job], flows: &mut StaleFlows) {
    if jobs.iter().all(|job| job.purposes.is_empty()) {
        return;
    }
    let want_all = |batch: &mut Batch| -> Result<Vec<_>> {
        jobs.iter()
            .map(|job| batch.want(&job.subject(), &job.purposes))
            .collect()
    };
    match rules::change(host, flows, want_all) {
        Ok(found) => jobs
            .iter_mut()
            .zip(found)
            .for_each(|(job, found)| job.note_rules(found)),
        // Waiting for the lock once for each would take as many times as long.
        Err(error @ Error::Journal(journal::Error::Busy { .. })) => {
            let words = error.to_string();
            jobs.iter_mut()
                .for_each(|job| job.report.errors.push(Error::Refused(words.clone())));
        }
        // Together they fail if any one does. Alone, each kind of rule has its own outcome.
        Err(_) => jobs
            .iter_mut()
            .for_each(|job| job.repair_rules_alone(flows)),
    }
}

impl Job<'_> {
    fn subject(&self) -> Subject<'_> {
        Subject {
            record: &self.attachment.record,
            spec: &self.spec,
            options: Options::new(Mode::Repair, None),
            was_running: true,
        }
    }

    fn note_rules(&mut self, found: Vec<model::Difference>) {
        if self.purposes.contains(&Purpose::Ports) {
            rules::note_own_waits(&mut self.attachment, &found);
        }
        self.report.note_rules(found, Mode::Repair);
        match rules::zone::admit(&self.spec, &self.purposes, Mode::Repair) {
            Ok(found) => self.report.note_rules(found, Mode::Repair),
            Err(error) => self.report.errors.push(error),
        }
    }

    fn repair_rules_alone(&mut self, flows: &mut StaleFlows) {
        for purpose in std::mem::take(&mut self.purposes) {
            self.purposes = vec![purpose];
            let want = |batch: &mut Batch| {
                batch.serve_only(&self.subject(), &self.purposes)?;
                batch.want(&self.subject(), &self.purposes)
            };
            match rules::change(self.attachment.host, flows, want) {
                Ok(found) => self.note_rules(found),
                Err(error) => self.report.errors.push(error),
            }
        }
    }

    fn finish(self, depth: Depth) -> Stage {
        let Report {
            corrected,
            mut left,
            changed,
            errors,
            is_unfit_for_rules,
        } = self.report;
        check::log_repair(&self.attachment, &corrected);
        let chains = &self.attachment.record.chains;
        let is_of_the_chain = |one: &model::Difference| {
            one.resource == Resource::FinalResult || one.resource.part().is_an_adjustment()
        };
        let is_due = chains.iter().any(|chain| chain.pending().is_some())
            || left.iter().any(|one| one.resource == Resource::FinalResult);
        let needs_delegates = !chains.is_empty() && (is_due || depth == Depth::Delegates);
        // Where it could not be begun, there is nothing to finish.
        let is_rebuilt = self.attachment.record.rebuild.is_some() && !is_unfit_for_rules;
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
}

fn repair_chains(
    host: &Host,
    order: &Order,
    mut repair: Repair,
    builtins: Builtins,
) -> Result<Repair> {
    let mut attachment = match try_lock(host, &order.id) {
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
                chain::repair(&mut attachment, &namespace, builtins, &mut repair);
                adjust_again(&mut attachment, &namespace, &mut repair)?;
            }
            match rebuild::finish(&mut attachment, &namespace) {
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
                .filter_map(chain::unfinished_repair)
                .chain(rebuild::unfinished(&attachment.record));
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
    let edits = attachment.record.edits();
    let scope = Scope::of(edits.filter(|edit| edit.part().is_an_adjustment()));
    let options = Options::new(Mode::Repair, Some(namespace));
    let report = reconcile::converge(attachment, &scope, options)?;
    check::log_repair(attachment, &report.corrected);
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
