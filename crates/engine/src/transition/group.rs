//! Repairing many attachments at once, as after a flush: their links one by one, and their rules in one batch.

use kernel::Namespace;
use model::{Difference, Mode, Scope, Spec};
use netfilter::Purpose;

use super::linux::after_rules;
use super::{Report, calls};
use crate::attachment::Attachment;
use crate::attachment::finder::Adoption;
use crate::resources::Options;
use crate::resources::rules::{self, Batch, StaleFlows, Subject};
use crate::{Error, Host, Result};

/// One attachment, whose rules have yet to be repaired.
pub(crate) struct Member<'h> {
    pub attachment: Attachment<'h>,
    pub report: Report,
    pub adoption: Option<Adoption>,
    spec: Spec,
    purposes: Vec<Purpose>,
}

impl<'h> Member<'h> {
    pub fn repair_links(
        mut attachment: Attachment<'h>,
        namespace: Option<&Namespace>,
    ) -> Result<Self> {
        let scope = calls::whole_scope(&attachment.record, namespace)?;
        let mut purposes = scope.purposes();

        let report = calls::apply(
            &mut attachment,
            &scope.without_rules(),
            Options::new(Mode::Repair, namespace),
        )?;
        if report.is_unfit_for_rules {
            purposes.clear();
        }
        Ok(Self {
            spec: attachment.record.spec(),
            attachment,
            report,
            adoption: None,
            purposes,
        })
    }

    /// For one whose links have been found to be right.
    pub fn adopted(attachment: Attachment<'h>, adoption: Adoption) -> Self {
        Self {
            spec: attachment.record.spec(),
            purposes: Scope::of(attachment.record.edits()).purposes(),
            attachment,
            report: Report::default(),
            adoption: Some(adoption),
        }
    }

    fn want(&self, batch: &mut Batch) -> Result<Vec<Difference>> {
        batch.want(&self.subject(), &self.purposes)
    }

    fn subject(&self) -> Subject<'_> {
        let mut subject = Subject::to_repair(&self.attachment.record, &self.spec);
        subject.options.adoption = self.adoption.as_ref();
        subject
    }

    fn note_rules(&mut self, found: Vec<Difference>) {
        let in_zone = after_rules(
            &mut self.attachment,
            &self.spec,
            &self.purposes,
            &found,
            Mode::Repair,
        );
        self.report.note_rules(found, Mode::Repair);
        match in_zone {
            Ok(found) => self.report.note_rules(found, Mode::Repair),
            Err(error) => self.report.errors.push(error),
        }
    }

    fn repair_rules_alone(&mut self, flows: &mut StaleFlows) {
        for purpose in std::mem::take(&mut self.purposes) {
            self.purposes = vec![purpose];
            let want = |batch: &mut Batch| self.want(batch);
            match rules::change(self.attachment.host, flows, want) {
                Ok(found) => self.note_rules(found),
                Err(error) => self.report.errors.push(error),
            }
        }
    }
}

pub(crate) fn repair_rules(host: &Host, members: &mut [&mut Member], flows: &mut StaleFlows) {
    if members.iter().all(|one| one.purposes.is_empty()) {
        return;
    }
    let want_all = |batch: &mut Batch| -> Result<Vec<_>> {
        members.iter().map(|one| one.want(batch)).collect()
    };
    match rules::change(host, flows, want_all) {
        Ok(found) => (members.iter_mut().zip(found)).for_each(|(one, found)| one.note_rules(found)),
        // Waiting for the lock once for each would take as many times as long.
        Err(error @ Error::Journal(journal::Error::Busy { .. })) => {
            for one in members {
                one.report.errors.push(Error::Refused(error.to_string()));
            }
        }
        // Together they fail if any one does. Alone, each kind of rule has its own outcome.
        Err(_) => members
            .iter_mut()
            .for_each(|one| one.repair_rules_alone(flows)),
    }
}
