//! ADD: plan, allocate, record, sync, apply. If that fails, everything is put back as it was.

mod roll_back;
mod stage;

use cni::{CniResult, Target};
use kernel::Namespace;
use model::{Edit, Mode, Part, Record, Scope};

use crate::attachment::Attachment;
use crate::facts::Lookup;
use crate::leases::{self, Former};
use crate::notes::Flag;
use crate::reconcile::{self, Options};
use crate::request::Request;
use crate::{Action, Error, Result, events};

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
