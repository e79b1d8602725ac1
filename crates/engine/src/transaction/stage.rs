//! Takes each plugin's addresses and plan into the record.

use cni::{CniResult, Code};
use model::{Edit, Ipam, Part, Tag};

use super::{Intent, Start, Transaction};
use crate::leases::{self, Links};
use crate::request::Request;
use crate::resources::final_result;
use crate::teardown::{self, Removal};
use crate::{Error, Result, adoption, external_ipam, liveness, loopback, placement, rules, tags};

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
            self.start_chain(request)?;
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
            Ipam::Fixed(granted) => {
                self.take_fixed(granted)?;
                (Vec::new(), Some(CniResult::clone(granted)))
            }
            Ipam::External(plugin) => {
                let granted = external_ipam::ask(self, request, plugin)?;
                (vec![Edit::ExternalIpam(plugin.clone())], Some(granted))
            }
        };
        edits.extend(self.lookup(request).plan(granted.as_ref())?);
        if !edits.is_empty() || !self.attachment.record.edits_of(request.name).is_empty() {
            self.record(request, edits)?;
        }
        Ok(granted)
    }

    fn start(&mut self, request: &Request) -> Result<Start> {
        if let Some(start) = self.start {
            return Ok(start);
        }
        match self.intent {
            Intent::Add => placement::place_for_add(self.attachment, self.target, self.namespace)?,
            Intent::Repair => {
                placement::place_for_repair(self.attachment, self.target, self.namespace)?
            }
        }
        let attachment = &*self.attachment;
        let may_be_stacked = request.hints.driver().is_some() || self.before.stacked().is_some();
        let mut start = Start {
            was_alive: true,
            had_host_end: attachment.link()?.is_some(),
            had_stacked_link: match self.namespace {
                Some(namespace) if may_be_stacked => attachment.stacked_link(namespace)?.is_some(),
                _ => false,
            },
        };
        start.was_alive =
            start.had_link() || !liveness::is_gone(attachment.host, &attachment.key, &self.before)?;
        Ok(*self.start.insert(start))
    }

    /// For the plugin that the rest of a chain builds on.
    fn start_chain(&mut self, request: &Request) -> Result<()> {
        let namespace = self.namespace.filter(|_| request.part == Part::Interface);
        if let Some(namespace) = namespace {
            adoption::tag_reference_link(self.attachment, request, namespace)?;
        }
        let start = self.start(request)?;
        self.touch(request.part);
        if let Some(namespace) = namespace {
            let (had_it, tag) = match request.hints.driver() {
                None => (start.had_host_end, Tag::OnHost),
                Some(_) => {
                    let tag = tags::expected_inside(self.attachment.host, namespace)?;
                    (start.had_stacked_link, tag)
                }
            };
            if !had_it {
                placement::refuse_foreign_interface(self.attachment, namespace)?;
            }
            self.attachment.record.placement.origin.tag = tag;
        } else if !start.was_alive {
            placement::expect_untagged_link(self.attachment)?;
        }
        if !start.was_alive {
            teardown::start_new_life(self.attachment, self.intent)?;
        }
        if !start.was_alive && namespace.is_some() && self.intent == Intent::Add {
            let machine = cni::digest(kernel::machine::id()?, 16);
            (self.attachment.record).renew_mac(machine, request.former_mac, kernel::Mac::random());
        }
        Ok(())
    }

    /// An adjustment is planned from the interface as it is, and from no earlier life's record.
    fn prepare_adjustment(&mut self, request: &Request) -> Result<()> {
        if self.attachment.record.has(request.part) {
            self.start(request)?;
        }
        if self.pending.is_empty() {
            return Ok(());
        }
        self.attachment.save()?;
        self.apply()
    }

    fn take_fixed(&mut self, granted: &CniResult) -> Result<()> {
        let addresses = granted.addresses_of(&self.target.id.ifname);
        if addresses.is_empty() {
            let refusal = "ipam.addresses is missing, and the runtime has asked for no address";
            return Err(Code::INVALID_CONFIG.because(refusal).into());
        }
        let former = self.attachment.record.spec().container_addresses();
        if former.iter().any(|address| !addresses.contains(address)) {
            self.withdraw_rules()?;
        }
        Ok(())
    }

    fn touch(&mut self, part: Part) {
        if !self.touched.contains(&part) {
            self.touched.push(part);
        }
    }

    fn lease(&mut self, request: &Request, asked: &ipam::Request) -> Result<Vec<std::net::IpAddr>> {
        let record = &self.attachment.record;
        let mut former = record.addresses();
        let was_leased = |one: &_| {
            record
                .leases()
                .is_some_and(|leases| leases.addresses.contains(one))
        };
        former.retain(|one| was_leased(one) || asked.sets.iter().any(|set| set.offers(*one)));
        self.touch(Part::Leases);
        let wanted = leases::wanted(asked, &self.target.id.ifname);
        let addresses = leases::allocate(
            self.attachment,
            request.name,
            &wanted,
            &asked.asked,
            Links::of(&request.hints),
        )?;
        if former.iter().any(|address| !addresses.contains(address)) {
            self.withdraw_rules()?;
        }
        Ok(addresses)
    }

    /// Removes the rules that lead to addresses which are about to change.
    pub fn withdraw_rules(&mut self) -> Result<()> {
        for part in [Part::Forwarding, Part::Ports] {
            if self.attachment.record.has(part) {
                self.touch(part);
            }
        }
        if self.attachment.record.has(Part::SourceRouting) {
            self.touch(Part::SourceRouting);
            let removal = Removal::rollback(&self.target.sandbox);
            teardown::remove(self.attachment, &[Part::SourceRouting], &removal)?;
        }
        teardown::withdraw_rules(self.attachment)
    }

    pub fn record(&mut self, request: &Request, mut edits: Vec<Edit>) -> Result<()> {
        let start = self.start(request)?;
        self.touch(request.part);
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
        let record = &self.attachment.record;
        self.pending
            .extend(record.edits_of(request.name).iter().chain(&edits));
        let mut next = record.clone();
        next.set_edits(request.name, edits);
        let is_new_claim = self.intent == Intent::Add || next.claimed.is_none();
        if request.part == Part::Ports && is_new_claim {
            rules::renew_claim(self.attachment.host, &mut next)?;
        }
        let (old, new) = (record.spec(), next.spec());
        if start.had_link() && old.has_other_interface_than(&new) {
            let (id, wiring) = (&record.id, old.wiring_in_words().unwrap_or_default());
            return Err(Error::Refused(format!(
                "{id} has another kind of interface, {wiring}: send its DEL first"
            )));
        }
        if new.filters_source_mac && old.container_mac() != new.container_mac() {
            self.touch(Part::Interface);
            self.pending.extend([&Edit::FilterSourceMac]);
        }
        let superseded = old.superseded_by(&new);
        if !superseded.is_empty() {
            // So that a failure from here on is rolled back.
            self.attachment.save()?;
            teardown::remove_rules(self.attachment, &superseded, &Default::default(), &[])?;
        }
        self.attachment.record = next;
        Ok(())
    }
}
