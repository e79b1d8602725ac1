//! `checkpoint` around a chain: runs any plugins, and journals each one's input and result.

use cni::json::{self, Field};
use cni::{Invocation, Outcome, Target, Verb};
use kernel::{LinkChange, Namespace};
use serde_json::{Value, json};

use crate::attachment::Attachment;
use crate::checkpoint::{addresses_of, refuse_other_addresses};
use crate::error::{Failures, best_effort, despite_the_disk};
use crate::host::{Flag, Guarded};
use crate::pass::{Aim, Pass};
use crate::{Action, Chain, Clues, Error, Host, Part, Result, Step, settings};

impl Chain {
    fn new(input: Option<Outcome>, plugins: Vec<Invocation>) -> Self {
        let steps = plugins.into_iter().map(|configured| Step {
            configured,
            sent: None,
            result: None,
        });
        Self {
            input,
            steps: steps.collect(),
            former: None,
        }
    }

    /// A chain that may have been run without a record of it.
    fn presumed(plugins: Vec<Invocation>, result: Option<&Outcome>) -> Self {
        let steps = plugins.into_iter().map(|plugin| Step {
            sent: Some(plugin.clone()),
            configured: plugin,
            result: result.cloned(),
        });
        Self {
            input: None,
            steps: steps.collect(),
            former: None,
        }
    }

    /// The final result, once every plugin has run.
    pub fn result(&self) -> Option<&Outcome> {
        self.steps.last()?.result.as_ref()
    }

    /// The result after the first `count` plugins, or as far as they came.
    fn result_after(&self, count: usize) -> Option<&Outcome> {
        self.steps
            .iter()
            .take(count)
            .rev()
            .find_map(|step| step.result.as_ref())
            .or(self.input.as_ref())
    }

    /// A list may have several `checkpoint`s. Each is known by its first plugin, or by being first itself.
    fn is_same_as(&self, other: &Self) -> bool {
        let first = |chain: &Self| {
            chain
                .steps
                .first()
                .map(|step| step.configured.plugin.clone())
        };
        first(self) == first(other) || (self.input.is_none() && other.input.is_none())
    }

    /// `CNI_ARGS` is left out: Nomad orders it anew for each call.
    fn has_plugins_of(&self, other: &Self) -> bool {
        let inputs = |chain: &Self| {
            chain
                .steps
                .iter()
                .map(|step| step.configured.input.clone())
                .collect::<Vec<_>>()
        };
        inputs(self) == inputs(other)
    }

    /// DEL of the plugins from `first` on, in reverse. Each is reached although another fails.
    fn undo(&self, first: usize, target: &Target) -> Result<()> {
        let mut failures = Failures::default();
        for plugin in self
            .steps
            .iter()
            .skip(first)
            .rev()
            .filter_map(|step| step.sent.as_ref())
        {
            let previous = self.result_after(self.steps.len()).filter(|_| {
                plugin
                    .config()
                    .is_ok_and(|config| config.version >= cni::Version::CHECK)
            });
            failures.keep(plugin.call(Verb::Del, Some(target), previous));
        }
        failures.into_result()
    }

    /// The first plugin whose CHECK fails, and its error.
    fn check(
        &self,
        target: &Target,
        result: &Outcome,
        environment: &[(&str, &str)],
    ) -> Option<(usize, cni::Error)> {
        let result = moved_to(result, &target.sandbox);
        let mut plugins = self
            .steps
            .iter()
            .filter_map(|step| step.sent.as_ref())
            .enumerate();
        plugins.find_map(|(number, plugin)| {
            Some((
                number,
                plugin.check_with(target, &result, environment).err()?,
            ))
        })
    }
}

fn moved_to(result: &Outcome, sandbox: &str) -> Outcome {
    let mut result = result.clone();
    // A virtual machine's interface has its ID there, and not a path.
    let paths = result
        .interfaces
        .iter_mut()
        .filter_map(|interface| interface.sandbox.as_mut())
        .filter(|path| path.starts_with('/'));
    paths.for_each(|path| *path = sandbox.into());
    result
}

/// The same call, asking its IPAM for the addresses of `former` and its plugin for
/// the MAC. `None` where there is nobody to ask, or the caller has asked already.
pub(crate) fn asking_for(
    plugin: &Invocation,
    former: &Outcome,
    ifname: &str,
) -> Option<Invocation> {
    let config = plugin.config().ok()?;
    // `static` would take the request in place of its own addresses and gateways.
    config
        .get("ipam")
        .get("type")
        .text()
        .ok()?
        .filter(|&ipam| ipam != "static")?;
    let (args, cni) = (config.get("args"), config.get("args").get("cni"));
    let asked = cni.get("ips").is_set()
        || config.get("runtimeConfig").get("ips").is_set()
        || cni::Args(plugin.args.clone()).get("IP").is_some();
    let addresses: Vec<_> = former.ips_of(ifname).map(|ip| ip.address.ip()).collect();
    if asked || addresses.is_empty() {
        return None;
    }
    let object = |field: &Field| field.raw().cloned().unwrap_or(json!({}));
    let (mut document, mut outer, mut inner) =
        (config.document.clone(), object(&args), object(&cni));
    json::set(&mut inner, "ips", json!(addresses));
    if !cni.get("mac").is_set() && cni::Args(plugin.args.clone()).get("MAC").is_none() {
        json::set(
            &mut inner,
            "mac",
            former
                .inside(ifname)
                .map_or(Value::Null, |inside| json!(inside.mac)),
        );
    }
    json::set(&mut outer, "cni", inner);
    json::set(&mut document, "args", outer);
    Some(Invocation {
        input: document.to_string(),
        ..plugin.clone()
    })
}

impl Host {
    /// ADD. A repeat returns the recorded result while that still holds, and otherwise runs the chain anew.
    pub fn add_chain(
        &self,
        target: &Target,
        input: Option<Outcome>,
        plugins: Vec<Invocation>,
        repair: bool,
    ) -> Result<Outcome> {
        let namespace = target.namespace()?;
        plugins
            .iter()
            .try_for_each(|plugin| plugin.locate().map(drop))?;
        let mut wanted = Chain::new(input, plugins);
        settings::validate()?;
        let _chain = self.lock(Guarded::Chain(&target.id.key()))?;
        let mut attachment = self.open_attachment(&target.id)?.readable()?;
        let was_deleted = attachment.is_deleted();
        attachment.place(target, Some(&namespace))?;
        self.set_flag(Flag::Deleted, &attachment.key, false)?;

        let slot = attachment.slot_of(&wanted);
        if let Some(old) = attachment.record.chains.get(slot).cloned() {
            attachment.save()?;
            if let Some(result) = old
                .result()
                .filter(|_| old.has_plugins_of(&wanted) && !was_deleted)
                && attachment.record.displaced.is_empty()
                && attachment
                    .unlocked(|| old.check(target, result, &[]))?
                    .is_none()
                && attachment
                    .observe(
                        &Pass::new(Aim::Observe, Some(&namespace)),
                        &[Part::Checkpoint],
                    )?
                    .is_empty()
            {
                let result = moved_to(result, &target.sandbox);
                return attachment
                    .checkpoint(&result, repair, &namespace)
                    .map(|()| result);
            }
            wanted.former = old.result().or(old.former.as_ref()).cloned();
        }
        let result = attachment.run_chain(slot, wanted, 0, target, &namespace)?;
        let committed = attachment.checkpoint(&result, repair, &namespace);
        committed.map_err(|error| attachment.abandon(slot, target, error))?;
        self.log(Action::Add, &target.id, "checkpoint");
        Ok(result)
    }

    /// CHECK. With repair on, the chain is run anew from the first plugin that fails.
    pub fn check_chain(
        &self,
        target: &Target,
        previous: &Outcome,
        plugins: Vec<Invocation>,
    ) -> Result<()> {
        let namespace = target.namespace()?;
        settings::validate()?;
        let _chain = self.lock(Guarded::Chain(&target.id.key()))?;
        let mut attachment = self.open_attachment(&target.id)?.readable()?;
        let mut presumed = Chain::presumed(plugins, Some(previous));
        // Only the first `checkpoint` of a list gets no result at ADD; at CHECK they all do.
        presumed.input = Some(previous.clone()).filter(|_| attachment.record.chains.len() > 1);
        let slot = attachment.slot_of(&presumed);
        let Some(result) = attachment
            .record
            .chains
            .get(slot)
            .and_then(Chain::result)
            .cloned()
        else {
            return attachment
                .unlocked(|| presumed.check(target, previous, &[]))?
                .map_or(Ok(()), |(_, error)| Err(error.into()));
        };
        let (given, recorded) = (
            addresses_of(previous, target),
            addresses_of(&result, target),
        );
        if !recorded.iter().all(|address| given.contains(address)) {
            refuse_other_addresses(&given, &recorded)?;
        }
        // Later plugins may have added to the result. After a repair, only ours names the links as they are.
        let is_current = result.interfaces.iter().all(|ours| {
            previous.interfaces.iter().any(|theirs| {
                theirs.name == ours.name && (ours.sandbox.is_some() || theirs.mac == ours.mac)
            })
        });
        let repairs = attachment.repairs(target)?;
        attachment
            .verify_chain(
                slot,
                if is_current { previous } else { &result },
                target,
                &namespace,
                repairs,
            )
            .map(drop)
    }
}

impl Attachment<'_> {
    fn slot_of(&self, chain: &Chain) -> usize {
        self.record
            .chains
            .iter()
            .position(|recorded| recorded.is_same_as(chain))
            .unwrap_or(self.record.chains.len())
    }

    fn keep_chain(&mut self, slot: usize, chain: &Chain) -> Result<()> {
        match self.record.chains.get_mut(slot) {
            Some(recorded) => recorded.clone_from(chain),
            None => self.record.chains.push(chain.clone()),
        }
        self.save()
    }

    /// Runs the plugins of `chain` from `first` on, after undoing those that the slot had there.
    fn run_chain(
        &mut self,
        slot: usize,
        mut chain: Chain,
        first: usize,
        target: &Target,
        namespace: &Namespace,
    ) -> Result<Outcome> {
        if let Some(mut old) = self.record.chains.get(slot).cloned() {
            // Until it is through, the old chain must not pass for a whole one, nor forget its addresses.
            let undone = old.clone();
            old.former.clone_from(&chain.former);
            old.steps
                .iter_mut()
                .skip(first)
                .for_each(|step| step.result = None);
            self.keep_chain(slot, &old)?;
            self.commit()?;
            // If something of it is in the way, the ADD that follows will say so.
            best_effort(self.unlocked(|| undone.undo(first, target))?);
            self.host.set_flag(Flag::Deleted, &self.key, false)?;
        }
        chain
            .steps
            .iter_mut()
            .skip(first)
            .for_each(|step| (step.sent, step.result) = (None, None));
        let ran = (first..chain.steps.len())
            .try_for_each(|number| self.run_step(slot, &mut chain, number, target, namespace));
        chain.former = None;
        match ran.and_then(|()| self.keep_chain(slot, &chain)) {
            Ok(()) => Ok(chain.result().cloned().unwrap_or_default()),
            // A failed repair leaves the plugins before it alone.
            Err(error) if first > 0 => Err(error),
            Err(error) => Err(self.abandon(slot, target, error)),
        }
    }

    fn run_step(
        &mut self,
        slot: usize,
        chain: &mut Chain,
        number: usize,
        target: &Target,
        namespace: &Namespace,
    ) -> Result<()> {
        let Some(configured) = chain.steps.get(number).map(|step| step.configured.clone()) else {
            return Ok(());
        };
        let (previous, former) = (chain.result_after(number).cloned(), chain.former.clone());
        let mut attempt = |attachment: &mut Self, plugin: &Invocation| {
            chain
                .steps
                .get_mut(number)
                .into_iter()
                .for_each(|step| step.sent = Some(plugin.clone()));
            attachment.keep_chain(slot, chain)?;
            attachment.unlocked(|| plugin.add(target, previous.as_ref()))
        };
        let mut result = None;
        if let Some(asking) = former
            .as_ref()
            .and_then(|former| asking_for(&configured, former, &target.id.ifname))
        {
            result = best_effort(attempt(self, &asking)?);
            if result.is_none() {
                // The old address has gone to another container, or out of the range.
                best_effort(self.unlocked(|| asking.call(Verb::Del, Some(target), None))?);
                self.host.set_flag(Flag::Deleted, &self.key, false)?;
            }
        }
        let mut result = match result {
            Some(result) => result,
            None => attempt(self, &configured)??,
        };
        if let Some(former) = former.filter(|_| {
            previous.is_none_or(|previous| previous.inside(&target.id.ifname).is_none())
        }) {
            self.restore_mac(&mut result, &former, namespace)?;
        }
        self.witness_foreign_link(&result, namespace)?;
        chain
            .steps
            .get_mut(number)
            .into_iter()
            .for_each(|step| step.result = Some(result.clone()));
        self.keep_chain(slot, chain)
    }

    /// For a plugin such as `ptp`, which cannot be asked for a MAC.
    fn restore_mac(
        &self,
        result: &mut Outcome,
        former: &Outcome,
        namespace: &Namespace,
    ) -> Result<()> {
        let ifname = &self.record.id.ifname;
        let inside = result
            .interfaces
            .iter_mut()
            .find(|one| one.name == *ifname && one.sandbox.is_some());
        if let Some((inside, mac)) =
            inside.zip(former.inside(ifname).and_then(cni::Interface::ethernet))
            && self.record.interface.is_none()
            && let Some(link) = namespace
                .stack()
                .link_named(ifname)?
                .filter(|link| link.is_veth() && link.mac != mac)
        {
            namespace.stack().change(&link, LinkChange::Mac(mac))?;
            inside.mac = Some(mac.to_string());
        }
        Ok(())
    }

    /// Undoes a failed ADD in reverse. If that fails too, the record stays for DEL.
    fn abandon(&mut self, slot: usize, target: &Target, error: Error) -> Error {
        let mut failures = Failures::default();
        self.host.log(Action::Fail, &target.id, &error.to_string());
        if let Some(chain) = self.record.chains.get(slot).cloned()
            && failures
                .keep(self.unlocked(|| chain.undo(0, target)).flatten())
                .is_some()
        {
            self.record.chains.truncate(slot);
            self.record.checkpoint.take_if(|_| slot == 0);
            failures.keep(self.save());
        }
        failures
            .into_result()
            .err()
            .into_iter()
            .fold(error, |error, undo| Error::Several(vec![error, undo]))
    }

    /// Has each plugin CHECK, and compares the namespace with the record. Returns what it mended.
    pub fn verify_chain(
        &mut self,
        slot: usize,
        result: &Outcome,
        target: &Target,
        namespace: &Namespace,
        repairs: bool,
    ) -> Result<Option<String>> {
        let Some(mut chain) = self.record.chains.get(slot).cloned() else {
            return Ok(None);
        };
        let environment = [(settings::REPAIR, if repairs { "always" } else { "never" })];
        let observer = Pass::new(Aim::Observe, Some(namespace));
        let (first, problem) = match self.unlocked(|| chain.check(target, result, &environment))? {
            Some((first, error)) => (first, Error::from(error)),
            None => match self.observe(&observer, &[Part::Checkpoint])? {
                differences if differences.is_empty() => return Ok(None),
                differences => (0, Error::Differences(differences)),
            },
        };
        // Running ADD again would take back a port that a newer container has won.
        if !repairs || self.is_deleted() || !self.record.displaced.is_empty() {
            return Err(problem);
        }
        self.place(target, Some(namespace))?;
        chain.former = Some(result.clone());
        let repaired = self.run_chain(slot, chain.clone(), first, target, namespace)?;
        self.checkpoint(
            &repaired,
            self.record
                .checkpoint
                .as_ref()
                .is_some_and(|checkpoint| checkpoint.repair),
            namespace,
        )?;
        self.host
            .log(Action::Repair, &target.id, &problem.to_string());
        refuse_other_addresses(
            &addresses_of(result, target),
            &addresses_of(&repaired, target),
        )?;
        self.verify_chain(slot, &repaired, target, namespace, false)
            .map(|_| Some(problem.to_string()))
    }

    /// Replays DEL for every recorded chain, and forgets each one that went well.
    pub fn undo_chains(&mut self, sandbox: &str) -> Result<()> {
        let (target, mut failures) = (self.target(sandbox), Failures::default());
        for chain in self.record.chains.clone().iter().rev() {
            if failures
                .keep(self.unlocked(|| chain.undo(0, &target)).flatten())
                .is_some()
            {
                self.record.chains.retain(|other| other != chain);
                failures.keep(despite_the_disk(self.save()));
            }
        }
        failures.into_result()
    }

    pub fn delete_chains(
        &mut self,
        target: &Target,
        previous: Option<&Outcome>,
        unrecorded: Vec<Invocation>,
    ) -> Result<()> {
        let sandbox = self.sandbox_for_deletion(target)?;
        let made_everything = self
            .record
            .chains
            .iter()
            .any(|chain| chain.input.is_none() && chain.result().is_some());
        let summary = self.record.summary(Part::Checkpoint);
        if self.record.chains.is_empty() && !unrecorded.is_empty() {
            let (chain, target) = (Chain::presumed(unrecorded, previous), self.target(&sandbox));
            self.unlocked(|| chain.undo(0, &target))??;
        }
        self.undo_chains(&sandbox)?;
        // A full disk may have kept the plugins from noting what they removed.
        self.remove(
            if made_everything {
                &Part::ALL
            } else {
                &[Part::Checkpoint]
            },
            &Clues::default(),
        )?;
        if let Some(summary) = summary {
            self.host.log(Action::Del, &target.id, &summary);
        }
        Ok(())
    }

    /// Foreign plugins delete by name, and fail on a path that is no namespace. So they get
    /// the recorded namespace if it is still there, and never one that is known to be another's.
    fn sandbox_for_deletion(&self, target: &Target) -> Result<String> {
        let placement = &self.record.placement;
        if self.host.namespace_of(&self.record)?.is_some() {
            return Ok(placement.sandbox.clone());
        }
        let is_ours = match target.find_namespace()? {
            Some(namespace) => {
                placement.cookie.is_none()
                    || (placement.origin.boot_id == self.host.boot_id
                        && placement.cookie == namespace.stack().cookie()?)
            }
            None => false,
        };
        Ok(if is_ours {
            target.sandbox.clone()
        } else {
            String::new()
        })
    }
}
