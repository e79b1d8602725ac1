//! CHECK, with a repair first if that is on.

use cni::{CniResult, Config, Target};
use kernel::Namespace;
use model::{Definition, Mode, Part, summarise};

use crate::attachment::{self, Attachment, stranded};
use crate::chain::{replay, verify};
use crate::error::Failures;
use crate::host::events;
use crate::planning::request::Request;
use crate::resources::Options;
use crate::{Action, Error, Host, List, Result, steps};

pub fn check(host: &Host, definition: &Definition, config: &Config, target: &Target) -> Result<()> {
    let request = Request::read(host, definition, config, target, Mode::Repair)?;
    match request.part {
        Part::Loopback => {}
        Part::Leases | Part::Interface => drop(config.previous()?),
        _ => drop(config.require_previous()?),
    }
    let namespace = request.namespace(target)?;
    if request.part == Part::Loopback && steps::loopback::is_up(namespace.as_ref())? {
        return Ok(());
    }
    let mut attachment = match request.part {
        Part::Loopback => Attachment::peek(host, &target.id),
        _ => {
            (host.settings.problem_of(&target.id.network).iter()).for_each(cni::warn);
            Attachment::lock(host, &target.id)?.readable()?
        }
    };
    let mode = mode_of(&attachment, target);
    let options = Options::new(mode, namespace.as_ref());
    let outcome = steps::check::check_plugin(&mut attachment, &request, target, options);
    match &namespace {
        Some(namespace) if request.part != Part::Loopback => {
            conclude(&mut attachment, target, namespace, mode, outcome)
        }
        _ => excuse_changes(&attachment, target, outcome),
    }
}

pub fn check_list(host: &Host, list: &List, previous: &CniResult, target: &Target) -> Result<()> {
    let namespace = target.namespace()?;
    let mut attachment = Attachment::lock(host, &target.id)?.readable()?;
    let mode = mode_of(&attachment, target);
    let outcome = verify::check(&mut attachment, list, previous, target, &namespace, mode);
    conclude(&mut attachment, target, &namespace, mode, outcome)
}

/// Finishes any rebuild, and gives the runtime its answer.
fn conclude(
    attachment: &mut Attachment,
    target: &Target,
    namespace: &Namespace,
    mode: Mode,
    outcome: Result<()>,
) -> Result<()> {
    let mut failures = Failures::default();
    failures.keep(excuse_changes(attachment, target, outcome));
    if mode == Mode::Repair {
        failures.keep(replay::finish(attachment, namespace));
    } else if !attachment.is_beneath_a_call() {
        let unfinished = replay::unfinished(&attachment.record);
        failures
            .0
            .extend(unfinished.map(|one| Error::Differences(vec![one])));
    }
    if attachment::is_nomads(target) && !failures.0.is_empty() {
        failures.keep(stranded::note_failed_check(attachment, namespace));
    }
    failures.into_result()
}

/// A failure would cost a healthy task of Nomad's its network, so what the container has changed is only logged.
fn excuse_changes(attachment: &Attachment, target: &Target, outcome: Result<()>) -> Result<()> {
    if !attachment::is_nomads(target) || attachment.record.rebuild.is_some() {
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

fn mode_of(attachment: &Attachment, target: &Target) -> Mode {
    if attachment.is_repaired_by_check(target) {
        Mode::Repair
    } else {
        Mode::Check
    }
}
