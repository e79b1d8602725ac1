//! Making those calls of a chain that have no result yet.

use cni::{CniResult, Invocation, Target, Verb};
use kernel::{LinkChange, Namespace};
use model::{Call, Chain, Definition, Edit, Mode, Part, Record, Scope, Step};

use super::{Builtins, own_definition};
use crate::Result;
use crate::attachment::Attachment;
use crate::chain::delete::Undoing;
use crate::chain::replay;
use crate::error::{Failures, best_effort};
use crate::host::settings;
use crate::planning::asking;
use crate::planning::request::Request;
use crate::resources::interface::Wait;
use crate::resources::{Options, final_result};
use crate::steps::add::{Durability, Transaction};
use crate::transition::{Write, calls, placement};

/// One chain of a locked attachment.
pub(super) struct Runner<'a, 'h> {
    pub attachment: &'a mut Attachment<'h>,
    pub target: &'a Target,
    pub namespace: &'a Namespace,
    pub builtins: Builtins,
    pub mode: Mode,
    /// Its place in the record.
    pub slot: usize,
    pub chain: Chain,
}

/// What becomes of the later calls when one fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnFailure {
    Stop,
    /// They are made if the container has its interface, since it is in use.
    GoOn,
}

impl Runner<'_, '_> {
    /// Puts the chain in the record, in memory.
    pub fn note(&mut self) {
        match self.attachment.record.chains.get_mut(self.slot) {
            Some(recorded) => recorded.clone_from(&self.chain),
            None => self.attachment.record.chains.push(self.chain.clone()),
        }
    }

    pub fn save(&mut self) -> Result<()> {
        self.note();
        self.attachment.save()
    }

    /// Takes over what has been noted in the record since.
    pub fn refresh(&mut self) {
        if let Some(recorded) = self.attachment.record.chains.get(self.slot) {
            self.chain.clone_from(recorded);
        }
    }

    pub fn environment(&self) -> Vec<(&'static str, String)> {
        Vec::from_iter((self.mode == Mode::Repair).then(|| (settings::REPAIRING, "1".into())))
    }

    pub fn has_interface(&self) -> Result<bool> {
        Ok(self
            .namespace
            .route_socket()
            .link_named(&self.target.id.ifname)?
            .is_some())
    }

    /// Returns the final result.
    pub fn run_pending(
        &mut self,
        on_failure: OnFailure,
        mut withdrawn: Vec<Step>,
    ) -> Result<CniResult> {
        let mut failures = Failures::default();
        let mut place = 0;
        while let Some(call) = self.chain.calls.get(place) {
            if call.result.is_some() {
                place += 1;
                continue;
            }
            let own = self.own_calls_from(place)?;
            let outcome = if own.is_empty() {
                self.run_foreign(place)
            } else {
                self.run_own(place, &own)
            };
            place += own.len().max(1);
            let outcome = outcome.and_then(|()| self.restore_rules(place, &mut withdrawn));
            if failures.keep(outcome).is_none()
                && (on_failure == OnFailure::Stop || !self.has_interface()?)
            {
                break;
            }
        }
        if let Err(error) = failures.into_result() {
            return Err(error.after_undoing(crate::error::despite_the_disk(self.save())));
        }
        self.chain.former = None;
        self.note();
        Ok(self.chain.result().cloned().unwrap_or_default())
    }

    /// The plugins of ours that come next, up to the first that is foreign or has been run.
    fn own_calls_from(&self, place: usize) -> Result<Vec<&'static Definition>> {
        let mut own = Vec::new();
        for call in self.chain.calls.iter().skip(place) {
            match own_definition(&call.configured, self.builtins)? {
                Some(definition) if call.result.is_none() => own.push(definition),
                _ => break,
            }
            // A repair sees to each by itself.
            if self.mode == Mode::Repair {
                break;
            }
        }
        Ok(own)
    }

    /// Whether the result after `count` calls has the addresses that the chain ended with before.
    fn has_former_addresses(&self, count: usize) -> bool {
        let addresses = |result: &CniResult| result.addresses_of(&self.target.id.ifname);
        let former = self.chain.former.as_ref().map(addresses);
        former.is_some() && self.chain.result_after(count).map(addresses) == former
    }

    fn run_own(&mut self, first: usize, definitions: &[&'static Definition]) -> Result<()> {
        let previous = self.chain.result_after(first).cloned();
        let record = &self.attachment.record;
        let is_recorded = |one: &&Definition| {
            !one.part.gives_addresses()
                && !one.part.is_an_adjustment()
                && record.edits_of(one.name).next().is_some()
        };
        // Planning anew could come out otherwise, under a repair's own settings.
        let is_as_it_was = self.mode == Mode::Repair
            && definitions.iter().all(is_recorded)
            && self.has_former_addresses(first);

        let former = self.chain.former.as_ref();
        let former_mac = former.and_then(|one| one.inside(&self.target.id.ifname)?.ethernet());
        let mut requests = Vec::new();
        for (call, definition) in self.chain.calls.iter().skip(first).zip(definitions) {
            let mut request =
                self.request_of(definition, &call.configured, self.mode, previous.as_ref())?;
            request.former_mac = former_mac;
            requests.push(request);
        }
        for call in self
            .chain
            .calls
            .iter_mut()
            .skip(first)
            .take(definitions.len())
        {
            call.sent = Some(call.configured.clone());
            call.in_process = true;
        }
        self.note();
        let results = if is_as_it_was {
            vec![previous.unwrap_or_default(); definitions.len()]
        } else {
            let target = &Target {
                args: self.args_of(first),
                ..self.target.clone()
            };
            Transaction::new(self.attachment, target, Some(self.namespace), self.mode).run(
                requests,
                Durability::Later,
                &|_| Ok(()),
            )?
        };
        for (call, result) in self.chain.calls.iter_mut().skip(first).zip(results) {
            call.result = Some(result);
        }
        Ok(())
    }

    fn args_of(&self, place: usize) -> cni::Args {
        let args = self
            .chain
            .calls
            .get(place)
            .map(|call| call.configured.args.clone());
        cni::Args(args.unwrap_or_default())
    }

    fn run_foreign(&mut self, place: usize) -> Result<()> {
        let Some(configured) = self
            .chain
            .calls
            .get(place)
            .map(|call| call.configured.clone())
        else {
            return Ok(());
        };
        let (target, ifname) = (self.target, &self.target.id.ifname);
        let previous = self.chain.result_after(place).cloned();
        let former = self.chain.former.clone();
        let mut result = None;
        if let Some(asking) = former
            .as_ref()
            .and_then(|former| asking::asking_for(&configured, former, ifname))
        {
            result = best_effort(self.send_add(place, &asking, previous.as_ref()));
            if result.is_none() {
                // The old address has gone to another container, or out of the range.
                let undo = |environment: cni::Environment| {
                    asking.call(Verb::Del, Some(target), None, environment)
                };
                best_effort(self.attachment.delegate(&self.environment(), undo));
            }
        }
        let mut result = match result {
            Some(result) => result,
            None => self
                .send_add(place, &configured, previous.as_ref())
                .or_else(|error| {
                    replay::excuse(
                        self.attachment,
                        &configured,
                        target,
                        previous.as_ref(),
                        error,
                    )
                    .map(|()| previous.clone().unwrap_or_default())
                })?,
        };
        let has_made_interface = previous.is_none_or(|previous| previous.inside(ifname).is_none());
        if let (Some(former), true) = (&former, has_made_interface) {
            self.restore_mac(&mut result, former)?;
        }
        final_result::tag_foreign_link(self.attachment, &result, self.namespace)?;
        if let Some(call) = self.chain.calls.get_mut(place) {
            call.result = Some(result);
        }
        self.save()
    }

    fn send_add(
        &mut self,
        place: usize,
        plugin: &Invocation,
        previous: Option<&CniResult>,
    ) -> Result<CniResult> {
        if let Some(call) = self.chain.calls.get_mut(place) {
            call.sent = Some(plugin.clone());
            call.in_process = false;
        }
        placement::expect_untagged_link(self.attachment)?;
        self.save()?;
        let target = self.target;
        self.attachment
            .delegate(&self.environment(), |environment| {
                plugin.add(target, previous, environment)
            })
    }

    /// For a plugin that cannot be asked for a MAC.
    fn restore_mac(&self, result: &mut CniResult, former: &CniResult) -> Result<()> {
        let (socket, ifname) = (self.namespace.route_socket(), &self.target.id.ifname);
        let mut interfaces = result.interfaces.iter_mut();
        if let Some(inside) = interfaces.find(|one| one.name == *ifname && one.sandbox.is_some())
            && let Some(mac) = former.inside(ifname).and_then(cni::Interface::ethernet)
            && !self.attachment.record.makes_interface()
            && let Some(link) = socket
                .link_named(ifname)?
                .filter(|link| link.has_own_mac() && link.mac != mac)
        {
            socket.change(&link, LinkChange::Mac(mac))?;
            inside.mac = Some(mac.to_string());
        }
        Ok(())
    }

    /// Removes our rules before the interface's maker frees their address. Returns their steps.
    pub fn withdraw_rules(&mut self) -> Result<Vec<Step>> {
        let is_a_rule = |edit: &Edit| matches!(edit.part(), Part::Forwarding | Part::Ports);
        let mut steps = self.attachment.record.steps.clone();
        steps.retain(|step| step.edits.iter().all(is_a_rule));
        calls::withdraw(self.attachment, Record::forget_uses_of_addresses)?;
        Ok(steps)
    }

    /// Puts them back once the container has its addresses again.
    fn restore_rules(&mut self, count: usize, withdrawn: &mut Vec<Step>) -> Result<()> {
        if withdrawn.is_empty() || !self.has_former_addresses(count) {
            return Ok(());
        }
        let scope = Scope::of(withdrawn.iter().flat_map(|step| &step.edits));
        self.note();
        let mut next = self.attachment.record.clone();
        withdrawn.drain(..).for_each(|step| next.set_step(step));
        self.go_to(next, &scope, Write::Save)
    }

    /// A transition that takes nothing from other attachments.
    pub fn go_to(&mut self, next: Record, scope: &Scope, write: Write) -> Result<()> {
        let options = Options::new(Mode::Repair, Some(self.namespace));
        calls::to(self.attachment, next, options, scope, write)?.into_result()
    }

    /// DEL of the chosen calls of `chain`, for a container that goes on.
    pub fn undo(&mut self, chain: &Chain, is_chosen: impl Fn(usize, &Call) -> bool) -> Result<()> {
        let undoing = Undoing {
            builtins: self.builtins,
            sandbox: &self.target.sandbox,
            environment: &self.environment(),
            wait: Wait::UntilFreed,
        };
        undoing.undo(self.attachment, chain, is_chosen)
    }

    /// Records the chain's result, so that it survives a power cut.
    pub fn finish(&mut self, name: &str, result: CniResult, repair: bool) -> Result<()> {
        let end = final_result::conclude(self.attachment, result, repair, self.namespace)?;
        self.attachment
            .record
            .set_edits(name, vec![Edit::Finish(end)]);
        self.attachment.commit()
    }

    /// A recorded call of one of our plugins, as its program would have read it.
    pub fn request_of(
        &self,
        definition: &Definition,
        plugin: &Invocation,
        mode: Mode,
        previous: Option<&CniResult>,
    ) -> Result<Request> {
        let target = Target {
            args: cni::Args(plugin.args.clone()),
            ..self.target.clone()
        };
        let request = Request::read(
            self.attachment.host,
            definition,
            &plugin.config()?,
            &target,
            mode,
        );
        let mut request = request.map_err(|error| {
            error.code.because(format_args!(
                "the plugin {:?} refuses its configuration: {error}",
                plugin.plugin
            ))
        })?;
        request.follow(previous);
        Ok(request)
    }
}
