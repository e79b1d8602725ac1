//! Takes each plugin's addresses and plan into the next record.

use std::net::IpAddr;

use cni::{CniResult, Code};
use model::{Edit, Ipam, Mode, Part, Record, Scope, Spec, Tag};

use super::add::{Start, Transaction};
use crate::attachment::{liveness, location, tags};
use crate::planning::request::Request;
use crate::resources::{final_result, leases, rules};
use crate::steps::loopback;
use crate::transition::{placement, reclaim};
use crate::{Error, Links, Result, recover};

impl Transaction<'_, '_> {
    /// Puts one plugin's edits in the record. Returns what its IPAM granted.
    pub(super) fn stage(&mut self, request: &Request) -> Result<Option<CniResult>> {
        if request.part == Part::Loopback {
            loopback::add(self.attachment, request, self.target, self.namespace)?;
            return Ok(None);
        }
        let dns = match request.plugin.ipam() {
            Ipam::Leases(asked) => asked.dns()?,
            _ => cni::Dns::default(),
        };
        if request.part.gives_addresses() {
            self.start_list(request)?;
        }
        if request.part.is_an_adjustment() {
            self.prepare_adjustment(request)?;
        }
        let (mut edits, granted) = match request.plugin.ipam() {
            Ipam::None => (Vec::new(), None),
            Ipam::Leases(asked) => {
                let addresses = self.lease(request, asked)?;
                let edits =
                    Vec::from_iter(self.attachment.record.leases().cloned().map(Edit::Lease));
                (
                    edits,
                    Some(CniResult {
                        dns,
                        ..asked.result(&addresses)
                    }),
                )
            }
            Ipam::Fixed(granted) if granted.addresses_of(&self.target.id.ifname).is_empty() => {
                let refusal = "ipam.addresses is missing, and the runtime has asked for no address";
                return Err(Code::INVALID_CONFIG.because(refusal).into());
            }
            Ipam::Fixed(granted) => (Vec::new(), Some(CniResult::clone(granted))),
            Ipam::External(plugin) => {
                let granted = self.ask_ipam(request, plugin)?;
                (vec![Edit::ExternalIpam(plugin.clone())], Some(granted))
            }
        };
        edits.extend(self.lookup(request).plan(granted.as_ref())?);
        if !edits.is_empty() || self.next().edits_of(request.name).next().is_some() {
            self.record(request, edits)?;
        }
        Ok(granted)
    }

    fn start(&mut self, request: &Request) -> Result<Start> {
        if let Some(start) = self.start {
            return Ok(start);
        }
        match self.mode {
            Mode::Add => placement::place_for_add(self.attachment, self.target, self.namespace)?,
            _ => placement::place_for_repair(self.attachment, self.target, self.namespace)?,
        }
        let attachment = &*self.attachment;
        let may_be_standalone =
            request.hints.driver().is_some() || self.attempt.found.standalone().is_some();
        let mut start = Start {
            was_alive: true,
            had_host_end: attachment.link()?.is_some(),
            had_standalone_link: match self.namespace {
                Some(namespace) if may_be_standalone => {
                    attachment.standalone_link(namespace)?.is_some()
                }
                _ => false,
            },
        };
        start.was_alive = start.had_link()
            || !liveness::is_gone(attachment.host, &attachment.key, &self.attempt.found)?;
        Ok(*self.start.insert(start))
    }

    /// For the plugin that the rest of a list builds on.
    fn start_list(&mut self, request: &Request) -> Result<()> {
        let namespace = self.namespace.filter(|_| request.part == Part::Interface);
        self.refuse_second_interface(request)?;
        self.apply_staged()?;
        if let Some(namespace) = namespace {
            recover::tag_reference_link(self.attachment, request, namespace)?;
        }
        let start = self.start(request)?;
        self.attempt.touch(request.part);
        let record = &mut self.attachment.record;
        if self.mode == Mode::Add
            && record.has(request.part)
            && record.makes_interface() == namespace.is_some()
        {
            record.expect_again(|_, entry| entry.follows_interface);
        }
        if let Some(namespace) = namespace {
            let (had_it, tag) = match request.hints.driver() {
                None => (start.had_host_end, Tag::OnHost),
                Some(_) => {
                    let tag = tags::expected_inside(self.attachment.host, namespace)?;
                    (start.had_standalone_link, tag)
                }
            };
            if !had_it {
                location::refuse_foreign_interface(self.attachment, namespace)?;
            }
            self.attachment.record.placement.origin.tag = tag;
        } else if !start.was_alive {
            placement::expect_untagged_link(self.attachment)?;
        }
        if !start.was_alive {
            placement::start_new_life(self.attachment, self.mode)?;
        }
        if !start.was_alive && namespace.is_some() && self.mode == Mode::Add {
            let machine = cni::digest(kernel::machine::id()?, 16);
            (self.attachment.record).renew_mac(machine, request.former_mac, kernel::Mac::random());
        }
        Ok(())
    }

    fn refuse_second_interface(&self, request: &Request) -> Result<()> {
        let ifname = &self.target.id.ifname;
        let is_made = request
            .previous()
            .is_some_and(|previous| previous.inside(ifname).is_some());
        if is_made
            && request.part == Part::Interface
            && self.mode == Mode::Add
            && self.next().makes_interface()
        {
            return Err(Error::Refused(format!(
                "the container's interface {ifname:?} already exists, from an earlier plugin of the list: \
                 move this {} to a network of its own",
                request.name
            )));
        }
        Ok(())
    }

    /// An adjustment is planned from the interface as it is, and from no earlier life's record.
    fn prepare_adjustment(&mut self, request: &Request) -> Result<()> {
        if self.attachment.record.has(request.part) {
            self.start(request)?;
        }
        self.apply_staged()
    }

    fn lease(&mut self, request: &Request, asked: &ipam::Request) -> Result<Vec<IpAddr>> {
        let record = &self.attachment.record;
        let mut former = record.addresses();
        let was_leased = |one: &_| {
            record
                .leases()
                .is_some_and(|leases| leases.addresses.contains(one))
        };
        former.retain(|one| was_leased(one) || asked.sets.iter().any(|set| set.offers(*one)));
        self.attempt.touch(Part::Leases);
        let (wanted, links) = (
            leases::wanted(asked, &self.target.id.ifname),
            Links::of(&request.hints),
        );
        let addresses =
            reclaim::lease(self.attachment, request.name, &wanted, &asked.asked, links)?;
        if former.iter().any(|address| !addresses.contains(address)) {
            let mut next = self.attachment.record.without(&[Part::PolicyRouting]);
            next.forget_uses_of_addresses();
            self.staged = Some((next, Scope::EMPTY));
        }
        Ok(addresses)
    }

    pub(super) fn record(&mut self, request: &Request, mut edits: Vec<Edit>) -> Result<()> {
        let start = self.start(request)?;
        self.attempt.touch(request.part);
        for edit in &mut edits {
            if let (Edit::Finish(end), Some(namespace)) = (edit, self.namespace) {
                self.attachment.record.defer_to(&end.result);
                *end = final_result::conclude(
                    self.attachment,
                    end.result.clone(),
                    end.repair,
                    namespace,
                )?;
            }
        }
        let (mut next, mut scope) = self.take_staged();
        if start.had_link() && request.part == Part::Interface {
            refuse_other_kind(&next, &edits)?;
        }
        let step = match self.mode {
            Mode::Add => request.new_step_in(&next, edits),
            _ => request.step_in(&next, edits),
        };
        scope.extend(next.edits_in(&step.slot).iter().chain(&step.edits));
        next.replan(step);
        if request.part == Part::Ports && (self.mode == Mode::Add || next.claimed.is_none()) {
            rules::renew_claim(self.attachment.host, &mut next)?;
        }
        self.staged = Some((next, scope));
        Ok(())
    }
}

/// For a link that exists, and would have to be deleted.
fn refuse_other_kind(record: &Record, edits: &[Edit]) -> Result<()> {
    let old = record.spec();
    if !old.has_other_interface_than(&Spec::of(edits)) {
        return Ok(());
    }
    let (id, wiring) = (&record.id, old.wiring_in_words().unwrap_or_default());
    Err(Error::Refused(format!(
        "{id} has another kind of interface, {wiring}: send its DEL first"
    )))
}
