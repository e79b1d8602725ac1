//! CHECK of a chain, and the repair of what foreign plugins have made.
//!
//! A foreign plugin that has drifted is run again, with those after it. The one that made the interface
//! is run again only once that interface has gone, since until then it is the container's.

use cni::{CniResult, Environment, Target};
use kernel::Namespace;
use model::{Chain, Difference, Edit, Mode, Part, Problem, Resource, Scope, moved_to};

use super::run::{OnFailure, Runner};
use super::{Builtins, List, definition_of, recognise_own_calls, slot_of, take_over};
use crate::attachment::{Attachment, ends, inside};
use crate::error::{Failures, best_effort};
use crate::host::events;
use crate::resources::Options;
use crate::steps::check as step;
use crate::transition::{self, linux, placement};
use crate::{Error, Result};

pub(crate) fn check(
    attachment: &mut Attachment,
    list: &List,
    previous: &CniResult,
    target: &Target,
    namespace: &Namespace,
    mode: Mode,
) -> Result<()> {
    let chains = &attachment.record.chains;
    let mut presumed = Chain::new(None, list.plugins.clone()).presumed(Some(previous));
    // Only a list's first chain gets no result at ADD. At CHECK they all do.
    if chains.len() > 1 {
        presumed.input = Some(previous.clone());
    }
    let slot = slot_of(chains, &presumed);
    let recorded = chains
        .get(slot)
        .filter(|chain| chain.latest_result().is_some())
        .cloned();
    let mut runner = Runner {
        attachment,
        target,
        namespace,
        builtins: list.builtins,
        mode: Mode::Repair,
        slot,
        chain: presumed,
    };
    let Some((chain, result)) =
        recorded.and_then(|chain| Some((chain.clone(), chain.latest_result()?.clone())))
    else {
        recognise_own_calls(&mut runner.chain, list.builtins)?;
        let mut failures = Failures::default();
        failures.keep(runner.check_own(previous, mode));
        if runner.attachment.record.rebuild.is_some() && mode == Mode::Repair {
            // The interface is new, and its journal was lost. The call itself says what else it had.
            runner.chain.invalidate_foreign();
            runner.note();
            failures.keep(runner.check_foreign(previous, mode));
            return failures.into_result();
        }
        let drift = failures
            .keep(runner.foreign_drift(previous, mode))
            .unwrap_or_default();
        failures
            .0
            .extend(drift.into_iter().map(|(_, error)| error.into()));
        return failures.into_result();
    };
    let ifname = &target.id.ifname;
    step::require_addresses(&previous.addresses_of(ifname), &result.addresses_of(ifname))?;
    // Later plugins may have added to the result. After a repair, only ours names the links as they are.
    let is_named = |ours: &cni::Interface| {
        let mut theirs = previous.interfaces.iter();
        theirs.any(|one| one.name == ours.name && (ours.sandbox.is_some() || one.mac == ours.mac))
    };
    runner.chain = chain;
    runner.check(
        result.interfaces.iter().all(is_named).then_some(previous),
        mode,
    )
}

/// A repair that could not run every plugin again.
pub fn unfinished_repair(chain: &Chain) -> Option<Difference> {
    let plugin = chain.pending()?.configured.plugin.clone();
    Some(Difference::unnamed(
        Resource::Delegate,
        Problem::NotRunAgain(plugin),
    ))
}

/// Calls `work` for each chain that has once been completed.
fn for_each_chain(
    attachment: &mut Attachment,
    namespace: &Namespace,
    builtins: Builtins,
    mut work: impl FnMut(&mut Runner, CniResult),
) {
    let target = &attachment.target(&attachment.record.placement.sandbox);
    for slot in 0..attachment.record.chains.len() {
        if let Some(chain) = attachment.record.chains.get(slot).cloned()
            && let Some(result) = chain.latest_result().cloned()
        {
            let mode = Mode::Repair;
            work(
                &mut Runner {
                    attachment,
                    target,
                    namespace,
                    builtins,
                    mode,
                    slot,
                    chain,
                },
                result,
            );
        }
    }
}

/// What the foreign plugins find wrong, or why they could not look.
pub fn drift(attachment: &mut Attachment, namespace: &Namespace) -> Vec<Difference> {
    let mut reports = Vec::new();
    for_each_chain(attachment, namespace, &[], |runner, result| {
        match runner.foreign_drift(&result, Mode::Check) {
            Ok(drift) => reports.extend(drift.into_iter().map(|(_, error)| error.message)),
            Err(error) => reports.push(error.to_string()),
        }
    });
    let difference = |words| Difference::unnamed(Resource::Delegate, Problem::Reported(words));
    reports.into_iter().map(difference).collect()
}

/// For an attachment whose own resources have been seen to. Returns what it has repaired, and what it could not.
pub(crate) fn repair(
    attachment: &mut Attachment,
    namespace: &Namespace,
    builtins: Builtins,
) -> (Vec<String>, Vec<Error>) {
    let (mut repaired, mut remaining) = (Vec::new(), Vec::new());
    for_each_chain(attachment, namespace, builtins, |runner, result| {
        for outcome in [
            runner.adopt(&result),
            runner.check_foreign(&result, Mode::Repair),
        ] {
            match outcome {
                Ok(words) => repaired.extend(words),
                Err(error) if runner.attachment.may_write_inside() => remaining.push(error),
                Err(error) => remaining.extend(error.without_changes(&mut Vec::new()).err()),
            }
        }
    });
    (repaired, remaining)
}

/// What is wrong with the foreign plugins' work.
struct Findings {
    /// The places of the calls whose CHECK failed, with their errors.
    drift: Vec<(usize, cni::Error)>,
    differences: Vec<Difference>,
}

impl Findings {
    fn into_result(self) -> Result<()> {
        let mut errors =
            Vec::from_iter(self.drift.into_iter().map(|(_, error)| Error::from(error)));
        if !self.differences.is_empty() {
            errors.push(Error::Differences(self.differences));
        }
        Failures(errors).into_result()
    }

    fn words(&self) -> Vec<String> {
        let drift = self.drift.iter().map(|(_, error)| error.to_string());
        drift
            .chain(self.differences.iter().map(ToString::to_string))
            .collect()
    }
}

impl Runner<'_, '_> {
    /// `given` is the runtime's result, where that is to be used in place of the recorded one.
    pub fn check(&mut self, given: Option<&CniResult>, mode: Mode) -> Result<()> {
        let result = given
            .or(self.chain.latest_result())
            .cloned()
            .unwrap_or_default();
        if take_over(&mut self.chain, self.builtins) {
            self.note();
        }
        let mut own = self.check_own(&result, mode);
        // Rebuilding our own link leaves the foreign plugins to be run again.
        self.refresh();
        let foreign = self.check_foreign(&result, mode);
        if own.is_err() && foreign.as_ref().is_ok_and(|repaired| !repaired.is_empty()) {
            own = self.check_own(&self.chain.result().cloned().unwrap_or(result), mode);
        }
        let mut failures = Failures::default();
        failures.keep(own);
        failures.keep(foreign);
        failures.into_result()
    }

    /// Records the edits of the plugins that have become ours. Returns what it has repaired.
    fn adopt(&mut self, result: &CniResult) -> Result<Vec<String>> {
        if !take_over(&mut self.chain, self.builtins) {
            return Ok(Vec::new());
        }
        self.note();
        let found = self.check_own(result, Mode::Check).err();
        let repaired = self.check_own(result, Mode::Repair);
        self.refresh();
        match repaired {
            Err(error) if !error.is_a_waiting_claim() => Err(error),
            _ => Ok(Vec::from_iter(found.map(|error| error.to_string()))),
        }
    }

    fn check_own(&mut self, result: &CniResult, mode: Mode) -> Result<()> {
        let result = moved_to(result, &self.target.sandbox);
        let mut failures = Failures::default();
        for call in self.chain.calls.iter().filter(|call| call.in_process) {
            if let Some(definition) = definition_of(&call.configured, self.builtins) {
                let request =
                    self.request_of(definition, &call.configured, Mode::Repair, Some(&result))?;
                let options = Options::new(mode, Some(self.namespace));
                failures.keep(step::check_plugin(
                    self.attachment,
                    &request,
                    self.target,
                    options,
                ));
            }
        }
        failures.into_result()
    }

    /// Fails if a plugin could not look, which is no sign that anything is wrong.
    fn foreign_drift(
        &mut self,
        result: &CniResult,
        mode: Mode,
    ) -> Result<Vec<(usize, cni::Error)>> {
        let (target, result) = (self.target, moved_to(result, &self.target.sandbox));
        // A plugin of ours may run beneath a foreign one.
        let repair = [(
            settings::REPAIR_VARIABLE,
            if mode == Mode::Repair {
                "always"
            } else {
                "never"
            }
            .into(),
        )];
        let mut drift = Vec::new();
        for (place, call) in self.chain.calls.iter().enumerate() {
            if let (Some(plugin), Some(_), false) = (&call.sent, &call.result, call.in_process) {
                let ask =
                    |environment: Environment| plugin.find_drift(target, &result, environment);
                drift.extend(
                    self.attachment
                        .delegate(&repair, ask)?
                        .map(|error| (place, error)),
                );
            }
        }
        Ok(drift)
    }

    fn examine(&mut self, result: &CniResult, mode: Mode) -> Result<Findings> {
        let scope = Scope::of(self.attachment.record.edits_for(&[Part::FinalResult]));
        let mut differences = transition::compare(
            self.attachment,
            &scope,
            Options::new(mode, Some(self.namespace)),
        )?;
        differences.extend(unfinished_repair(&self.chain));
        let drift = match self.foreign_drift(result, mode) {
            // With its interface gone, a plugin may well be unable to look.
            Err(error) if !differences.is_empty() => {
                cni::warn(error);
                Vec::new()
            }
            drift => drift?,
        };
        Ok(Findings { drift, differences })
    }

    /// Returns what it has repaired.
    fn check_foreign(&mut self, result: &CniResult, mode: Mode) -> Result<Vec<String>> {
        let findings = self.examine(result, mode)?;
        let words = findings.words();
        if words.is_empty() || mode == Mode::Check {
            return findings.into_result().map(|()| words);
        }
        // Nothing is undone unless it can be done again.
        for call in &self.chain.calls {
            call.configured.locate()?;
        }
        let made = self.chain.clone();
        placement::place_for_repair(self.attachment, self.target, Some(self.namespace))?;
        self.refresh();
        self.invalidate(&made, &findings)?;
        if self.chain.pending().is_none() {
            return findings.into_result().map(|()| words);
        }
        let repaired = self.run_again(&made)?;
        events::log_repair(self.attachment.host, &self.attachment.record, &words);
        let ifname = &self.target.id.ifname;
        let former = made
            .latest_result()
            .map(|former| former.addresses_of(ifname));
        step::require_addresses(&former.unwrap_or_default(), &repaired.addresses_of(ifname))?;
        self.examine(&repaired, Mode::Check)?
            .into_result()
            .map(|()| words)
    }

    /// Notes which calls are to be made again. `made` still has all the results that there were.
    fn invalidate(&mut self, made: &Chain, findings: &Findings) -> Result<()> {
        let ifname = &self.target.id.ifname;
        let maker = made.interface_maker(ifname);
        let is_foreign =
            |&place: &usize| made.calls.get(place).is_some_and(|call| !call.in_process);
        let missing = findings
            .differences
            .iter()
            .filter_map(|one| match one.problem {
                Problem::ResultAddressMissing(address) => Some(address),
                _ => None,
            });
        let missing = missing.filter(|_| self.attachment.may_write_inside());
        let mut losers =
            Vec::from_iter(missing.filter_map(|address| made.first_to_give(ifname, address)));
        if !self.attachment.may_write_inside()
            && inside::handover(self.attachment, self.namespace)?.is_some()
        {
            return Ok(());
        }
        if !self.has_interface()? {
            // Under another name, it still works.
            if let Some(link) = self.attachment.link()?
                && ends::leads_into(self.attachment.host, &link, self.namespace)?
            {
                return Ok(());
            }
            losers.extend(maker);
        }
        if let Some(first) = losers.into_iter().filter(is_foreign).min() {
            self.chain.invalidate(first, None);
        }
        let mut drifted = findings.drift.iter().map(|&(place, _)| place);
        if let Some(first) = drifted.find(|&place| Some(place) != maker) {
            self.chain.invalidate(first, maker);
        }
        Ok(())
    }

    fn run_again(&mut self, made: &Chain) -> Result<CniResult> {
        self.save()?;
        self.attachment.commit()?;
        let ifname = &self.target.id.ifname;
        let keeps_interface = (self.chain.result_after(self.chain.calls.len()))
            .is_some_and(|one| one.inside(ifname).is_some());
        let withdrawn = if keeps_interface {
            Vec::new()
        } else {
            linux::begin_rebuild(self.attachment, self.namespace)?;
            self.withdraw_rules()?
        };

        let chain = self.chain.clone();
        let is_due = |place: usize, call: &model::Call| {
            !call.in_process
                && chain
                    .calls
                    .get(place)
                    .is_some_and(|call| call.result.is_none())
        };
        // If something is in the way, the ADD that follows will say so.
        best_effort(self.undo(made, is_due));

        let result = self.run_pending(OnFailure::GoOn, withdrawn)?;
        let ends =
            self.attachment
                .record
                .steps
                .iter()
                .find_map(|step| match step.edits.as_slice() {
                    [Edit::Finish(end)] => Some((step.slot.plugin.clone(), end.repair)),
                    _ => None,
                });
        match ends {
            Some((name, repair)) => self.finish(&name, result.clone(), repair)?,
            None => self.attachment.commit()?,
        }
        Ok(result)
    }
}
