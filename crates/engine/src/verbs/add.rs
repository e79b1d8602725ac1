//! ADD.

use cni::{Answer, CniResult, Config, Target};
use model::{Definition, Mandate, Mode, Part, Record};

use crate::attachment::Attachment;
use crate::error::best_effort;
use crate::host::{events, notes};
use crate::planning::request::Request;
use crate::steps::add::{Durability, Transaction};
use crate::steps::loopback;
use crate::verbs::sweep;
use crate::{Action, Counter, Host, List, Result, chain};

pub fn add(
    host: &Host,
    definition: &Definition,
    config: &Config,
    target: &Target,
    answer: Answer,
) -> Result<()> {
    let mode = if host.settings.is_repairing {
        Mode::Repair
    } else {
        Mode::Add
    };
    let request = Request::read(host, definition, config, target, mode)?;
    if !request.part.gives_addresses() {
        config.previous()?;
    }
    let namespace = request.namespace(target)?;
    if request.part == Part::Loopback {
        let attachment = &mut Attachment::peek(host, &target.id);
        return Ok(answer(&loopback::add(
            attachment,
            &request,
            target,
            namespace.as_ref(),
        )?)?);
    }
    let mut attachment = lock(host, target)?;
    let transaction = Transaction::new(&mut attachment, target, namespace.as_ref(), mode);
    transaction.run(vec![request], Durability::BeforeEffects, answer)?;
    count_add(&attachment, Caller::Plugin(definition.name));
    sweep::after_add(attachment);
    Ok(())
}

/// `input` is the result of the plugins before the list.
pub fn add_list(
    host: &Host,
    list: &List,
    input: Option<CniResult>,
    target: &Target,
    answer: Answer,
) -> Result<()> {
    let namespace = target.namespace()?;
    let wanted = chain::add::wanted(list, input)?;
    let mut attachment = lock(host, target)?;
    let place = chain::add::run(&mut attachment, list, wanted, target, &namespace, answer)?;
    events::log(host, Action::Add, target, list.name);
    count_add(&attachment, Caller::Chain(place));
    sweep::after_add(attachment);
    Ok(())
}

fn lock<'h>(host: &'h Host, target: &Target) -> Result<Attachment<'h>> {
    refuse_bad_settings(host, target)?;
    let mut attachment = Attachment::lock(host, &target.id)?.readable()?;
    attachment.mandate = Mandate::Add;
    Ok(attachment)
}

pub fn refuse_bad_settings(host: &Host, target: &Target) -> Result<()> {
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

/// One entry of a runtime's list.
#[derive(PartialEq, Eq)]
enum Caller<'a> {
    Plugin(&'a str),
    /// By its place among the record's chains.
    Chain(usize),
}

/// A runtime's ADD calls each entry of its list. Only the first that has recorded anything counts it.
fn count_add(attachment: &Attachment, entry: Caller) {
    if !attachment.is_beneath_a_call() && first_entry(&attachment.record) == Some(entry) {
        Counter::Adds.increment(attachment.host);
    }
}

fn first_entry(record: &Record) -> Option<Caller<'_>> {
    let step = record.steps.first();
    let is_a_chain = record.chains.first().is_some_and(|chain| {
        let input = chain.input.as_ref();
        let makes_interface = input.is_none_or(|input| input.inside(&record.id.ifname).is_none());
        let made_the_step = step.is_none_or(|step| {
            let mut plugins = chain.calls.iter().map(|call| &call.configured.plugin);
            plugins.any(|plugin| *plugin == step.slot.plugin)
                || (step.edits.iter()).all(|edit| edit.part() == Part::FinalResult)
        });
        makes_interface || made_the_step
    });
    if is_a_chain {
        return Some(Caller::Chain(0));
    }
    step.map(|step| Caller::Plugin(&step.slot.plugin))
}
