//! CHECK: one plugin's edits against the kernel, after a repair if that is on.

use std::net::IpAddr;

use cni::{CniResult, Config, Target, Verb};
use kernel::Namespace;
use model::{
    Definition, Difference, Ipam, Mode, Part, Problem, Record, Resource, Scope, summarise,
};

use crate::adoption::{self, Adoption};
use crate::attachment::{Attachment, is_nomads};
use crate::error::{Failures, despite_the_disk};
use crate::facts::Lookup;
use crate::reconcile::{self, Options, Report};
use crate::request::Request;
use crate::transaction::Intent;
use crate::{
    Action, Error, Host, Result, events, leases, loopback, placement, readings, rebuild, stranded,
    tags,
};

pub fn check(host: &Host, definition: &Definition, config: &Config, target: &Target) -> Result<()> {
    let request = Request::read(host, definition, config, target, Intent::Repair)?;
    match request.part {
        Part::Loopback => {}
        Part::Leases | Part::Interface => drop(config.previous()?),
        _ => drop(config.require_previous()?),
    }
    let namespace = request.namespace(target)?;
    let mut attachment = match request.part {
        Part::Loopback => Attachment::peek(host, &target.id),
        _ => {
            (host.settings.problem_of(&target.id.network).iter()).for_each(cni::warn);
            Attachment::lock(host, &target.id)?.readable()?
        }
    };
    let mode = mode_of(&attachment, target);
    let options = Options::new(mode, namespace.as_ref());
    let outcome = check_plugin(&mut attachment, &request, target, options);
    match &namespace {
        Some(namespace) if request.part != Part::Loopback => {
            conclude(&mut attachment, target, namespace, mode, outcome)
        }
        _ => excuse_changes(&attachment, target, outcome),
    }
}

/// Finishes any rebuild, and gives the runtime its answer.
pub(crate) fn conclude(
    attachment: &mut Attachment,
    target: &Target,
    namespace: &Namespace,
    mode: Mode,
    outcome: Result<()>,
) -> Result<()> {
    let mut failures = Failures::default();
    failures.keep(excuse_changes(attachment, target, outcome));
    if mode == Mode::Repair {
        failures.keep(rebuild::finish(attachment, namespace));
    } else if !attachment.is_beneath_a_call() {
        let unfinished = rebuild::unfinished(&attachment.record);
        failures
            .0
            .extend(unfinished.map(|one| Error::Differences(vec![one])));
    }
    if is_nomads(target) && !failures.0.is_empty() {
        failures.keep(stranded::note_failed_check(attachment, namespace));
    }
    failures.into_result()
}

/// A failure would cost a healthy task of Nomad's its network, so what the container has changed is only logged.
fn excuse_changes(attachment: &Attachment, target: &Target, outcome: Result<()>) -> Result<()> {
    if !is_nomads(target) || attachment.record.rebuild.is_some() {
        return outcome;
    }
    let mut changes = Vec::new();
    let outcome = outcome.or_else(|error| error.without_changes(&mut changes));
    if !changes.is_empty() {
        events::log(
            attachment.host,
            Action::Change,
            target,
            &summarise(&changes, "; "),
        );
    }
    outcome
}

pub(crate) fn mode_of(attachment: &Attachment, target: &Target) -> Mode {
    if attachment.is_repaired_by_check(target) {
        Mode::Repair
    } else {
        Mode::Check
    }
}

pub(crate) fn check_plugin(
    attachment: &mut Attachment,
    mut request: &Request,
    target: &Target,
    options: Options,
) -> Result<()> {
    if request.part == Part::Loopback {
        return loopback::check(attachment, options);
    }
    let mut failures = Failures::default();
    if request
        .edits_in(&attachment.record)
        .any(|edit| edit.part() == request.part)
    {
        failures.keep(check_recorded(attachment, request, target, options));
    } else {
        request = readings::likelier(attachment, request, target, options);
        failures.keep(check_unrecorded(attachment, request, target, options));
    }
    // The settings may name another IPAM plugin by now.
    let ipam = match request.plugin.ipam() {
        _ if request.part == Part::Interface && attachment.record.makes_interface() => {
            attachment.record.spec().external_ipam
        }
        Ipam::External(plugin) => Some(plugin.clone()),
        _ => None,
    };
    if let Some(mut plugin) = ipam {
        plugin.args.clone_from(&target.args.0);
        let call = |environment: cni::Environment| {
            plugin.call(Verb::Check, Some(target), request.previous(), environment)
        };
        failures.keep(attachment.delegate(&[], call));
    }
    failures.into_result()
}

fn check_recorded(
    attachment: &mut Attachment,
    request: &Request,
    target: &Target,
    options: Options,
) -> Result<()> {
    if let Some(previous) = request.previous() {
        refuse_another_life(&attachment.record, request.part, previous)?;
        if request.part == Part::Interface {
            attachment.record.defer_to(previous);
        }
    }
    let namespace = options.namespace;
    let lookup = Lookup {
        attachment,
        request,
        target,
        namespace,
        adoption: None,
    };
    if let Some(edits) = lookup.revise() {
        attachment.record.set_edits(request.name, edits);
    }
    verify(attachment, request, target, options)
}

fn check_unrecorded(
    attachment: &mut Attachment,
    request: &Request,
    target: &Target,
    options: Options,
) -> Result<()> {
    let before = attachment.record.clone();
    attachment.has_written = false;
    let mut adoption = Adoption::default();
    let presumed = adoption::presume(
        attachment,
        request,
        target,
        options.namespace,
        &mut adoption,
    );
    let options = Options {
        adoption: Some(&adoption),
        ..options
    };
    let outcome = presumed.and_then(|()| verify(attachment, request, target, options));
    // Only a repair makes what was presumed part of the record.
    if !attachment.has_written {
        attachment.record = before;
    }
    outcome
}

/// A `prevResult` with other addresses is about some other life of the container.
fn refuse_another_life(record: &Record, part: Part, previous: &CniResult) -> Result<()> {
    let ifname = &record.id.ifname;
    let given = previous.addresses_of(ifname);
    match (part, record.final_result()) {
        // Later plugins may have added some.
        (Part::Interface, _) => require_addresses(&given, &record.spec().container_addresses()),
        (Part::FinalResult, Some(end)) => {
            let macs = [previous, &end.result].map(|result| result.inside(ifname)?.ethernet());
            if let [Some(given), Some(recorded)] = macs
                && given != recorded
            {
                return Err(contradiction(Problem::ResultMac { given, recorded }));
            }
            let recorded = end.result.addresses_of(ifname);
            if given.len() == recorded.len() {
                return require_addresses(&given, &recorded);
            }
            Err(contradiction(Problem::ResultAddresses { given, recorded }))
        }
        _ => Ok(()),
    }
}

pub(crate) fn require_addresses(given: &[IpAddr], recorded: &[IpAddr]) -> Result<()> {
    if recorded.iter().all(|address| given.contains(address)) {
        return Ok(());
    }
    Err(contradiction(Problem::ResultAddresses {
        given: given.into(),
        recorded: recorded.into(),
    }))
}

fn contradiction(problem: Problem) -> Error {
    Error::Differences(vec![Difference::unnamed(Resource::FinalResult, problem)])
}

fn verify(
    attachment: &mut Attachment,
    request: &Request,
    target: &Target,
    options: Options,
) -> Result<()> {
    let scope = Scope::of(request.edits_in(&attachment.record));
    if scope.is_empty() {
        return Ok(());
    }
    let mut differences = reconcile::compare(attachment, &scope, options)?;
    let mut errors = Vec::new();
    let is_journal_stale = options.adoption.is_some()
        || attachment.is_damaged()
        || !placement::is_placed_in(attachment, &target.sandbox, options.namespace)?;
    if options.mode == Mode::Repair
        && (is_journal_stale || !differences.is_empty())
        && may_repair(attachment, request.part, options)?
    {
        match record_and_repair(attachment, &scope, target, options) {
            Ok(report) => {
                differences = look_again(attachment, &scope, options, &report)?;
                errors = report.errors;
            }
            Err(error) => errors.push(error),
        }
    }
    if differences.is_empty() {
        // CHECK must not fail over what does not hurt this container.
        errors.iter().for_each(cni::warn);
        return Ok(());
    }
    errors.push(Error::Differences(differences));
    Failures(errors).into_result()
}

/// Writes the record, with anything that was presumed, and makes the host agree with it.
pub(crate) fn record_and_repair(
    attachment: &mut Attachment,
    scope: &Scope,
    target: &Target,
    options: Options,
) -> Result<Report> {
    tag_adopted_link(attachment, options)?;
    prepare_repair(attachment, target, options.namespace)?;
    let report = reconcile::converge(attachment, scope, options)?;
    log_repair(attachment, &report.corrected);
    Ok(report)
}

/// Nothing in a record proves a stacked link, so without its tag the container would count as dead.
fn tag_adopted_link(attachment: &Attachment, options: Options) -> Result<()> {
    let adopted = options.adoption.and_then(|one| one.stacked.as_ref());
    let Some((link, namespace)) = adopted.zip(options.namespace) else {
        return Ok(());
    };
    tags::tag_stacked(namespace, link, &attachment.record.id, &[])
}

/// What is still wrong after a repair.
fn look_again(
    attachment: &mut Attachment,
    scope: &Scope,
    options: Options,
    repair: &Report,
) -> Result<Vec<Difference>> {
    if !repair.errors.is_empty() || repair.is_unfit_for_rules {
        return reconcile::compare(attachment, scope, options);
    }
    // Ports change hands and firewalls are flushed at any moment. The repair saw the rules under the
    // host's lock, and what happens to them afterwards is the next one's to mend.
    let is_of_rules = |resource: &Resource| matches!(resource, Resource::Rules(_));
    let mut rest = scope.clone();
    rest.retain(|resource| !is_of_rules(resource));
    let mut found = reconcile::compare(attachment, &rest, options)?;
    let left = repair.left.iter().filter(|one| is_of_rules(&one.resource));
    found.extend(left.cloned());
    Ok(found)
}

/// A finished DEL leaves no tombstone. So without a record, repair needs other proof that there was
/// none.
fn may_repair(attachment: &Attachment, part: Part, options: Options) -> Result<bool> {
    let is_recorded = options.adoption.is_none() || attachment.record.ran_a_chain();
    if (part.gives_addresses() || part.is_an_adjustment()) && is_recorded {
        return Ok(true);
    }
    let has_adopted_a_link =
        (options.adoption).is_some_and(|one| one.host_end.is_some() || one.stacked.is_some());
    if (part.gives_addresses() && leases::holds_a_lease(attachment)?)
        || has_adopted_a_link
        || attachment.link()?.is_some()
    {
        return Ok(true);
    }
    match options.namespace {
        Some(namespace) if attachment.stacked_link(namespace)?.is_some() => Ok(true),
        Some(namespace) if part.is_an_adjustment() => {
            let ifname = &attachment.record.id.ifname;
            Ok(namespace.route_socket().link_named(ifname)?.is_some())
        }
        Some(namespace) if part != Part::Interface => {
            placement::has_an_address_in(attachment, namespace)
        }
        _ => Ok(false),
    }
}

pub(crate) fn prepare_repair(
    attachment: &mut Attachment,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<()> {
    if namespace.is_some() {
        placement::place_for_repair(attachment, target, namespace)?;
    }
    // A failing disk is no reason to leave a container cut off. Its rules name their owner regardless.
    despite_the_disk(attachment.commit_changes())
}

pub(crate) fn log_repair(attachment: &Attachment, corrected: &[impl std::fmt::Display]) {
    if !corrected.is_empty() {
        events::log(
            attachment.host,
            Action::Repair,
            &attachment.record,
            &summarise(corrected, "; "),
        );
    }
}
