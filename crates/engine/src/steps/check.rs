//! CHECK: one plugin's edits against the kernel, after a repair if that is on.

use std::net::IpAddr;

use cni::{CniResult, Target, Verb};
use model::{Difference, Ipam, Mode, Part, Problem, Record, Resource, Scope};

use crate::attachment::finder::Adoption;
use crate::attachment::{Attachment, location};
use crate::error::Failures;
use crate::planning::facts::Lookup;
use crate::planning::request::Request;
use crate::planning::survey::Survey;
use crate::resources::Options;
use crate::steps::loopback;
use crate::transition::{self, Report};
use crate::{Error, Result, recover};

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
        let survey = Survey::new(attachment.host);
        request = recover::likelier(attachment, request, target, options, &survey);
        failures.keep(check_unrecorded(
            attachment, request, target, options, &survey,
        ));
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
        require_matching_prev_result(&attachment.record, request.part, previous)?;
        if request.part == Part::Interface {
            attachment.record.defer_to(previous);
        }
    }
    if let Some(edits) = Lookup::new(attachment, request, target, options.namespace).revise() {
        attachment
            .record
            .set_step(request.step_in(&attachment.record, edits));
    }
    verify(attachment, request, target, options)
}

fn check_unrecorded(
    attachment: &mut Attachment,
    request: &Request,
    target: &Target,
    options: Options,
    survey: &Survey,
) -> Result<()> {
    let before = attachment.record.clone();
    attachment.has_written = false;
    let mut adoption = Adoption::default();
    let presumed = recover::presume(
        attachment,
        request,
        target,
        options.namespace,
        &mut adoption,
        survey,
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
fn require_matching_prev_result(record: &Record, part: Part, previous: &CniResult) -> Result<()> {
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
    let mut differences = transition::compare(attachment, &scope, options)?;
    let mut errors = Vec::new();
    let is_journal_stale = options.adoption.is_some()
        || attachment.is_damaged()
        || !location::is_placed_in(attachment, &target.sandbox, options.namespace)?;
    if options.mode == Mode::Repair
        && (is_journal_stale || !differences.is_empty())
        && recover::may_repair(attachment, request.part, options)?
    {
        match recover::record_and_repair(attachment, &scope, target, options) {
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

/// What is still wrong after a repair.
fn look_again(
    attachment: &mut Attachment,
    scope: &Scope,
    options: Options,
    repair: &Report,
) -> Result<Vec<Difference>> {
    if !repair.errors.is_empty() || repair.is_unfit_for_rules {
        return transition::compare(attachment, scope, options);
    }
    // Ports change hands and firewalls are flushed at any moment. The repair saw the rules under the
    // host's lock, and what happens to them afterwards is the next one's to mend.
    let mut found = transition::compare(attachment, &scope.without_rules(), options)?;
    let left = repair
        .left
        .iter()
        .filter(|one| matches!(one.resource, Resource::Rules(_)));
    found.extend(left.cloned());
    Ok(found)
}
