//! ADD: plan, allocate, record, sync, apply. If that fails, everything is put back as it was.

use cni::{CniResult, Code, Config, Target};
use kernel::Namespace;
use model::{Definition, Edit, Ipam, Mode, Part, Record, Scope, Tag};

use crate::attachment::Attachment;
use crate::counters::{ListEntry, count_add};
use crate::error::{best_effort, despite_the_disk};
use crate::facts::Lookup;
use crate::leases::{self, Former, Links};
use crate::notes::{self, Flag};
use crate::reconcile::{self, Options};
use crate::request::Request;
use crate::resources::final_result;
use crate::teardown::{self, Removal};
use crate::{
    Action, Error, Host, Result, adoption, clock, events, external_ipam, liveness, loopback,
    placement, sweep, tags,
};

/// ADD of one plugin, which is a chain of one.
pub fn add(
    host: &Host,
    definition: &Definition,
    config: &Config,
    target: &Target,
) -> Result<CniResult> {
    let intent = if host.settings.is_repairing {
        Intent::Repair
    } else {
        Intent::Add
    };
    let request = Request::read(host, definition, config, target, intent)?;
    if !request.part.gives_addresses() {
        config.previous()?;
    }
    let namespace = request.namespace(target)?;
    if request.part == Part::Loopback {
        return loopback::add(
            &mut Attachment::peek(host, &target.id),
            &request,
            target,
            namespace.as_ref(),
        );
    }
    refuse_bad_settings(host, target)?;
    let mut attachment = Attachment::lock(host, &target.id)?.readable()?;
    let transaction = Transaction::new(&mut attachment, target, namespace.as_ref(), intent);
    let result = transaction.run(vec![request], Sync::BeforeEffects)?.pop();
    count_add(&attachment, ListEntry::Plugin(definition.name));
    sweep::after_add(attachment);
    Ok(result.unwrap_or_default())
}

pub(crate) fn refuse_bad_settings(host: &Host, target: &Target) -> Result<()> {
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

/// Adds what the plugins' keys could do about the differences that an ADD had to leave.
fn with_remedies(error: Error, requests: &[Request]) -> Error {
    let Error::Differences(differences) = &error else {
        return error;
    };
    let remedy_for = |one| {
        requests
            .iter()
            .find_map(|request| request.plugin.remedy(one))
    };
    match differences.iter().find_map(remedy_for) {
        Some(remedy) => Error::Refused(format!("{error}: {remedy}")),
        None => error,
    }
}

/// Why plugins are run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intent {
    Add,
    /// It takes no port from anyone.
    Repair,
}

/// When the record is made to survive a power cut.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sync {
    BeforeEffects,
    /// The caller has more to record, and syncs before it answers.
    Later,
}

/// The ADD of some neighbouring plugins of ours, under the attachment's lock.
pub(crate) struct Transaction<'a, 'h> {
    pub attachment: &'a mut Attachment<'h>,
    pub target: &'a Target,
    namespace: Option<&'a Namespace>,
    intent: Intent,
    before: Record,
    /// `None` until there is something to do.
    start: Option<Start>,
    /// The parts that it has changed, in the record or on the host.
    touched: Vec<Part>,
    /// The resources that have yet to be brought in line with the record.
    pending: Scope,
}

/// How the attachment was found.
#[derive(Clone, Copy)]
struct Start {
    was_alive: bool,
    had_host_end: bool,
    had_stacked_link: bool,
}

impl Start {
    fn had_link(self) -> bool {
        self.had_host_end || self.had_stacked_link
    }
}

impl<'a, 'h> Transaction<'a, 'h> {
    pub fn new(
        attachment: &'a mut Attachment<'h>,
        target: &'a Target,
        namespace: Option<&'a Namespace>,
        intent: Intent,
    ) -> Self {
        attachment.has_written = false;
        Self {
            before: attachment.record.clone(),
            attachment,
            target,
            namespace,
            intent,
            start: None,
            touched: Vec::new(),
            pending: Scope::default(),
        }
    }

    /// Returns each plugin's result. The first comes with the result before it.
    pub fn run(mut self, mut requests: Vec<Request>, sync: Sync) -> Result<Vec<CniResult>> {
        let (host, target) = (self.attachment.host, self.target);
        match self.try_run(&mut requests, sync) {
            Ok(results) if self.start.is_none() => Ok(results),
            Ok(results) => {
                Flag::Deleted.clear(&self.attachment.key);
                let summaries = requests
                    .iter()
                    .filter_map(|one| events::summary(&self.attachment.record, one.part));
                summaries.for_each(|summary| events::log(host, Action::Add, target, &summary));
                Ok(results)
            }
            Err(error) if self.attachment.has_written => Err(error.after_undoing(self.roll_back())),
            Err(error) => {
                self.attachment.record = self.before;
                Err(error)
            }
        }
    }

    fn try_run(&mut self, requests: &mut [Request], sync: Sync) -> Result<Vec<CniResult>> {
        let mut grants = Vec::new();
        let count = requests.len();
        let mut previous = None;
        // The container's other networks may be choosing their routing tables just now.
        let chooses_tables = requests.iter().any(|one| one.part == Part::SourceRouting);
        let _lock = match self.namespace {
            Some(namespace) if chooses_tables => Some(namespace.lock()?),
            _ => None,
        };
        for request in requests.iter_mut() {
            request.hints.previous = previous.take().or(request.hints.previous.take());
            let granted = self.stage(request)?;
            if grants.len() + 1 < count {
                previous = Some(self.lookup(request).result(granted.as_ref())?);
            }
            grants.push(granted);
        }
        if self.start.is_some() {
            let edits = requests
                .iter()
                .flat_map(|one| self.attachment.record.edits_of(one.name));
            let is_due =
                sync == Sync::BeforeEffects && edits.into_iter().any(Edit::must_be_durable);
            if is_due {
                self.attachment.commit()?
            } else {
                self.attachment.save()?
            }
            self.apply()
                .map_err(|error| with_remedies(error, requests))?;
            self.free_unused_leases(self.before.clone())?;
        }
        // Results name links, and so are taken again now that those exist.
        let mut results: Vec<CniResult> = Vec::new();
        for (request, granted) in requests.iter_mut().zip(&grants) {
            request.hints.previous = results.last().cloned().or(request.hints.previous.take());
            results.push(self.lookup(request).result(granted.as_ref())?);
        }
        Ok(results)
    }

    pub fn lookup<'s>(&'s self, request: &'s Request) -> Lookup<'s> {
        Lookup {
            attachment: self.attachment,
            request,
            target: self.target,
            namespace: self.namespace,
            adoption: None,
        }
    }

    /// Puts one plugin's edits in the record. Returns what its IPAM granted.
    fn stage(&mut self, request: &Request) -> Result<Option<CniResult>> {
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
            Intent::Repair => placement::place(self.attachment, self.target, self.namespace)?,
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
            next.renew_claim(clock::now(self.attachment.host)?);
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

    /// Brings the host in line with what has been recorded and saved.
    pub fn apply(&mut self) -> Result<()> {
        let mut scope = std::mem::take(&mut self.pending);
        // The leases and the final result have just been taken from the host.
        scope.retain(|resource| !matches!(resource.part(), Part::Leases | Part::FinalResult));
        let former_ports = Vec::from_iter(self.before.host_ports());
        let mode = match self.intent {
            Intent::Add => Mode::Add,
            Intent::Repair => Mode::Repair,
        };
        let options = Options {
            former_ports: Some(&former_ports),
            ..Options::new(mode, self.namespace)
        };
        reconcile::converge(self.attachment, &scope, options)?.into_result()
    }

    /// Frees what the attachment held in `former`, or without a journal, and no longer uses.
    fn free_unused_leases(&mut self, former: Record) -> Result<()> {
        if !self.touched.iter().any(|part| part.gives_addresses()) {
            return Ok(());
        }
        let leases = self
            .attachment
            .record
            .leases()
            .into_iter()
            .chain(former.leases());
        let mut directories = Vec::from_iter(leases.map(|leases| leases.directory.clone()));
        directories.dedup();
        let trim = |directory: &std::path::PathBuf| {
            leases::trim(self.attachment, directory, &Former::default())
        };
        directories.iter().try_for_each(trim)
    }

    /// What cannot be undone stays in the record, for DEL.
    fn roll_back(mut self) -> Result<()> {
        let Some(start) = self.start else {
            return Ok(());
        };
        let (was_alive, had_link) = (start.was_alive, start.had_link());
        let removal = Removal::rollback(&self.target.sandbox);
        let mut fresh = self.touched.clone();
        // Adjustments add up, so going back to the former ones takes undoing them all.
        fresh.retain(|&part| !self.before.has(part) || part.is_an_adjustment());
        if had_link && fresh.contains(&Part::Interface) {
            // A container that was running without a journal keeps what it had.
            fresh.retain(|part| !part.gives_addresses());
            return teardown::remove(self.attachment, &fresh, &removal);
        }
        let attempted = self.attachment.record.clone();
        if !was_alive {
            // A dead attachment goes back to having its addresses, and nothing in the kernel.
            fresh.extend(self.touched.iter().filter(|&&part| part != Part::Leases));
        }
        teardown::remove(self.attachment, &fresh, &removal)?;

        self.attachment.record = self.before.clone();
        despite_the_disk(self.attachment.save())?;
        if was_alive {
            let edits = self
                .before
                .edits()
                .filter(|edit| self.touched.contains(&edit.part()));
            let former_ports = Vec::from_iter(attempted.host_ports());
            let options = Options {
                former_ports: Some(&former_ports),
                ..Options::new(Mode::Repair, self.namespace)
            };
            reconcile::converge(self.attachment, &Scope::of(edits), options)?.into_result()?;
        }
        self.free_unused_leases(attempted)
    }
}
