//! ADD: lease, plan, and go to the record with the new steps. If that fails, everything is put back as it was.

use std::path::PathBuf;

use cni::{Answer, CniResult, Target};
use kernel::Namespace;
use model::{Edit, Mode, Part, Record, Scope};

use crate::attachment::Attachment;
use crate::attachment::phase::Phase;
use crate::host::events;
use crate::planning::facts::Lookup;
use crate::planning::request::Request;
use crate::resources::Options;
use crate::transition::attempt::{Attempt, Presence};
use crate::transition::linux::Linux;
use crate::transition::{Policy, Write, calls};
use crate::{Action, Error, Result};

/// When the record is made to survive a power cut.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    BeforeEffects,
    /// The caller has more to record, and syncs before it answers.
    Later,
}

/// The ADD of some neighbouring plugins of ours, under the attachment's lock.
pub(crate) struct Transaction<'a, 'h> {
    pub attachment: &'a mut Attachment<'h>,
    pub target: &'a Target,
    pub(super) namespace: Option<&'a Namespace>,
    /// A repair takes no port from anyone.
    pub(super) mode: Mode,
    pub(super) attempt: Attempt,
    /// `None` until there is something to do.
    pub(super) start: Option<Start>,
    /// The record with the steps that have yet to be applied, and the resources that those bear on.
    pub(super) staged: Option<(Record, Scope)>,
    has_applied: bool,
}

/// How the attachment was found.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub was_alive: bool,
    pub had_host_end: bool,
    pub had_standalone_link: bool,
}

impl Start {
    pub fn had_link(self) -> bool {
        self.had_host_end || self.had_standalone_link
    }
}

impl<'a, 'h> Transaction<'a, 'h> {
    pub fn new(
        attachment: &'a mut Attachment<'h>,
        target: &'a Target,
        namespace: Option<&'a Namespace>,
        mode: Mode,
    ) -> Self {
        attachment.has_written = false;
        Self {
            attempt: Attempt::on(attachment.record.clone()),
            attachment,
            target,
            namespace,
            mode,
            start: None,
            staged: None,
            has_applied: false,
        }
    }

    /// Returns each plugin's result, once `answer` has taken the last. The first comes with the result before it.
    pub fn run(
        mut self,
        mut requests: Vec<Request>,
        sync: Durability,
        answer: Answer,
    ) -> Result<Vec<CniResult>> {
        let results = match self.try_run(&mut requests, sync, answer) {
            Ok(results) => results,
            Err(error) => return Err(error.after_undoing(self.undo(&requests))),
        };
        if self.start.is_some() {
            let Attachment { host, record, .. } = &*self.attachment;
            let summaries = requests
                .iter()
                .filter_map(|one| events::summary(record, one.part));
            summaries.for_each(|summary| events::log(host, Action::Add, self.target, &summary));
            self.attachment.enter(Phase::Added)?;
        }
        Ok(results)
    }

    fn try_run(
        &mut self,
        requests: &mut [Request],
        sync: Durability,
        answer: Answer,
    ) -> Result<Vec<CniResult>> {
        let mut grants = Vec::new();
        let count = requests.len();
        let mut previous = None;
        // The container's other networks may be choosing their routing tables just now.
        let chooses_tables = requests.iter().any(|one| one.part == Part::PolicyRouting);
        let _lock = self
            .namespace
            .filter(|_| chooses_tables)
            .map(Namespace::lock)
            .transpose()?;
        for request in requests.iter_mut() {
            request.hints.previous = previous.take().or(request.hints.previous.take());
            let granted = self.stage(request)?;
            if grants.len() + 1 < count {
                previous = Some(self.lookup(request).result(granted.as_ref())?);
            }
            grants.push(granted);
        }
        if self.start.is_some() {
            let mut edits = requests
                .iter()
                .flat_map(|one| self.next().edits_of(one.name));
            let is_due = sync == Durability::BeforeEffects && edits.any(Edit::must_be_durable);
            drop(edits);
            let directories = self.attempt.lease_directories(self.next());
            self.advance(
                if is_due { Write::Commit } else { Write::Save },
                &directories,
            )
            .map_err(|error| with_remedies(error, requests))?;
        }
        // Results name links, and so are taken again now that those exist.
        let mut results: Vec<CniResult> = Vec::new();
        for (request, granted) in requests.iter_mut().zip(&grants) {
            request.hints.previous = results.last().cloned().or(request.hints.previous.take());
            results.push(self.lookup(request).result(granted.as_ref())?);
        }
        results.last().map_or(Ok(()), answer)?;
        Ok(results)
    }

    /// The record with all that has been planned so far.
    pub(super) fn next(&self) -> &Record {
        self.staged
            .as_ref()
            .map_or(&self.attachment.record, |(next, _)| next)
    }

    pub(super) fn take_staged(&mut self) -> (Record, Scope) {
        (self.staged.take()).unwrap_or_else(|| (self.attachment.record.clone(), Scope::EMPTY))
    }

    pub(super) fn lookup<'s>(&'s self, request: &'s Request) -> Lookup<'s, 's> {
        Lookup {
            record: self.next(),
            ..Lookup::new(self.attachment, request, self.target, self.namespace)
        }
    }

    /// For a plugin that has to see what those before it have made.
    pub(super) fn apply_staged(&mut self) -> Result<()> {
        match self.staged {
            Some(_) => self.advance(Write::Save, &[]),
            None => Ok(()),
        }
    }

    fn advance(&mut self, write: Write, lease_directories: &[PathBuf]) -> Result<()> {
        let (mut next, mut scope) = self.take_staged();
        // The leases and the final result have just been taken from the host.
        scope.retain(|resource| !matches!(resource.part(), Part::Leases | Part::FinalResult));
        if let Some(namespace) = self
            .namespace
            .filter(|_| calls::chooses_tables(&next, &scope))
        {
            next = next.with_own_tables(&namespace.route_socket().routing_rules()?);
        }
        self.has_applied = true;
        let policy = Policy {
            lease_directories,
            ..Policy::new(self.mode, &scope, write)
        };
        let options = Options::new(self.mode, self.namespace);
        Linux::serve(self.attachment, options, |linux| {
            self.attempt.advance(linux, next, policy)
        })
    }

    fn undo(self, requests: &[Request]) -> Result<()> {
        let Self {
            attachment,
            attempt,
            ..
        } = self;
        let Some(start) = self
            .start
            .filter(|_| self.has_applied || attachment.has_written)
        else {
            attachment.record = attempt.found;
            return Ok(());
        };
        let makes_interface = requests.iter().any(|one| one.part == Part::Interface);
        let presence = if start.had_link() && makes_interface && !attempt.found.has(Part::Interface)
        {
            Presence::Unrecorded
        } else if start.was_alive {
            Presence::Live
        } else {
            Presence::Dead
        };
        let options = Options::new(Mode::Repair, self.namespace);
        let undone = Linux::serve(attachment, options, |linux| attempt.undo(linux, presence));
        if undone.is_err() && attempt.has_remains_in(&attachment.record, presence) {
            // No repair may complete what the runtime knows to have failed.
            attachment.enter(Phase::Deleting)?;
        }
        undone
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
