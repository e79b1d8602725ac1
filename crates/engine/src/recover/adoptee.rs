//! Making presumed records true, for many containers at once: each one's journal, then all their
//! rules in one batch, and then each one's tags.
//!
//! The tags come last, since a rule with no owner marker counts as dead once its link has one.

use cni::Target;
use kernel::Namespace;
use model::{Difference, Mode, Record, Resource, Scope};

use super::presume::tag_adopted_link;
use crate::attachment::Attachment;
use crate::attachment::finder::Adoption;
use crate::attachment::phase::Phase;
use crate::host::events;
use crate::resources::Options;
use crate::resources::rules::StaleFlows;
use crate::transition::group::{self, Member};
use crate::transition::{self, placement};
use crate::{Action, Error, Host, Result};

/// An attachment that has its journal, and may lack its owner markers and tags.
pub struct Adoptee<'h> {
    member: Member<'h>,
    namespace: Namespace,
    /// Its record, as that has been saved.
    saved: Record,
}

impl<'h> Adoptee<'h> {
    pub fn record(
        mut attachment: Attachment<'h>,
        target: &Target,
        namespace: Namespace,
        adoption: Adoption,
    ) -> Result<Self> {
        attachment.enter(Phase::Adopting)?;
        tag_adopted_link(&attachment, options(&namespace, Some(&adoption)))?;
        placement::place_for_repair(&mut attachment, target, Some(&namespace))?;
        attachment.save()?;
        Ok(Self {
            saved: attachment.record.clone(),
            member: Member::adopted(attachment, adoption),
            namespace,
        })
    }

    fn commit(mut self) -> Result<Self> {
        self.member.attachment.sync()?;
        Ok(self)
    }

    /// Returns what was wrong with its rules.
    fn finish(self) -> Result<Vec<Difference>> {
        let Member {
            mut attachment,
            mut report,
            adoption,
            ..
        } = self.member;
        let scope = Scope::of(attachment.record.edits()).without_rules();
        let options = options(&self.namespace, adoption.as_ref());
        report.append(transition::apply(&mut attachment, &scope, options)?);
        events::log_repair(attachment.host, &attachment.record, &report.corrected);
        if attachment.record != self.saved {
            attachment.commit()?;
        }
        let mut corrected = std::mem::take(&mut report.corrected);
        corrected.retain(|one| matches!(one.resource, Resource::Rules(_)));
        report.into_result()?;
        let detail = format!("running{}", events::address_words(&attachment.record));
        events::log(attachment.host, Action::Adopt, &attachment.record, &detail);
        attachment.enter(Phase::Adopted)?;
        Ok(corrected)
    }
}

fn options<'a>(namespace: &'a Namespace, adoption: Option<&'a Adoption>) -> Options<'a> {
    Options {
        adoption,
        ..Options::new(Mode::Repair, Some(namespace))
    }
}

/// Returns what was wrong with each one's rules.
pub fn finish_adopting(host: &Host, adoptees: Vec<Adoptee>) -> Vec<Result<Vec<Difference>>> {
    // The first sync of the journals' directory serves them all.
    let mut adoptees = Vec::from_iter(adoptees.into_iter().map(Adoptee::commit));
    let mut members = Vec::from_iter(adoptees.iter_mut().flatten().map(|one| &mut one.member));
    let mut flows = StaleFlows::default();
    group::repair_rules(host, &mut members, &mut flows);
    if let Err(error) = flows.clear(host) {
        for member in members {
            member.report.errors.push(Error::Refused(error.to_string()));
        }
    }
    adoptees.into_iter().map(|one| one?.finish()).collect()
}
