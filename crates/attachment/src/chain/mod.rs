//! `checkpoint` around a chain: runs any plugins, and journals each one's input and result.

mod delete;
mod steps;

use cni::{CniResult, Invocation, IpConfig, Target, Verb};
use kernel::{LinkChange, Namespace};

pub(crate) use steps::asking_for;
use steps::moved_to;

use crate::attachment::Attachment;
use crate::checkpoint::{addresses_of, refuse_other_addresses};
use crate::error::{Failures, best_effort};
use crate::host::{Flag, Guarded};
use crate::pass::{Aim, Pass};
use crate::{Action, Chain, Error, Host, Part, Result, settings, witness};

impl Host {
    /// ADD. A repeat returns the recorded result while that still holds, and otherwise runs the
    /// chain anew.
    pub fn add_chain(
        &self,
        target: &Target,
        input: Option<CniResult>,
        plugins: Vec<Invocation>,
        repair: bool,
    ) -> Result<CniResult> {
        let namespace = target.namespace()?;
        plugins
            .iter()
            .try_for_each(|plugin| plugin.locate().map(drop))?;
        let mut wanted = Chain::new(input, plugins);
        self.refuse_bad_settings(target)?;
        let _chain = self.lock(Guarded::Chain(&target.id.key()))?;
        let mut attachment = self.open_attachment(&target.id)?.readable()?;
        let was_deleted = attachment.is_deleted();
        let has_begun = !attachment.record.chains.is_empty()
            && attachment.is_placed_in(&target.sandbox, Some(&namespace))?;
        let makes_interface = wanted
            .input
            .as_ref()
            .is_none_or(|input| input.inside(&target.id.ifname).is_none());
        if makes_interface && !has_begun && target.id.ifname != "lo" && attachment.link()?.is_none()
        {
            // Undoing a failed ADD would have a foreign plugin delete it by name.
            attachment.refuse_foreign_interface(&namespace)?;
        }
        attachment.place(target, Some(&namespace))?;
        self.set_flag(Flag::Deleted, &attachment.key, false);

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
            wanted.former = match old.result().or(old.former.as_ref()) {
                Some(former) => Some(former.clone()),
                None => Some(attachment.present_result(target, &namespace)?),
            };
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
        previous: &CniResult,
        plugins: Vec<Invocation>,
    ) -> Result<()> {
        let namespace = target.namespace()?;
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
        // Later plugins may have added to the result. After a repair, only ours names the links as
        // they are.
        let is_current = result.interfaces.iter().all(|ours| {
            previous.interfaces.iter().any(|theirs| {
                theirs.name == ours.name && (ours.sandbox.is_some() || theirs.mac == ours.mac)
            })
        });
        let repairs = attachment.repairs(target);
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

    /// The addresses and MAC that the attachment has, for a chain whose result is lost or never
    /// came.
    fn present_result(&self, target: &Target, namespace: &Namespace) -> Result<CniResult> {
        let (id, link) = (&target.id, self.link()?);
        let addresses = link.as_ref().map_or(self.record.addresses(), |link| {
            witness::addresses_on(link, &id.network)
        });
        let inside = link
            .map(|link| namespace.route_socket().link_at(link.peer))
            .transpose()?
            .flatten();
        let mac = inside.map(|inside| inside.mac).or(self
            .record
            .interface
            .as_ref()
            .map(|interface| interface.mac));
        let inside = cni::Interface {
            name: id.ifname.clone(),
            mac: mac.map(String::from),
            sandbox: Some(target.sandbox.clone()),
            ..Default::default()
        };
        let ips = addresses.into_iter().map(|address| IpConfig {
            address: address.into(),
            gateway: None,
            interface: None,
        });
        Ok(CniResult {
            interfaces: vec![inside],
            ips: ips.collect(),
            ..CniResult::default()
        })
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
    ) -> Result<CniResult> {
        if let Some(mut old) = self.record.chains.get(slot).cloned() {
            // Until it is through, the old chain must not pass for a whole one, nor forget its
            // addresses.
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
            self.host.set_flag(Flag::Deleted, &self.key, false);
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
                self.host.set_flag(Flag::Deleted, &self.key, false);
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
        result: &mut CniResult,
        former: &CniResult,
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
                .route_socket()
                .link_named(ifname)?
                .filter(|link| link.is_veth() && link.mac != mac)
        {
            namespace
                .route_socket()
                .change(&link, LinkChange::Mac(mac))?;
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
        result: &CniResult,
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
}
