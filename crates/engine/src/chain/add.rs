//! ADD of a chain. A repeat returns the recorded result, once that holds again.

use cni::{Answer, CniResult, IpConfig, Target};
use kernel::Namespace;
use model::{Call, Chain, Mode, Part, Record, Scope, moved_to};

use super::run::{OnFailure, Runner};
use super::{List, recognise_own_calls, slot_of, take_over};
use crate::Result;
use crate::attachment::phase::Phase;
use crate::attachment::{Attachment, liveness, location, tags};
use crate::error::best_effort;
use crate::resources::rules;
use crate::transition::{Write, placement};

/// The chain that a list asks for. `input` is the result of the plugins before it.
pub(crate) fn wanted(list: &List, input: Option<CniResult>) -> Result<Chain> {
    let mut wanted = Chain::new(input, list.plugins.clone());
    recognise_own_calls(&mut wanted, list.builtins)?;
    Ok(wanted)
}

/// Returns the chain's place in the record, once `answer` has taken its result.
pub(crate) fn run(
    attachment: &mut Attachment,
    list: &List,
    wanted: Chain,
    target: &Target,
    namespace: &Namespace,
    answer: Answer,
) -> Result<usize> {
    let start = begin(attachment, &wanted, target, namespace)?;
    let mut runner = Runner {
        slot: slot_of(&attachment.record.chains, &wanted),
        attachment,
        target,
        namespace,
        builtins: list.builtins,
        mode: Mode::Add,
        chain: wanted,
    };
    let outcome = match start {
        Start::Repeat => repeat(&mut runner, list),
        Start::InUse => replace(&mut runner, list, OnFailure::GoOn),
        Start::Fresh => replace(&mut runner, list, OnFailure::Stop),
    };
    match outcome.and_then(|result| Ok(answer(&result)?)) {
        Ok(()) => Ok(runner.slot),
        Err(error) if start == Start::Fresh => {
            let undone = abandon(&mut runner);
            if undone.is_err() {
                // No repair may complete what the runtime knows to have failed.
                runner.attachment.enter(Phase::Deleting)?;
            }
            Err(error.after_undoing(undone))
        }
        Err(error) => Err(error),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    /// No container depends on what the chain has done so far.
    Fresh,
    /// The container runs, with this same chain.
    Repeat,
    /// It runs with another, or with one whose record is lost. A failure must leave it running.
    InUse,
}

/// Puts the attachment in its namespace, and says how it was found.
fn begin(
    attachment: &mut Attachment,
    wanted: &Chain,
    target: &Target,
    namespace: &Namespace,
) -> Result<Start> {
    let (host, ifname) = (attachment.host, &target.id.ifname);
    let before = attachment.record.clone();
    let was_deleted = attachment.is_deleted();
    let was_here = location::is_placed_in(attachment, &target.sandbox, Some(namespace))?;
    let makes_interface = wanted
        .input
        .as_ref()
        .is_none_or(|input| input.inside(ifname).is_none());
    placement::place_for_add(attachment, target, Some(namespace))?;
    let has_link = attachment.link()?.is_some() || attachment.standalone_link(namespace)?.is_some();
    let was_alive = has_link || !liveness::is_gone(host, &attachment.key, &before)?;
    let has_begun = !before.chains.is_empty()
        && (was_here || before.placement.cookie == attachment.record.placement.cookie);
    if makes_interface && !has_begun && !has_link && ifname != "lo" {
        // Undoing a failed ADD would have a foreign plugin delete it by name.
        location::refuse_foreign_interface(attachment, namespace)?;
    }
    attachment.enter(Phase::Added)?;
    if makes_interface && !was_alive {
        placement::start_new_life(attachment, Mode::Add)?;
    }

    let chains = &attachment.record.chains;
    let Some(old) = chains.get(slot_of(chains, wanted)) else {
        return Ok(if makes_interface && has_link && !was_deleted {
            Start::InUse
        } else {
            Start::Fresh
        });
    };
    let was_acknowledged = before
        .chains
        .get(slot_of(chains, wanted))
        .is_some_and(|old| old.latest_result().is_some())
        && before.final_result().is_some();
    let addresses = |chain: &Chain| chain.input.as_ref().map(|input| input.addresses_of(ifname));
    Ok(
        if !(was_acknowledged && was_alive && has_begun) || was_deleted {
            Start::Fresh
        } else if old.has_plugins_of(wanted) && addresses(old) == addresses(wanted) {
            Start::Repeat
        } else {
            Start::InUse
        },
    )
}

fn repeat(runner: &mut Runner, list: &List) -> Result<CniResult> {
    let record = &mut runner.attachment.record;
    let (claimed, displaced) = (record.claimed, record.displaced.clone());
    let names = Vec::from_iter(
        runner
            .chain
            .calls
            .iter()
            .map(|call| &call.configured.plugin),
    );
    let ports = names.iter().flat_map(|name| record.edits_of(name));
    let scope = Scope::of(ports.filter(|edit| edit.part() == Part::Ports));
    if !scope.is_empty() {
        rules::renew_claim(runner.attachment.host, record)?;
    }
    runner.attachment.save()?;
    runner.refresh();
    if let Err(error) = restore(runner) {
        // Any ports that it has just taken go back.
        let former = Record {
            claimed,
            displaced,
            ..runner.attachment.record.clone()
        };
        let undone = runner.go_to(former, &scope, Write::IfPossible);
        return Err(error.after_undoing(undone));
    }
    let result = runner
        .chain
        .result()
        .map(|result| moved_to(result, &runner.target.sandbox));
    let result = result.unwrap_or_default();
    runner.finish(list.name, result.clone(), list.repair)?;
    Ok(result)
}

/// Repairs the chain. A newer ADD may take a port at any moment, which is no failure of this one.
fn restore(runner: &mut Runner) -> Result<()> {
    match runner.check(None, Mode::Repair) {
        Err(error) if error.is_a_waiting_claim() => Ok(()),
        outcome => outcome,
    }
}

/// Runs the whole chain, after undoing any that it takes the place of.
fn replace(runner: &mut Runner, list: &List, on_failure: OnFailure) -> Result<CniResult> {
    if let Some(mut old) = runner.attachment.record.chains.get(runner.slot).cloned() {
        take_over(&mut old, runner.builtins);
        runner.chain.former = Some(match old.latest_result() {
            Some(former) => former.clone(),
            None => present_result(runner)?,
        });
        retire(runner, &old)?;
    }
    let result = runner.run_pending(on_failure, Vec::new())?;
    // The old chain may have had a plugin more often.
    let record = &runner.attachment.record;
    let next = record.without_unreached(|name| list.plugins.iter().any(|one| one.plugin == name));
    if next != *record {
        let scope = Scope::of(
            record
                .unreached
                .iter()
                .flat_map(|slot| record.edits_in(slot)),
        );
        runner.go_to(next, &scope, Write::Save)?;
    }
    runner.finish(list.name, result.clone(), list.repair)?;
    Ok(result)
}

/// Our own plugins converge, so only those that are foreign, or not wanted any more, get a DEL.
fn retire(runner: &mut Runner, old: &Chain) -> Result<()> {
    // Until the new chain is through, the old must not pass for a whole one, nor forget its addresses.
    let mut ending = old.clone();
    ending.invalidate(0, None);
    ending.former.clone_from(&runner.chain.former);
    if let Some(recorded) = runner.attachment.record.chains.get_mut(runner.slot) {
        *recorded = ending;
    }
    let is_of_the_chain = |name: &str| old.calls.iter().any(|call| call.configured.plugin == name);
    (runner.attachment.record).expect_again(|slot, _| is_of_the_chain(&slot.plugin));
    runner.attachment.commit()?;

    let wanted = runner.chain.calls.clone();
    let stays = |call: &Call| {
        call.in_process
            && (wanted.iter())
                .any(|new| new.in_process && new.configured.plugin == call.configured.plugin)
    };
    let has_foreign_maker = old.input.is_none() && !runner.attachment.record.makes_interface();
    if has_foreign_maker {
        runner.withdraw_rules()?;
    }
    // If something of it is in the way, the ADD that follows will say so.
    best_effort(runner.undo(old, |_, call| !stays(call)));
    Ok(())
}

/// The addresses and MAC that the attachment has, for a chain whose result never came.
fn present_result(runner: &Runner) -> Result<CniResult> {
    let (record, target) = (&runner.attachment.record, runner.target);
    let (addresses, inside) = match runner.attachment.link()? {
        Some(link) => (
            tags::addresses_on(&link, &target.id.network),
            runner.namespace.route_socket().link_at(link.peer)?,
        ),
        None => (record.addresses(), None),
    };
    let mac = inside
        .map(|inside| inside.mac)
        .or(record.spec().container_mac());
    let inside = cni::Interface {
        name: target.id.ifname.clone(),
        mac: mac.map(String::from),
        sandbox: Some(target.sandbox.clone()),
        ..Default::default()
    };
    let ip = |address: std::net::IpAddr| IpConfig {
        address: address.into(),
        gateway: None,
        interface: None,
    };
    Ok(CniResult {
        interfaces: vec![inside],
        ips: addresses.into_iter().map(ip).collect(),
        ..CniResult::default()
    })
}

/// Undoes a failed ADD in reverse. If that fails too, the record stays for DEL.
fn abandon(runner: &mut Runner) -> Result<()> {
    let Some(chain) = runner.attachment.record.chains.get(runner.slot).cloned() else {
        return Ok(());
    };
    runner.undo(&chain, |_, _| true)?;
    runner.attachment.record.chains.truncate(runner.slot);
    if runner.slot == 0 {
        runner.attachment.record.forget(&[Part::FinalResult]);
    }
    runner.attachment.save()
}
