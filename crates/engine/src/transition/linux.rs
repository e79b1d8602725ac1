//! The real kernel. Where another attachment stands in the way of a resource, it is reclaimed from here.

use std::net::IpAddr;
use std::path::Path;

use cni::{CniResult, Invocation, Verb};
use kernel::{Driver, Namespace};
use model::{
    Chain, Difference, Mandate, Mode, Observed, Part, Record, Removal, Resource, Spec, Standalone,
    Step,
};
use netfilter::Purpose;

use super::kernel::{Kernel, Milestone, View, Write};
use crate::attachment::phase::Phase;
use crate::attachment::{Attachment, location, tags};
use crate::error::{best_effort, despite_the_disk};
use crate::resources::interface::{Interface, Wait};
use crate::resources::leases::{self, Former, Preferences};
use crate::resources::rules::{self, StaleFlows, Subject, release, zone};
use crate::resources::{
    Options, Site, device, final_result, grant, ifb, link, ready, tag, unleased,
};
use crate::transition::reclaim;
use crate::transition::remains::Remains;
use crate::{Error, Links, Result};

pub(crate) struct Linux<'a, 'h> {
    attachment: &'a mut Attachment<'h>,
    options: Options<'a>,
    /// Set for a DEL or a reclaim.
    pub remains: Option<&'a Remains>,
    flows: StaleFlows,
    /// The addresses that a deleted link was tagged with.
    untagged: Vec<IpAddr>,
    /// Whether its IPAM plugin has confirmed its addresses, once that has been asked.
    is_granted: Option<bool>,
}

impl<'a, 'h> Linux<'a, 'h> {
    /// Runs `work`, and then clears the flows that this has left stale.
    pub fn serve<T>(
        attachment: &'a mut Attachment<'h>,
        options: Options<'a>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut linux = Self {
            attachment,
            options,
            remains: None,
            flows: StaleFlows::default(),
            untagged: Vec::new(),
            is_granted: None,
        };
        let outcome = work(&mut linux);
        let cleared = linux.flows.clear(linux.attachment.host);
        outcome.and_then(|value| cleared.map(|()| value))
    }

    fn site<'v>(&self, view: &'v mut View) -> Site<'v>
    where
        'a: 'v,
        'h: 'v,
    {
        Site {
            host: self.attachment.host,
            before: view.before.unwrap_or(view.after),
            spec: view.after,
            options: self.options,
            observed: &mut view.observed,
        }
    }

    fn wait(&self) -> Wait {
        self.remains
            .map_or(Wait::UntilFreed, |remains| remains.wait)
    }

    fn previous(&self) -> Option<&'a CniResult> {
        self.remains?.previous.as_ref()
    }

    fn return_grant(&mut self, ipam: &Invocation) -> Result<()> {
        let namespace = self.options.namespace;
        if let Some(interface) = Interface::find(self.attachment, self.options)? {
            interface.strip(self.attachment, namespace)?;
        }
        let recorded = &self.attachment.record.placement.sandbox;
        let sandbox = self.remains.map_or(recorded, |remains| &remains.sandbox);
        let (target, previous) = (
            self.attachment.target(namespace.map_or("", |_| sandbox)),
            self.previous(),
        );
        (self.attachment).delegate(&[], |environment| {
            ipam.call(Verb::Del, Some(&target), previous, environment)
        })
    }

    fn delete_interface(&mut self) -> Result<()> {
        let recorded = self.attachment.record.standalone().map(Standalone::driver);
        if self.remains.map_or(recorded, |remains| remains.driver) == Some(Driver::Device) {
            device::give_back(self.attachment, self.options)?;
        } else if let Some(interface) = Interface::find(self.attachment, self.options)? {
            self.untagged = tags::addresses_on(&interface.link, &self.attachment.record.id.network);
            interface.delete(self.attachment, self.wait())?;
        }
        best_effort(unleased::give_up(self.attachment));
        Ok(())
    }

    /// What other plugins did to the interface went with it, whether or not their CHECK can tell.
    fn begin_rebuild(&mut self) -> Result<()> {
        let attachment = &mut *self.attachment;
        if !attachment.record.chains.is_empty() && !attachment.is_beneath_a_call() {
            attachment
                .record
                .chains
                .iter_mut()
                .for_each(Chain::invalidate_foreign);
            despite_the_disk(attachment.save())?;
        }
        self.options.namespace.map_or(Ok(()), |namespace| {
            location::refuse_foreign_interface(attachment, namespace)?;
            begin_rebuild(attachment, namespace)
        })
    }
}

/// Call before a repair makes the interface, or has a foreign plugin make it.
pub(crate) fn begin_rebuild(attachment: &mut Attachment, namespace: &Namespace) -> Result<()> {
    if attachment.mandate == Mandate::Add {
        return Ok(());
    }
    unleased::refuse_if_taken(attachment)?;
    attachment.enter(Phase::Rebuilding(namespace))
}

/// Records the ports that an attachment waits for, and returns how its zone in firewalld differs.
pub(super) fn after_rules(
    attachment: &mut Attachment,
    spec: &Spec,
    purposes: &[Purpose],
    found: &[Difference],
    mode: Mode,
) -> Result<Vec<Difference>> {
    if mode != Mode::Check && purposes.contains(&Purpose::Ports) {
        let waits = found.iter().any(Difference::is_a_waiting_claim);
        attachment.record.is_deferred |= mode == Mode::Add && waits;
        rules::note_own_waits(attachment, found);
    }
    zone::admit(spec, purposes, mode)
}

impl Kernel for Linux<'_, '_> {
    fn record(&mut self) -> &mut Record {
        &mut self.attachment.record
    }

    fn write(&mut self, how: Write) -> Result<()> {
        match how {
            Write::Later => Ok(()),
            Write::IfPossible => despite_the_disk(self.attachment.save()),
            Write::Save => self.attachment.save(),
            Write::Commit => self.attachment.commit(),
        }
    }

    fn is_adopting(&self) -> bool {
        self.options.adoption.is_some()
    }

    fn mandate(&self) -> Mandate {
        self.attachment.mandate
    }

    fn has_namespace(&self) -> bool {
        self.options.namespace.is_some()
    }

    fn observe(&mut self, resource: &Resource, view: &mut View) -> Result<()> {
        self.site(view).observe(self.attachment, resource)
    }

    fn correct(&mut self, difference: &Difference, view: &mut View) -> Result<()> {
        if self.options.mode == Mode::Repair && grant::is_needed_for(difference) {
            if self.is_granted.is_none() {
                let confirmed = grant::confirm(self.attachment, view.after);
                self.is_granted = Some(confirmed.is_ok());
                confirmed?;
            }
            if self.is_granted == Some(false) {
                return Err(Error::Differences(vec![difference.clone()]));
            }
        }
        self.site(view).correct(self.attachment, difference)
    }

    fn restore_leases(&mut self) -> Result<()> {
        let record = &self.attachment.record;
        let has_leases = |step: &&Step| step.edits.iter().any(|edit| edit.part() == Part::Leases);
        let Some((step, leases)) = record.steps.iter().find(has_leases).zip(record.leases()) else {
            return Ok(());
        };
        let (plugin, leases, links) = (
            step.slot.plugin.clone(),
            leases.clone(),
            Links::of_record(record),
        );
        reclaim::lease(self.attachment, &plugin, &leases, &leases.addresses, links).map(drop)
    }

    fn want_rules(
        &mut self,
        purposes: &[Purpose],
        view: &View,
        was_running: bool,
    ) -> Result<Vec<Difference>> {
        let (host, mode) = (self.attachment.host, self.options.mode);
        let subject = Subject {
            record: &self.attachment.record,
            spec: view.after,
            options: self.options,
            before: view.before,
            was_running,
        };
        let mut found = match mode {
            Mode::Check => rules::compare(host, &subject, purposes)?,
            _ => rules::change(host, &mut self.flows, |batch| {
                batch.want(&subject, purposes)
            })?,
        };
        found.extend(after_rules(
            self.attachment,
            view.after,
            purposes,
            &found,
            mode,
        )?);
        Ok(found)
    }

    fn pass(&mut self, milestone: Milestone, view: &mut View) -> Result<()> {
        match milestone {
            Milestone::InterfaceIsLost => self.begin_rebuild(),
            Milestone::InterfaceExists { is_new } => {
                reclaim::take_unleased(self.attachment)?;
                link::pin_bridge_mac(&self.site(view), is_new)
            }
            Milestone::RulesAreInPlace => tag::apply(&mut self.site(view), self.attachment),
            Milestone::ResultIsCompared => {
                final_result::tag_again(self.attachment, self.options.namespace)
            }
            Milestone::LinksAreSetUp => ready::await_traffic(&self.site(view), self.attachment),
        }
    }

    fn remove(&mut self, removal: &Removal, before: &Spec) -> Result<()> {
        let host = self.attachment.host;
        match removal {
            Removal::Rules(parts) => {
                let addresses = self.remains.map_or(&[][..], |remains| &remains.addresses);
                release::of_parts(
                    self.attachment,
                    parts,
                    addresses,
                    before.forwarding.as_ref(),
                )
            }
            Removal::Ifb => match ifb::find(host, &self.attachment.record.id)? {
                Some(ifb) => self.wait().delete(self.attachment, &host.socket, &ifb),
                None => Ok(()),
            },
            Removal::DeviceTag => final_result::untag_device(self.attachment),
            Removal::Grant(ipam) => self.return_grant(ipam),
            Removal::Interface => self.delete_interface(),
            _ => {
                let mut view = View {
                    before: None,
                    after: before,
                    observed: Observed::default(),
                };
                self.site(&mut view).remove(self.attachment, removal)
            }
        }
    }

    fn free_leases(&mut self, directory: &Path, former: &Record) -> Result<()> {
        let mut had = Former::default();
        if self.attachment.record.leases().is_none() {
            let named = self.previous().into_iter().flat_map(|result| &result.ips);
            had.addresses = [former.addresses(), self.untagged.clone()].concat();
            had.addresses.extend(named.map(|ip| ip.address.ip()));
            if let Some(leases) = former.leases() {
                best_effort(
                    Preferences::of(self.attachment.host, &former.id.network).remember(leases),
                );
                had.sticky.clone_from(&leases.sticky);
            }
        }
        leases::trim(self.attachment, directory, &had)
    }
}
