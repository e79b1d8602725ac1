//! One look at some attachments, and the repair of those that need it. Looking
//! takes no lock, so a sound host's calls never wait for us.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::{Context, Result};
use cni::AttachmentId;
use engine::{Depth, Error, Host, Repair};
use model::{Difference, Liveness, Stamp};
use plugins::BUILTINS;

use super::followup::Followup;
use super::sentinels::Sentinels;
use crate::docker::Docker;
use crate::inventory::{Attachment, Inventory, Standing};
use crate::output::{self, at_most};

/// What the sentinels make of the news that rules were deleted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Suspicion {
    None,
    /// No sentinel is left to ask.
    Unknown,
    Flush,
}

#[derive(Default)]
pub struct Healer {
    pub sentinels: Sentinels,
    followups: BTreeMap<AttachmentId, Followup>,
    newest: Option<Stamp>,
    docker_was_failing: bool,
}

impl Healer {
    pub fn next_visit(&self) -> Option<Instant> {
        self.followups.values().filter_map(|one| one.visit).min()
    }

    fn is_held(&self, id: &AttachmentId) -> bool {
        self.followups
            .get(id)
            .is_some_and(|one| one.is_held(Instant::now()))
    }

    pub fn suspicion(&self, host: &Host) -> Result<Suspicion> {
        let mut suspicion = Suspicion::Unknown;
        for kind in self.sentinels.by_kind() {
            for id in kind {
                if self.is_held(id) {
                    // We know that its rules keep going, and have chosen to wait.
                    suspicion = Suspicion::None;
                    continue;
                }
                if !is_undisturbed(host, id)? {
                    continue;
                }
                if ops::examine(host, id, Depth::Own, None)?
                    .iter()
                    .all(Difference::is_inside)
                {
                    suspicion = Suspicion::None;
                    break;
                }
                // Its own DEL may have begun meanwhile.
                if is_undisturbed(host, id)? {
                    return Ok(Suspicion::Flush);
                }
            }
        }
        Ok(suspicion)
    }

    /// Returns whether there was a newcomer, whose chain of plugins may not have ended yet.
    pub fn look_at_everything(
        &mut self,
        host: &Host,
        inventory: &Inventory,
        suspicion: Suspicion,
    ) -> Result<bool> {
        let present: BTreeSet<_> = inventory.attachments.iter().map(Attachment::id).collect();
        self.followups.retain(|id, _| present.contains(id));
        let stale_rules = engine::remove_stale_rules(host, None, inventory.records())
            .and(engine::guard_idle_links(host));
        let unsound = self.heal(host, inventory, suspicion)?;
        let sound = inventory
            .running()
            .filter(|one| !unsound.contains(one.id()));
        self.sentinels.post(sound.map(|one| &one.record));
        let newest = inventory
            .attachments
            .first()
            .map(|one| one.record.placement.added);
        stale_rules.context("cannot remove the rules of containers that have gone")?;
        Ok(std::mem::replace(&mut self.newest, newest) < newest)
    }

    /// Looks at just those that are due for a visit.
    pub fn follow_up(&mut self, host: &Host) -> Result<()> {
        let now = Instant::now();
        let is_due = |one: &Followup| one.visit.is_some_and(|visit| visit <= now);
        if !self.followups.values().any(is_due) {
            return Ok(());
        }
        let mut docker = Docker::local();
        let mut entries = Vec::new();
        for (id, followup) in self.followups.iter_mut().filter(|(_, one)| is_due(one)) {
            followup.visit = None;
            match followup.lost_allocation() {
                // There may be thousands, so their journals are left until Docker has news.
                Some(lost) if docker.namespace_of(&lost).is_none() => followup.was_lost(now, &lost),
                _ => entries.extend(ops::entry(host, id.key())?),
            }
        }
        self.heal(
            host,
            &Inventory::of(host, entries, docker)?,
            Suspicion::None,
        )
        .map(drop)
    }

    /// Returns those that could not be repaired.
    fn heal(
        &mut self,
        host: &Host,
        inventory: &Inventory,
        suspicion: Suspicion,
    ) -> Result<BTreeSet<AttachmentId>> {
        if let Some(error) = inventory
            .docker_failure
            .as_ref()
            .filter(|_| !self.docker_was_failing)
        {
            output::warn(format_args!("{error:#}"));
        }
        self.docker_was_failing = inventory.docker_failure.is_some();

        if suspicion != Suspicion::Flush {
            inventory.compare_rules(host);
        }
        let (now, mut orders, mut unsound) = (Instant::now(), Vec::new(), BTreeSet::new());
        for attachment in &inventory.attachments {
            let followup = self.followups.entry(attachment.id().clone()).or_default();
            match attachment.standing {
                _ if followup.is_held(now) => {
                    unsound.extend(followup.is_failing().then(|| attachment.id().clone()))
                }
                Standing::Busy => followup.was_busy(now),
                Standing::Dead | Standing::Deleting => match attachment.lost_allocation() {
                    Some(allocation) => followup.was_lost(now, allocation),
                    None => followup.was_sound(),
                },
                // Examining each one first would only double the outage.
                _ if suspicion == Suspicion::Flush => orders.push(attachment.repair_order()),
                Standing::Live | Standing::CutOff => match attachment.faults(host, Depth::Own) {
                    Ok(None) => followup.was_busy(now),
                    Ok(Some(differences)) if differences.is_empty() => followup.was_sound(),
                    // The repair will meet the same error, and report it.
                    Ok(Some(_)) | Err(_) => orders.push(attachment.repair_order()),
                },
            }
        }
        let outcomes = engine::repair(host, &orders, Depth::Own, BUILTINS)?;
        for (id, outcome) in orders.iter().map(|order| &order.id).zip(outcomes) {
            self.sentinels.forget_legacy();
            if !note(self.followups.entry(id.clone()).or_default(), id, outcome) {
                unsound.insert(id.clone());
            }
        }
        self.followups.retain(|_, one| one.matters(now));
        Ok(unsound)
    }
}

/// Tells what came of a repair. Returns false if the repair failed.
pub fn note(followup: &mut Followup, id: &AttachmentId, outcome: engine::Result<Repair>) -> bool {
    let now = Instant::now();
    let brief = |differences: &[String]| at_most(3, differences).join("; ");
    let mut failure = None;
    match outcome {
        Err(Error::Contended(_)) => followup.was_busy(now),
        Err(error) => failure = Some(error.to_string()),
        Ok(repair) if !repair.remaining.is_empty() => failure = Some(brief(&repair.remaining)),
        Ok(repair) if repair.repaired.is_empty() => followup.was_sound(),
        Ok(repair) => {
            output::warn(format_args!("repaired {id}: {}", brief(&repair.repaired)));
            if let Some(hold) = followup.was_repaired(now) {
                let seconds = hold.as_secs();
                output::warn(format_args!(
                    "something keeps undoing the repairs of {id}: leaving it for {seconds} s"
                ));
            }
        }
    }
    if let Some(why) = failure.as_ref().filter(|why| followup.has_failed(now, why)) {
        output::warn(format_args!("cannot repair {id}: {why}"));
    }
    failure.is_none()
}

fn is_undisturbed(host: &Host, id: &AttachmentId) -> Result<bool> {
    let entry = ops::entry(host, id.key())?;
    Ok(
        entry.is_some_and(|one| one.liveness == Liveness::Live && !one.is_being_deleted)
            && !ops::is_busy(host, id)?,
    )
}
